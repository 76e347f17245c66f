// Keeps MPI moving while this rank makes no MPI call.
//
// A transfer can be complete here while its last acknowledgement still waits in one of MPI's queues, which only an
// MPI call empties. Were this rank then to wait for the others outside MPI, all would wait for the deadline.
#pragma once

#include <mpi.h>

#include <memory>
#include <mutex>

#include "lockstep/detail/transport/mpi/session.hpp"

namespace lockstep::detail {

/// MPI deletes the attributes of MPI_COMM_SELF first of all in MPI_Finalize, which the program may call at any time.
struct finalize_gate {
  std::mutex mutex;
  bool closed = false;

  static int close(MPI_Comm /*self*/, int /*key*/, void* attribute, void* /*extra*/) {
    const std::unique_ptr<std::shared_ptr<finalize_gate>> gate(static_cast<std::shared_ptr<finalize_gate>*>(attribute));
    const std::lock_guard lock((*gate)->mutex);
    (*gate)->closed = true;
    return MPI_SUCCESS;
  }
};

/// Polls on the monitor's thread for the rest of the job. MPI must have granted MPI_THREAD_MULTIPLE.
inline void poll_mpi_when_idle(job_state& state) {
  if (state.idle_polling) return;
  const auto gate = std::make_shared<finalize_gate>();
  int key = MPI_KEYVAL_INVALID;
  check_mpi(state, MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, finalize_gate::close, &key, nullptr),
            "MPI_Comm_create_keyval");
  check_mpi(state, MPI_Comm_set_attr(MPI_COMM_SELF, key, new std::shared_ptr<finalize_gate>(gate)),
            "MPI_Comm_set_attr");
  MPI_Comm_free_keyval(&key);
  state.idle_polling = state.monitor.on_tick([gate] {
    const std::lock_guard lock(gate->mutex);
    int found = 0;
    if (!gate->closed) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_SELF, &found, MPI_STATUS_IGNORE);
  });
}

}  // namespace lockstep::detail
