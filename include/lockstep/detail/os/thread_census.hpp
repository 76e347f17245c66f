// What the program's threads are doing, as /proc shows it. A deadlock is certain only if none of them can go on.
#pragma once

#include <linux/futex.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <vector>

#include "lockstep/detail/os/threads.hpp"

namespace lockstep::detail {

/// By the kernel's numbers. The threads of lockstep and of MPI are in neither list.
struct thread_census {
  std::vector<int> active;  ///< Those that run, sleep for a time, or wait for the outside.
  std::vector<int> idle;    ///< Those that only another thread can wake, such as a pool of OpenMP, BLAS or a loader.
};

/// The system call in which a thread is blocked. Its number is -1 if the thread runs, or if the kernel does not say.
struct blocking_call {
  long number = -1;
  std::array<unsigned long, 4> arguments{};
  unsigned long stack = 0;

  LOCKSTEP_DETAIL_COLD static blocking_call of(const std::string& thread_folder) {
    blocking_call found;
    unsigned long* const to = found.arguments.data();
    const int fields =  // NOLINTNEXTLINE(*-string-to-number-conversion): the kernel's numbers fit
        std::sscanf(read_system_file(thread_folder + "/syscall").c_str(), "%ld %lx %lx %lx %lx %*x %*x %lx",
                    &found.number, to, to + 1, to + 2, to + 3, &found.stack);
    return fields == 6 ? found : blocking_call{};
  }

  /// As on a lock, a condition variable, a future or a join.
  bool waits_on_futex_for_ever() const noexcept {
    const int command = static_cast<int>(arguments[1]) & FUTEX_CMD_MASK;
    return number == SYS_futex && (command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET) && arguments[3] == 0;
  }

  bool waits_for_descriptors() const noexcept {
#ifdef SYS_poll
    if (number == SYS_poll || number == SYS_epoll_wait) return true;
#endif
    return number == SYS_ppoll || number == SYS_epoll_pwait;
  }
};

class address_space {
 public:
  LOCKSTEP_DETAIL_COLD address_space() {
    const std::string maps = read_system_file("/proc/self/maps");
    for (const std::string_view line : split_text(maps, '\n')) {
      std::size_t begin = 0;
      std::size_t end = 0;
      std::array<char, 5> rights{};
      // NOLINTNEXTLINE(*-string-to-number-conversion): the kernel's numbers fit
      if (std::sscanf(std::string(line).c_str(), "%zx-%zx %4s", &begin, &end, rights.data()) != 3) continue;
      bool is_mpi = false;
      for (const char* library : {"/libpmix", "/libopen-pal", "/libucs", "/libfabric"}) {
        is_mpi = is_mpi || (rights[2] == 'x' && line.find(library) != std::string_view::npos);
      }
      if (!is_mpi && rights[3] != 's') continue;
      std::vector<std::size_t>& bounds = is_mpi ? mpi_code_ : shared_;
      bounds.push_back(begin);
      bounds.push_back(end);
    }
  }

  /// Whether another process may write there.
  bool is_shared(std::size_t address) const noexcept { return is_within(shared_, address); }

  /// Whether the frames on a stack lead back into one of MPI's event loops. Those threads have no names to go by.
  LOCKSTEP_DETAIL_COLD bool is_called_by_mpi(std::size_t stack) const noexcept {
    if (mpi_code_.empty()) return false;
    std::array<std::size_t, 128> words{};
    const unique_fd memory(::open("/proc/self/mem", O_RDONLY | O_CLOEXEC));
    if (::pread(memory.get(), words.data(), sizeof words, static_cast<off_t>(stack)) <= 0) return false;
    return std::any_of(words.begin(), words.end(), [this](std::size_t word) { return is_within(mpi_code_, word); });
  }

 private:
  static bool is_within(const std::vector<std::size_t>& bounds, std::size_t address) noexcept {
    for (std::size_t i = 0; i < bounds.size(); i += 2) {
      if (bounds[i] <= address && address < bounds[i + 1]) return true;
    }
    return false;
  }

  // Each range is its begin, then its end.
  std::vector<std::size_t> shared_;
  std::vector<std::size_t> mpi_code_;
};

/// Nothing if the threads cannot be listed.
LOCKSTEP_DETAIL_COLD inline std::optional<thread_census> take_thread_census() {
  const address_space space;
  const std::vector<int> threads = list_threads();
  if (threads.empty()) return std::nullopt;
  thread_census found;
  for (const int thread : threads) {
    const std::string path = concat("/proc/self/task/", thread);
    if (read_system_file(path + "/comm").rfind(service_thread_prefix, 0) == 0) continue;
    const blocking_call blocked = blocking_call::of(path);
    if (blocked.waits_for_descriptors() && space.is_called_by_mpi(blocked.stack)) continue;
    const bool is_idle = blocked.waits_on_futex_for_ever() && !space.is_shared(blocked.arguments[0]);
    (is_idle ? found.idle : found.active).push_back(thread);
  }
  return found;
}

}  // namespace lockstep::detail
