// Starts MPI if the program has not, and makes sure that MPI and the job agree on who the ranks are.
#pragma once

#include <mpi.h>

#include <array>
#include <string>

#include "lockstep/detail/transport/mpi/watchdog.hpp"
#include "lockstep/job.hpp"

namespace lockstep::detail {

inline void check_mpi(job_state& state, int code, const char* function) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  state.monitor.raise(error(error_kind::system, concat(function, " failed: ", text.data())));
}

inline bool mpi_is_finalized() noexcept {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

inline void start_mpi(job_state& state) {
  if (mpi_is_finalized()) {
    state.monitor.raise(error(error_kind::launch,
                              "MPI has been finalized, and cannot start twice: a program that runs several jobs must "
                              "call MPI_Init_thread and MPI_Finalize itself"));
  }
  int started = 0;
  MPI_Initialized(&started);
  if (started != 0) return;
  if (!state.launch.under_mpirun() && state.launch.launcher != launcher_kind::slurm) {
    state.monitor.raise(error(error_kind::launch,
                              "CPU ranks on several hosts talk through MPI, and MPI did not start these: start the "
                              "program with mpirun, or with srun --mpi=pmix"));
  }
  int provided = 0;
  const mpi_watchdog deadline(state.monitor, "MPI_Init_thread");
  check_mpi(state, MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
  // MPI_Finalize waits for every rank, so after a failure it would never return.
  state.after_success = [&state] {
    const mpi_watchdog last_deadline(state.monitor, "MPI_Finalize");
    if (!mpi_is_finalized()) MPI_Finalize();
  };
}

/// Collective. Afterwards MPI runs, `ranks` is known to match the job, and the job's monitor is watching.
inline void join_mpi(job_state& state, MPI_Comm ranks) {
  // A rank that is missing here costs the others an exception; inside MPI's start it would cost them their process.
  if (state.has_met()) state.control.broadcast({});
  start_mpi(state);
  int rank = -1;
  int size = 0;
  if (ranks != MPI_COMM_NULL) {
    check_mpi(state, MPI_Comm_rank(ranks, &rank), "MPI_Comm_rank");
    check_mpi(state, MPI_Comm_size(ranks, &size), "MPI_Comm_size");
  }
  if (rank != state.launch.rank || size != state.launch.size) {
    state.monitor.raise(error(
        error_kind::launch,
        concat("is one of ", state.launch.size, " in the job, but rank ", rank, " of ", size,
               " in the MPI communicator: use the mpirun of the MPI library that the program was built with, or srun "
               "--mpi=pmix, and a communicator of all ranks in the same order")));
  }
  if (state.has_met()) return;
  state.meet_through([&](std::string& card) {
    const mpi_watchdog deadline(state.monitor, "the MPI_Bcast by which the ranks meet");
    auto length = static_cast<int>(card.size());
    check_mpi(state, MPI_Bcast(&length, 1, MPI_INT, 0, ranks), "MPI_Bcast");
    card.resize(static_cast<std::size_t>(length));
    check_mpi(state, MPI_Bcast(card.data(), length, MPI_CHAR, 0, ranks), "MPI_Bcast");
  });
}

}  // namespace lockstep::detail
