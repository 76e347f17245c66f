// The library's own threads, and what the program's threads are doing.
#pragma once

#include <dirent.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <thread>
#include <vector>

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

inline bool has_thread(const std::vector<int>& threads, int thread) noexcept {
  return std::count(threads.begin(), threads.end(), thread) != 0;
}

/// Every thread of this process, or none without /proc.
LOCKSTEP_DETAIL_COLD inline std::vector<int> list_threads() {
  std::vector<int> threads;
  DIR* const folder = ::opendir("/proc/self/task");
  if (folder == nullptr) return threads;
  while (const dirent* entry = ::readdir(folder)) {
    if (const auto id = parse_integer(&entry->d_name[0])) threads.push_back(static_cast<int>(*id));
  }
  ::closedir(folder);
  return threads;
}

/// The system call in which a thread is blocked. Its number is -1 if the thread runs, or if the kernel does not say.
struct blocking_call {
  long number = -1;
  std::array<unsigned long, 4> arguments{};

  LOCKSTEP_DETAIL_COLD static blocking_call of(int thread) {
    const std::string line = read_system_file(concat("/proc/self/task/", thread, "/syscall"));
    blocking_call found;
    unsigned long* const to = found.arguments.data();
    const bool complete =
        std::sscanf(line.c_str(), "%ld %lx %lx %lx %lx", &found.number, to, to + 1, to + 2, to + 3) == 5;
    return complete ? found : blocking_call{};
  }

  /// Only another of `threads` can end it: a lock, a condition variable or a join, with no timeout.
  bool waits_for_one_of(const std::vector<int>& threads) const noexcept {
    const auto operation = static_cast<int>(arguments[1]);
    const int command = operation & FUTEX_CMD_MASK;
    if (number != SYS_futex || (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET) || arguments[3] != 0)
      return false;
    // A join is not marked private, and waits on the id of the thread.
    return (operation & FUTEX_PRIVATE_FLAG) != 0 || has_thread(threads, static_cast<int>(arguments[2]));
  }

  bool waits_for_descriptors() const noexcept {
#ifdef SYS_poll
    if (number == SYS_poll || number == SYS_epoll_wait) return true;
#endif
    return number == SYS_ppoll || number == SYS_epoll_pwait;
  }
};

/// The threads of the program that can go on by themselves: those that run, sleep for a time, or wait for the outside.
/// An idle pool of OpenMP, BLAS or a loader is not among them, nor is one of `event_loops` while it polls descriptors.
/// Nothing if the threads cannot be listed.
LOCKSTEP_DETAIL_COLD inline std::optional<std::vector<int>> list_active_threads(const std::vector<int>& event_loops) {
  const std::vector<int> all = list_threads();
  if (all.empty()) return std::nullopt;
  std::vector<int> active;
  for (const int thread : all) {
    if (read_system_file(concat("/proc/self/task/", thread, "/comm")).rfind(service_thread_prefix, 0) == 0) continue;
    const blocking_call blocked = blocking_call::of(thread);
    if (blocked.waits_for_one_of(all) || (blocked.waits_for_descriptors() && has_thread(event_loops, thread))) continue;
    active.push_back(thread);
  }
  return active;
}

}  // namespace lockstep::detail
