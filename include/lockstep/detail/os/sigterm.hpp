// Turns SIGTERM into a flag, for as long as a job of this process wants that.
#pragma once

#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>

#include "lockstep/detail/base/attributes.hpp"

namespace lockstep::detail {

/// One rank's interest in the signal. Ranks that are threads share the handler, and the last to stop removes it.
class LOCKSTEP_DETAIL_EXPORT sigterm_catcher {
 public:
  sigterm_catcher() = default;
  sigterm_catcher(const sigterm_catcher&) = delete;
  sigterm_catcher& operator=(const sigterm_catcher&) = delete;
  ~sigterm_catcher() { stop(); }

  LOCKSTEP_DETAIL_COLD void start() noexcept {
    const std::lock_guard lock(process_.mutex);
    if (catching_) return;
    process_.owner = ::getpid();
    if (process_.catchers++ == 0) {
      process_.received = false;
      struct sigaction action{};
      action.sa_sigaction = &note;
      action.sa_flags = SA_SIGINFO | SA_RESTART;
      ::sigaction(SIGTERM, &action, &process_.before);
    }
    catching_ = true;
  }

  /// Restores the earlier disposition, unless the program has set another since.
  LOCKSTEP_DETAIL_COLD void stop() noexcept {
    if (!catching_) return;
    const std::lock_guard lock(process_.mutex);
    catching_ = false;
    if (--process_.catchers > 0) return;
    struct sigaction current{};
    ::sigaction(SIGTERM, nullptr, &current);
    if (current.sa_sigaction == &note) ::sigaction(SIGTERM, &process_.before, nullptr);
  }

  bool is_catching() const noexcept { return catching_; }
  bool received() const noexcept {
    return catching_.load(std::memory_order_acquire) && process_.received.load(std::memory_order_relaxed);
  }

 private:
  /// A disposition belongs to the process, and a handler takes no context.
  struct process_state {
    std::mutex mutex;
    int catchers;
    struct sigaction before;
    std::atomic<pid_t> owner;
    std::atomic<bool> received;
  };

  /// A forked worker inherits this. Its rank needs it for one more step, so a signal that went to their whole process
  /// group is put off until the rank has ended. One from the rank itself is not.
  static void note(int /*number*/, siginfo_t* facts, void* /*context*/) noexcept {
    const pid_t self = ::getpid();
    const pid_t owner = process_.owner;
    process_.received = true;
    if (self == owner) return;
    const int saved = errno;
    const bool is_from_outside = facts->si_pid != owner && facts->si_pid != self;
    if (is_from_outside) ::prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (!is_from_outside || ::getppid() != owner) {
      ::sigaction(SIGTERM, &process_.before, nullptr);
      ::raise(SIGTERM);
    }
    errno = saved;
  }

  static inline process_state process_{};
  std::atomic<bool> catching_{false};
};

}  // namespace lockstep::detail
