// What an adapter, which sees only handles, may ask of the runtime. The bodies come with communicator.hpp's.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace lockstep::detail {

class any_comm;

/// Its number in this process, or -1 for the host.
int gpu_of(const any_comm& comm) noexcept;

/// Prints it in this rank's name.
void warn(const any_comm& comm, std::string_view text);

/// Whether `compare_with_one_rank` is redoing a whole batch on this rank.
bool is_working_alone(const any_comm& comm);

/// The object of this name that all of the rank's communicators share. `fresh` becomes it if nobody owns one.
std::shared_ptr<void> shared_in_rank(const any_comm& comm, const char* name, std::shared_ptr<void> fresh);

/// The friend through which an adapter reaches the members that are only for it.
struct adapter_access {
  template <class Replica>
  static std::uint64_t finished_steps(const Replica& replica) noexcept {
    return replica.finished_steps();
  }
  /// Whether this rank has called `drop_step` in the step under way.
  template <class Replica>
  static bool is_dropping(const Replica& replica) noexcept {
    return replica.is_dropping();
  }
  /// `total_count`, into one floating element in the device's memory. It does not wait.
  template <class Layer, class Tensor, class Options>
  static void copy_total_count(const Layer& layer, Tensor& count, const Options& call) {
    layer.copy_total_count(count, call);
  }
};

}  // namespace lockstep::detail
