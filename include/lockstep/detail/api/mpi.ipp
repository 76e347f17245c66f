// The bodies of mpi/communicator.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/transport/hierarchy/transport.hpp"
#include "lockstep/detail/transport/mpi/network.hpp"

namespace lockstep::mpi {

LOCKSTEP_DETAIL_API communicator connect(job& member, const options& chosen) {
  return detail::connect_job<transport>(member, [&](detail::group& members) {
    if (member.can_survive()) {
      members.refuse(
          "under MPI a job cannot go on without a rank, since MPI's ranks are fixed; leave out --min-ranks, or "
          "use lockstep::ucx::connect, which needs UCX");
    }
    const auto session = detail::join_mpi(members, chosen.communicator, chosen.largest_message_bytes);
    const auto open_network = [&] {
      return detail::mpi_network::open(members.monitor(), session, chosen.communicator, chosen.largest_message_bytes);
    };
    // On one host no MPI call is made on that thread.
    const bool may_use_thread = members.membership().single_host() || session->allows_threads();
    return detail::hierarchy_transport::connect(members, open_network, chosen.progress_thread && may_use_thread);
  });
}

LOCKSTEP_DETAIL_API void meet(job& member, MPI_Comm ranks) {
  detail::job_runtime& runtime = *detail::access::state(member);
  if (!runtime.has_met()) detail::mpi_session::join(runtime, ranks);
}

}  // namespace lockstep::mpi
