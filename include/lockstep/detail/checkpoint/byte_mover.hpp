// How the code that reads and writes files moves bytes between ranks, whatever their transport.
#pragma once

#include <functional>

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

}  // namespace lockstep::detail
