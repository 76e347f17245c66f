// Remote calls, remote objects, backward across calls, and the optimizer for those. Include this, and not its parts.
#pragma once

#include "lockstep/remote/function.hpp"
#include "lockstep/remote/handle.hpp"
#include "lockstep/remote/optimizer.hpp"
#include "lockstep/remote/pass.hpp"
#include "lockstep/remote/registry.hpp"
#include "lockstep/remote/service.hpp"

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/remote.ipp"
#endif
