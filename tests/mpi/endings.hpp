// Jobs that end badly, or nearly so, around a program's own use of MPI. tests/failure/endings runs them.
#pragma once

#include <mpi.h>

#include <fstream>
#include <optional>
#include <string>

#include "failure/scenarios.hpp"
#include "lockstep/mpi/communicator.hpp"

namespace scenario {

/// Rank 0 leaves only once the file that SCENARIO_ARGUMENT names is there.
inline int leave_on_cue(const lockstep::job& job) {
  const std::string cue = lockstep::detail::environment_reader().text("SCENARIO_ARGUMENT");
  while (job.rank() == 0 && ::access(cue.c_str(), F_OK) != 0) pause_for(0.01);
  say(concat("leaving ", job.rank().value()));
  return 0;
}

/// It never starts MPI, and stays in a failed job for longer than a rank that had would be allowed to.
inline int dump_without_mpi() {
  lockstep::job job;
  say(concat("joined ", job.rank().value()));
  if (job.rank() == 1) job.fail(std::runtime_error("out of luck"));
  pause_for(lockstep::detail::environment_reader().timeout_seconds(0) + 2);
  say("dumped");
  return 0;
}

/// Rank 1's first job times out, since rank 0 waits until it has made the file that SCENARIO_ARGUMENT names.
inline int time_out_and_try_again(int rank) {
  const std::string cue = lockstep::detail::environment_reader().text("SCENARIO_ARGUMENT");
  if (rank == 1) {
    lockstep::job_options hasty;
    hasty.timeout_seconds = 0.1;
    try {
      const lockstep::job job(hasty);
    } catch (const lockstep::error&) {
      say("tries again");
      std::ofstream(cue).flush();
    }
  }
  while (rank == 0 && ::unlink(cue.c_str()) != 0) pause_for(0.01);
  const lockstep::job job;
  say(concat("joined ", rank));
  return 0;
}

inline int use_own_mpi(lockstep::job& job, const std::string& mode) {
  const bool odd = job.rank() == 1;
  if (mode == "stop-before-connect" && odd) ::raise(SIGSTOP);
  auto world = lockstep::mpi::connect(job);
  checked_step(world, 0);
  say(concat("warmed up ", job.rank().value()));
  if ((mode == "stop-before-barrier" || mode == "stop-before-finalize") && odd) ::raise(SIGSTOP);
  if (mode == "stop-first-before-barrier" && job.rank() == 0) ::raise(SIGSTOP);
  if (mode == "busy-before-finalize" && odd) pause_for(600);
  if ((mode == "throw-before-barrier" || mode == "throw-and-go-on") && odd) throw std::runtime_error("out of luck");
  if (mode == "busy-before-finalize" || mode == "throw-and-go-on") world.barrier();
  if (mode != "stop-before-finalize") MPI_Barrier(MPI_COMM_WORLD);
  return 0;
}

/// Nothing unless the first argument is "ending". The second is the mode.
inline std::optional<int> play_ending(int argc, char** argv) {
  if (argc != 3 || std::string(argv[1]) != "ending") return std::nullopt;
  const std::string mode = argv[2];
  const bool owns_mpi = mode != "on-cue" && mode != "stop-before-connect" && mode != "stop-before-joining";
  const int rank = lockstep::detail::environment_reader().launch().rank;
  say(concat("started ", rank, ", pid ", ::getpid()));
  if (mode == "dump-without-mpi") return dump_without_mpi();
  if (mode == "time-out-and-try-again") return time_out_and_try_again(rank);
  if (mode == "stop-before-joining" && rank == 1) ::raise(SIGSTOP);
  int provided = 0;
  if (owns_mpi) MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  int status = lockstep::run(argc, argv, [&](lockstep::job& job) {
    say(concat("joined ", job.rank().value(), " of ", job.size()));
    return mode == "on-cue" ? leave_on_cue(job) : use_own_mpi(job, mode);
  });
  if (mode == "throw-and-go-on") {
    pause_for(lockstep::detail::environment_reader().timeout_seconds(0) + 1);
    say("went on");
    status = 0;
  }
  if (owns_mpi) MPI_Finalize();
  return status;
}

}  // namespace scenario
