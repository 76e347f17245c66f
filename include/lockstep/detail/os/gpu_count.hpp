// Counts GPUs without linking to CUDA, and without starting it in this process.
#pragma once

#include <dlfcn.h>
#include <sys/wait.h>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// What the loaded driver counts, or -1 if it has not been initialised.
inline int count_driver_devices(void* driver) noexcept {
  const auto get_count = reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuDeviceGetCount"));
  int count = 0;
  return get_count != nullptr && get_count(&count) == 0 ? count : -1;
}

/// A short-lived child asks the driver, so CUDA stays uninitialised here.
inline int count_gpus() {
  constexpr const char* driver_name = "libcuda.so.1";
  void* const driver = ::dlopen(driver_name, RTLD_LAZY);
  if (driver == nullptr) return 0;
  // A child cannot use CUDA once its parent has started it.
  int count = count_driver_devices(driver);
  if (count >= 0) return count;
  fd_pair answer = make_pipe(O_NONBLOCK);
  const pid_t child = fork_registry::fork_keeping_descriptors();
  if (child < 0) throw error(error_kind::system, "cannot start a process to count GPUs: " + errno_text(errno));
  if (child == 0) {
    const auto initialise = reinterpret_cast<int (*)(unsigned)>(::dlsym(driver, "cuInit"));
    if (initialise != nullptr && initialise(0) == 0) count = count_driver_devices(driver);
    ::_exit(::write(answer.second.get(), &count, sizeof count) < 0 ? 1 : 0);
  }
  answer.second.reset();
  pollfd readable{answer.first.get(), POLLIN, 0};
  for (awake_clock clock; readable.revents == 0 && clock.now() < 60;) poll_for(&readable, 1, 0.5);
  if (::read(answer.first.get(), &count, sizeof count) < 0) ::kill(child, SIGKILL);
  while (::waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  return std::max(count, 0);
}

}  // namespace lockstep::detail
