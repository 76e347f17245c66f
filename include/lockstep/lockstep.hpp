// Everything that needs neither CUDA nor MPI: only the standard library and POSIX.
#pragma once

#include "lockstep/comm/host.hpp"
#include "lockstep/core/seed.hpp"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/job/run.hpp"
#include "lockstep/training/batch_norm.hpp"
#include "lockstep/training/compare_gradients.hpp"
#include "lockstep/training/data_parallel.hpp"
#include "lockstep/training/loss_scaler.hpp"
#include "lockstep/training/metrics.hpp"
#include "lockstep/training/shared_seed.hpp"
