// Keeps a rank's networks moving while it does not wait for them.
//
// A transfer can be complete here while its last acknowledgement still waits in a queue of MPI or UCX, which only a
// poll empties. Were this rank then to wait for the others elsewhere, all would wait for the deadline.
#pragma once

#include <atomic>
#include <functional>
#include <utility>

#include "lockstep/detail/control/monitor.hpp"

namespace lockstep::detail {

/// Thread-safe. The polls run on the monitor's thread at each tick, and on any thread that waits in shared memory.
class idle_polls {
 public:
  explicit idle_polls(monitor& job) noexcept : monitor_(job) {}

  [[nodiscard]] LOCKSTEP_DETAIL_COLD subscription add(std::function<void()> poll) {
    if (!has_any_.exchange(true)) ticking_ = monitor_.on_tick([this] { run(); });
    return {polls_, std::move(poll)};
  }

  /// Returns whether there are any.
  bool run() {
    if (!has_any_.load(std::memory_order_relaxed) || monitor_.failed()) return false;
    polls_.run();
    return true;
  }

 private:
  monitor& monitor_;
  callback_list polls_;
  std::atomic<bool> has_any_{false};
  subscription ticking_;
};

}  // namespace lockstep::detail
