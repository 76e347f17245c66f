// Connects CPU ranks on any number of hosts through UCX, under any launcher. Link with UCX 1.13 or later (-lucp -lucs).
#pragma once

#include "lockstep/communicator.hpp"

namespace lockstep::detail {
class host_device;
}  // namespace lockstep::detail

namespace lockstep::ucx {

/// Only a template argument, as in `data_parallel<transport>`.
struct transport {
  using device_type = detail::host_device;
  using stream_type = detail::no_stream;
};

using communicator = lockstep::communicator<transport>;

/// Every rank of the job must call it, and it blocks until all have. The ranks of a host share memory, so a job on one
/// host does not start UCX. It fails the job if UCX finds no device, or cannot reach a rank.
communicator connect(job& member);

}  // namespace lockstep::ucx

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/ucx.ipp"
#endif
