// Holds up a signal that is about to end the process, while another thread leaves a last word.
#pragma once

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// It takes only signals that the program neither handles nor ignores, and the process still dies of them. Of several
/// in one process, the first counts.
class LOCKSTEP_DETAIL_EXPORT interruption_delay {
 public:
  LOCKSTEP_DETAIL_COLD interruption_delay() noexcept {
    pid_t nobody = 0;
    is_first_ = process_.owner.compare_exchange_strong(nobody, ::getpid());
    if (is_first_) replace_handlers(SIG_DFL, &hold);
  }
  interruption_delay(const interruption_delay&) = delete;
  interruption_delay& operator=(const interruption_delay&) = delete;

  /// A signal that is being held then has its way.
  LOCKSTEP_DETAIL_COLD ~interruption_delay() {
    if (!is_first_) return;
    replace_handlers(&hold, SIG_DFL);
    process_.owner = 0;
    if (const int number = held_signal(); number != 0) ::kill(::getpid(), number);
  }

  /// Or 0.
  int held_signal() const noexcept { return is_first_ ? process_.held.load() : 0; }

 private:
  /// The interrupted thread may have a lock that the other needs.
  static constexpr int most_hundredths = 200;

  struct process_state {
    std::atomic<pid_t> owner;
    std::atomic<int> held;
  };

  static void replace_handlers(void (*expected)(int), void (*next)(int)) noexcept {
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction current{};
      if (::sigaction(number, nullptr, &current) == 0 && current.sa_handler == expected) ::signal(number, next);
    }
  }

  static void hold(int number) noexcept {
    if (process_.owner == ::getpid()) process_.held = number;
    for (int left = most_hundredths; left > 0 && process_.owner == ::getpid(); --left) pause_for(0.01);
    ::signal(number, SIG_DFL);
    ::raise(number);
  }

  static inline process_state process_{};
  bool is_first_ = false;
};

}  // namespace lockstep::detail
