// The library's own threads.
#pragma once

#include <pthread.h>
#include <sys/syscall.h>

#include <functional>
#include <thread>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// The kernel's number for the calling thread. glibc has `gettid` only from 2.30 on.
inline int this_thread_id() noexcept {
  thread_local const auto id = static_cast<int>(::syscall(SYS_gettid));
  return id;
}

constexpr std::string_view service_thread_prefix = "lockstep:";

/// A thread that takes none of the program's signals, and never makes a call between ranks. `name` has up to 6 letters.
LOCKSTEP_DETAIL_COLD inline std::thread start_service_thread(const char* name, std::function<void()> work) {
  struct blocked_signals {
    sigset_t before{};
    blocked_signals() noexcept {
      sigset_t all{};
      ::sigfillset(&all);
      ::pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~blocked_signals() { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const blocked;
  std::thread thread(std::move(work));
  ::pthread_setname_np(thread.native_handle(), concat(service_thread_prefix, name).c_str());
  return thread;
}

}  // namespace lockstep::detail
