// How the code that stores and loads state moves bytes between ranks, whatever their transport.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "lockstep/detail/base/arguments.hpp"
#include "lockstep/rank.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

/// Moves host memory over a communicator, from one of its members to another or to all. Only those call it.
using byte_mover = std::function<void(const tensor_view& bytes, int from, int to)>;
inline constexpr int to_all_members = -1;

template <class Communicator>
byte_mover mover_of(const Communicator& world) {
  return [world](const tensor_view& bytes, int from, int to) {
    if (to == to_all_members) return world.broadcast(bytes, global_rank(from));
    return world.rank() == from ? world.send(bytes, global_rank(to)) : world.receive(bytes, global_rank(from));
  };
}

/// What a commit needs of a communicator.
struct commit_calls {
  std::function<std::vector<std::uint64_t>(std::uint64_t own, call_site site)> all_gather;
  /// Posts a send and a receive of host memory together. An empty view stands for none.
  std::function<void(const tensor_view& out, int to, const tensor_view& in, int from, call_site site)> swap;
};

template <class Communicator>
commit_calls commit_calls_of(const Communicator& world) {
  const auto options = [](call_site site) {
    call_options<typename Communicator::stream_type> call(site.file, site.line);
    call.reason = purpose::checkpoint;
    return call;
  };
  return {[world, options](std::uint64_t own, call_site site) { return world.all_gather_value(own, options(site)); },
          [world, options](const tensor_view& out, int to, const tensor_view& in, int from, call_site site) {
            if (in.size() == 0) return world.send(out, global_rank(to), options(site));
            if (out.size() == 0) return world.receive(in, global_rank(from), options(site));
            world.send_receive({{out, global_rank(to)}}, {{in, global_rank(from)}}, options(site));
          }};
}

}  // namespace lockstep::detail
