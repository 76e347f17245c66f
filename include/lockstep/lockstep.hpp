// Everything that needs neither CUDA nor MPI: only the standard library and POSIX.
#pragma once

#include "lockstep/comm/host.hpp"
#include "lockstep/core/seed.hpp"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/job/run.hpp"
