// lockstep for a libtorch program: all of lockstep.hpp, and what Python's torch.distributed and DDP offer.
// Checkpoints need nlohmann/json too, and are in "lockstep/adapters/libtorch/checkpoint.hpp".
#pragma once

#include "lockstep/adapters/libtorch/autocast.hpp"
#include "lockstep/adapters/libtorch/batch_norm.hpp"
#include "lockstep/adapters/libtorch/gather.hpp"
#include "lockstep/adapters/libtorch/loader.hpp"
#include "lockstep/adapters/libtorch/module.hpp"
#include "lockstep/adapters/libtorch/optimizer.hpp"
#include "lockstep/adapters/libtorch/tensor.hpp"
#include "lockstep/lockstep.hpp"
