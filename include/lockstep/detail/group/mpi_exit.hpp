// Ending a process that is stuck in MPI. Nothing can make a thread return from there, and an MPI launcher ends a job
// only once one of its processes has exited.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>

#include "lockstep/detail/control/monitor.hpp"
#include "lockstep/detail/rendezvous/taken_ranks.hpp"

namespace lockstep::detail {

/// MPICH's launcher lets a job run on when a rank fails outside MPI, so one that is busy or stopped would stay for
/// ever. This asks it to end them, once those that can have had a moment to unwind.
inline void abort_through_hydra() noexcept {
  if (taken_ranks().own_variables().text("PMI_RANK").empty()) return;  // A forked child inherits exit handlers.
  const auto fd = static_cast<int>(parse_integer(environment_reader().text("PMI_FD")).value_or(-1));
  std::fflush(nullptr);
  pause_for(1);
  constexpr std::string_view request = "cmd=abort exitcode=1\n";
  ::send(fd, request.data(), request.size(), MSG_NOSIGNAL);
}

/// Whether this process calls that when it exits. The last word counts.
LOCKSTEP_DETAIL_COLD inline void set_hydra_abort_at_exit(bool aborts) noexcept {
  static std::atomic<bool> is_wanted{false};
  static std::atomic<bool> is_registered{false};
  is_wanted = aborts;
  if (!aborts || is_registered.exchange(true)) return;
  std::atexit([] {
    if (is_wanted) abort_through_hydra();
  });
}

/// The answer of MPI_Initialized or MPI_Finalized, which any thread may call at any time. False without a shared MPI.
LOCKSTEP_DETAIL_COLD inline bool ask_mpi(const char* function) noexcept {
  const auto ask = reinterpret_cast<int (*)(int*)>(::dlsym(RTLD_DEFAULT, function));
  int answer = 0;
  if (ask != nullptr) ask(&answer);
  return answer != 0;
}

[[noreturn]] LOCKSTEP_DETAIL_COLD inline void exit_from_mpi() noexcept {
  std::fflush(stdout);
  abort_through_hydra();
  ::_exit(1);
}

/// A failed job cannot throw out of the program's own MPI calls. So a rank whose MPI runs, and which has not left the
/// job after a grace, is taken to be stuck in one, and exits. If the cause is a silent rank, so does one that has left:
/// its MPI_Finalize would wait for that rank, which can neither come nor exit.
class stuck_rank_guard {
 public:
  /// It does nothing unless one of MPI's launchers has started the rank.
  LOCKSTEP_DETAIL_COLD stuck_rank_guard(monitor& job, const launch_environment& launch)
      : job_(job), is_under_hydra_(launch.launcher == launcher_kind::hydra && launch.size > 1) {
    if (launch.size == 1 || (!launch.under_mpirun() && launch.launcher != launcher_kind::slurm)) return;
    const std::uint64_t number = ++jobs_of_process();
    const bool has_mpi = ::dlsym(RTLD_DEFAULT, "MPI_Init") != nullptr;
    on_failure_ = job.on_failure([this, &job, rank = launch.rank, number, has_mpi] {
      const fault cause = job.cause();
      note_failure(cause.kind);
      if (!has_mpi) return;
      // After a stall the deadline has already passed once.
      const bool stalled = cause.kind == error_kind::timeout;
      const double grace = stalled ? std::min(job.timeout_seconds(), longest_grace) : job.timeout_seconds();
      const bool stays_stuck = stalled && cause.gone;
      start_service_thread("stuck", [has_left = has_left_, rank, number, grace, stays_stuck] {
        for (awake_clock clock; stays_stuck ? number == jobs_of_process() : !*has_left; pause_for(heartbeat_seconds)) {
          if (clock.now() < grace) continue;
          // Open MPI calls itself finalized while MPI_Finalize still waits for the silent rank.
          if (!ask_mpi("MPI_Initialized") || (!stays_stuck && ask_mpi("MPI_Finalized"))) return;
          print_notice(concat("rank ", rank, ": still runs ", seconds_text(grace), " after the job failed, perhaps in ",
                              "an MPI call of the program's own; it exits, so that the launcher ends the job"));
          exit_from_mpi();
        }
      }).detach();
    });
  }

  /// Also for a job that cannot start. The rank that was waited for will not exit by itself.
  void note_failure(error_kind kind) const noexcept {
    if (kind == error_kind::timeout && is_under_hydra_) set_hydra_abort_at_exit(true);
  }

  /// A job that succeeds shows that no rank is stuck in an earlier one.
  void note_leaving() noexcept {
    if (!has_left_->exchange(true) && is_under_hydra_ && !job_.failed()) set_hydra_abort_at_exit(false);
  }

 private:
  static constexpr double longest_grace = 30;

  /// A process that goes on to another job is not stuck.
  static std::atomic<std::uint64_t>& jobs_of_process() noexcept {
    static std::atomic<std::uint64_t> count{0};
    return count;
  }

  const monitor& job_;
  bool is_under_hydra_;
  std::shared_ptr<std::atomic<bool>> has_left_ = std::make_shared<std::atomic<bool>>(false);
  subscription on_failure_;
};

}  // namespace lockstep::detail
