// A deadline for the MPI calls that have no non-blocking form, or that come before the ranks can watch each other.
#pragma once

#include <sys/eventfd.h>

#include <thread>

#include "lockstep/detail/group/mpi_exit.hpp"

namespace lockstep::detail {

/// Nothing can make a thread return from inside MPI. If it is still there a second after the job has failed, or at
/// the deadline, this tells the cause and ends the process, which makes the launcher end the others.
class mpi_watchdog {
 public:
  mpi_watchdog(monitor& job, const char* function)
      : returned_(checked_fd(::eventfd(0, EFD_CLOEXEC), "make an event descriptor")),
        thread_(start_service_thread("mpi", [this, &job, function] { watch(job, function); })) {}
  mpi_watchdog(const mpi_watchdog&) = delete;
  mpi_watchdog& operator=(const mpi_watchdog&) = delete;
  ~mpi_watchdog() {
    ::eventfd_write(returned_.get(), 1);
    thread_.join();
  }

 private:
  static constexpr double grace_seconds = 1;

  bool returns_within(double seconds) const noexcept {
    pollfd returned{returned_.get(), POLLIN, 0};
    poll_for(&returned, 1, seconds);
    return returned.revents != 0;
  }

  void watch(monitor& job, const char* function) const noexcept {
    for (awake_clock clock; !job.failed();) {
      if (returns_within(heartbeat_seconds)) return;
      // Later than the coordinator's deadline, since it can name the silent rank.
      if (clock.now() < job.timeout_seconds() + grace_seconds) continue;
      job.report(
          error(error_kind::timeout,
                concat("has waited ", seconds_text(clock.now()), " in ", function,
                       ": another rank is stopped or has not called it, or the network is down", deadline_hint)));
    }
    if (!returns_within(grace_seconds)) exit_from_mpi();
  }

  unique_fd returned_;
  std::thread thread_;
};

}  // namespace lockstep::detail
