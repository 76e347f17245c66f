// The bodies of host.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/transport/shm/transport.hpp"

namespace lockstep {

LOCKSTEP_DETAIL_API host::communicator host::connect(job& job) {
  return detail::connect_job<transport>(job, [](detail::group& members) {
    if (!members.membership().single_host()) {
      throw error(error_kind::launch,
                  "this job spans hosts, but lockstep::host::connect joins the ranks of one host only; for CPUs use "
                  "lockstep::ucx::connect or lockstep::mpi::connect, which need a build with UCX or MPI, and for GPUs "
                  "lockstep::cuda::connect");
    }
    return std::make_unique<detail::shm_transport>(members, members.membership().has_spare_core());
  });
}

namespace detail::shm {

LOCKSTEP_DETAIL_API std::shared_ptr<heap> heap_of(any_comm& comm) noexcept {
  return static_cast<device_comm<host_device>&>(comm).transport().heap();
}

LOCKSTEP_DETAIL_API void* allocate_in(heap& memory, std::size_t bytes) { return memory.allocate(bytes); }

LOCKSTEP_DETAIL_API void deallocate_in(heap& memory, void* data, std::size_t bytes) noexcept {
  memory.deallocate(data, bytes);
}

}  // namespace detail::shm
}  // namespace lockstep
