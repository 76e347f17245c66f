// Sees to it that threads take turns on a communicator.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "lockstep/detail/group/warning.hpp"

namespace lockstep::detail {

class thread_turns {
 public:
  explicit thread_turns(const group& members) noexcept : group_(members) {}

  /// Held for the whole of one of the program's calls, whose scratch memory is the communicator's. It may nest.
  class turn {
   public:
    turn(thread_turns& turns, call_site site) : turns_(turns), is_outermost_(turns.enter(site)) {}
    turn(const turn&) = delete;
    turn& operator=(const turn&) = delete;
    ~turn() {
      if (is_outermost_) turns_.holder_.store(0, std::memory_order_release);
    }

   private:
    thread_turns& turns_;
    bool is_outermost_;
  };

 private:
  static constexpr int most_returns = 3;

  bool enter(call_site site) {
    const int self = this_thread_id();
    if (int holder = 0; !holder_.compare_exchange_strong(holder, self, std::memory_order_acquire)) {
      if (holder != self) group_.raise_shared_use(concat("a call at ", site.file, ":", site.line));
      return false;
    }
    if (self != last_) note_change(self, site);
    return true;
  }

  /// Calls that never overlap can still come in another order on each rank, and then match the wrong partners.
  LOCKSTEP_DETAIL_COLD void note_change(int self, call_site site) {
    const int other = std::exchange(last_, self);
    const bool returns = std::exchange(before_last_, other) == self;
    if (!returns || returns_ == most_returns || group_.rank() != 0 || group_.size() == 1) return;
    if (::syscall(SYS_tgkill, ::getpid(), other, 0) != 0 || ++returns_ < most_returns) return;
    warn_as(group_, "two threads take turns on one communicator", group_.suffix(), ", at ", site.file, ":", site.line,
            "; unless their order is the same on every rank, results are wrong, so give each its own from split(0)");
  }

  const group& group_;
  std::atomic<int> holder_{0};
  int last_ = 0;
  int before_last_ = 0;
  int returns_ = 0;
};

}  // namespace lockstep::detail
