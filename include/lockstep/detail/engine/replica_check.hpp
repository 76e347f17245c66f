// Notices when a rank's weights have come to differ from the first member's, without ever waiting for a GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "lockstep/detail/engine/bound_model.hpp"
#include "lockstep/detail/engine/options.hpp"
#include "lockstep/detail/engine/readback.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

template <class Device>
class replica_check {
 public:
  /// One read of the weights in this many steps is well under 1% of them, and leaves a GPU 36 steps
  /// to answer if a drift is to be named within 100.
  static constexpr std::uint64_t period = 64;

  /// `remedy` ends the message, and is borrowed.
  replica_check(device_comm<Device>& comm, const bound_model& model, on_drift action, const char* remedy)
      : comm_(comm),
        model_(model),
        remedy_(remedy),
        action_(comm.size() == 1 || model.size() == 0 ? on_drift::ignore : action) {
    if (action_ == on_drift::ignore) return;
    checksums_.emplace(comm.device(), 2 * bytes());
    warned_ = std::vector<char>(model.size());
    values_.reserve(model.size());
  }

  /// Between any two steps, on every rank, while the weights are at rest. `steps` have finished since set-up.
  void after(std::uint64_t steps, typename Device::stream_type stream, call_site site) {
    Device& device = comm_.device();
    if (action_ == on_drift::ignore || device.capturing(stream)) return;
    if (steps >= next_due_) {
      next_due_ = steps + period;
      // A host that is a whole period ahead of its GPU still takes part, but keeps the older answer.
      compare_if_copied();
      model_.current_values(values_);
      device.enqueue(stream, [&] { start(steps, site); });
    }
    compare_if_copied();
  }

  /// At set-up, on every rank. It waits for the device, and fails the job unless the weights are the same.
  LOCKSTEP_DETAIL_COLD void after_resize(typename Device::stream_type stream, call_site site) {
    if (action_ == on_drift::ignore) return;
    model_.current_values(values_);
    comm_.device().enqueue(stream, [&] { start(0, site); });
    comm_.device().wait();
    const auto* const own = static_cast<const std::uint64_t*>(checksums_->take());
    for (std::size_t index = 0; own != nullptr && index < model_.size(); ++index) {
      if (own[index] == own[model_.size() + index]) continue;
      comm_.monitor().raise(
          error(error_kind::mismatch, comm_.group().job_rank(),
                concat("parameter '", model_.entry(index).name, "' differs from rank ",
                       comm_.group().job_rank(0).value(), "'s at `resize`", comm_.group().suffix(),
                       "; choose and fill the rows alike on every rank, from one seed and from statistics that have "
                       "been reduced, or call `rebind`, which copies the weights")));
    }
    // No rank goes on with weights that another has found to differ.
    comm_.group().decide(operation::exchange, {purpose::set_up, site}, {}, [](auto&) { return std::string(); });
  }

  /// Gives the verdict of a check whose answer has arrived.
  void conclude() {
    if (checksums_) compare_if_copied();
  }

 private:
  std::size_t bytes() const noexcept { return model_.size() * sizeof(std::uint64_t); }

  void start(std::uint64_t steps, call_site site) {
    Device& device = comm_.device();
    auto* const own = static_cast<std::uint64_t*>(checksums_->data());
    device.checksum(values_, own);
    device.copy(own + model_.size(), own, bytes());
    comm_.broadcast({purpose::replica_check, site}, {own + model_.size(), model_.size(), dtype::u64}, 0);
    if (!checksums_->is_awaited()) pending_step_ = steps;
    checksums_->request();
  }

  void compare_if_copied() {
    const auto* const own = static_cast<const std::uint64_t*>(checksums_->take());
    if (own == nullptr) return;
    std::size_t first = 0;
    std::size_t drifted = 0;
    for (std::size_t index = 0; index < model_.size(); ++index) {
      if (own[index] == own[model_.size() + index] || warned_[index] != 0) continue;
      warned_[index] = 1;
      if (drifted++ == 0) first = index;
    }
    if (drifted == 0) return;
    const error drift(
        error_kind::mismatch, comm_.group().job_rank(),
        concat("parameter '", model_.entry(first).name, "'", drifted > 1 ? concat(" (and ", drifted - 1, " more)") : "",
               " differs from rank ", comm_.group().job_rank(0).value(), "'s by step ", pending_step_,
               comm_.group().suffix(), "; apply the same update on every rank, ",
               Device::kind == memory_kind::host ? "" : "give lockstep the stream that your kernels use, ", "and ",
               remedy_));
    if (action_ == on_drift::fail) comm_.monitor().raise(drift);
    comm_.monitor().warn(drift.what());
  }

  device_comm<Device>& comm_;
  const bound_model& model_;
  const char* remedy_;
  on_drift action_;
  std::uint64_t next_due_ = 1;
  std::uint64_t pending_step_ = 0;
  std::optional<readback<Device>> checksums_;  // this rank's, then rank 0's
  std::vector<slice> values_;
  std::vector<char> warned_;
};

}  // namespace lockstep::detail
