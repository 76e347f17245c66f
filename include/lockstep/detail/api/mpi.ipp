// The bodies of mpi/communicator.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/transport/mpi/transport.hpp"

namespace lockstep::mpi {

LOCKSTEP_DETAIL_API communicator connect(job& member, const options& chosen) {
  return detail::connect_job<transport>(member, [&](detail::group& members) {
    return std::make_unique<detail::mpi_transport>(members, chosen.communicator, chosen.progress_thread,
                                                   chosen.largest_message_bytes);
  });
}

LOCKSTEP_DETAIL_API void meet(job& member, MPI_Comm ranks) {
  detail::job_runtime& runtime = *detail::access::state(member);
  if (!runtime.has_met()) detail::mpi_session::join(runtime, ranks);
}

}  // namespace lockstep::mpi
