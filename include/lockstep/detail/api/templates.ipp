// The bodies of every public template that works on a device, for a file that instantiates them.
#pragma once

#include "lockstep/detail/api/batch_norm.ipp"
#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/api/data_parallel.ipp"
#include "lockstep/detail/api/sparse.ipp"

#ifdef LOCKSTEP_SEPARATE_COMPILATION
// Otherwise these two bring their own bodies, to the programs that name them.
#include "lockstep/pipeline.hpp"
#include "lockstep/sharded.hpp"
// After the declarations.
#include "lockstep/detail/api/pipeline.ipp"
#include "lockstep/detail/api/sharded.ipp"
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): `prefix` is `template` or `extern template`
#define LOCKSTEP_DETAIL_INSTANTIATE_ENGINE(prefix, Device) \
  prefix class lockstep::detail::device_comm<Device>;      \
  prefix class lockstep::detail::trainer<Device>;          \
  prefix class lockstep::detail::sharded_trainer<Device>;  \
  prefix class lockstep::detail::stage_runner<Device>;     \
  prefix class lockstep::detail::batch_statistics<Device>; \
  prefix class lockstep::detail::replicated_rows<Device>;  \
  prefix class lockstep::detail::sharded_rows<Device>;

#define LOCKSTEP_DETAIL_INSTANTIATE_HANDLES(prefix, Transport) \
  prefix class lockstep::communicator<Transport>;              \
  prefix class lockstep::data_parallel<Transport>;             \
  prefix class lockstep::fully_sharded<Transport>;             \
  prefix class lockstep::pipeline<Transport>;                  \
  prefix class lockstep::shared_batch_norm<Transport>;         \
  prefix class lockstep::sparse_reducer<Transport>;            \
  prefix class lockstep::sharded_table<Transport>;
// NOLINTEND(bugprone-macro-parentheses)

#ifdef LOCKSTEP_SEPARATE_COMPILATION
// lockstep/src.hpp compiles these.
LOCKSTEP_DETAIL_INSTANTIATE_ENGINE(extern template, lockstep::detail::host_device)
LOCKSTEP_DETAIL_INSTANTIATE_HANDLES(extern template, lockstep::host::transport)
#endif
