// The bodies of ucx/communicator.hpp. With LOCKSTEP_SEPARATE_COMPILATION, exactly one file of a program that uses UCX
// includes this. The program needs lockstep/src.hpp too, in the same file or another.
#pragma once

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#error "define LOCKSTEP_SEPARATE_COMPILATION for every file of the program, or do not include a src.hpp"
#endif

#include "lockstep/lockstep.hpp"
#include "lockstep/ucx/communicator.hpp"

// After the declarations.
#include "lockstep/detail/api/templates.ipp"
#include "lockstep/detail/api/ucx.ipp"

LOCKSTEP_DETAIL_INSTANTIATE_HANDLES(template, lockstep::ucx::transport)
