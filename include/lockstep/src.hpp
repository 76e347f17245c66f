// The bodies of lockstep.hpp, sharded.hpp, pipeline.hpp and remote.hpp. With LOCKSTEP_SEPARATE_COMPILATION defined for
// every file of a program, exactly one of them includes this, and the others compile several times as fast.
#pragma once

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#error "define LOCKSTEP_SEPARATE_COMPILATION for every file of the program, or do not include a src.hpp"
#endif

#include "lockstep/lockstep.hpp"
#include "lockstep/remote.hpp"

// After the declarations.
#include "lockstep/detail/api/any_communicator.ipp"
#include "lockstep/detail/api/host.ipp"
#include "lockstep/detail/api/job.ipp"
#include "lockstep/detail/api/remote.ipp"
#include "lockstep/detail/api/report.ipp"
#include "lockstep/detail/api/templates.ipp"

LOCKSTEP_DETAIL_INSTANTIATE_ENGINE(template, lockstep::detail::host_device)
LOCKSTEP_DETAIL_INSTANTIATE_HANDLES(template, lockstep::host::transport)
