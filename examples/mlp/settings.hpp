// The MLP's flags, and its entry point on each transport.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "autograd/kernels.hpp"
#include "common/options.hpp"
#include "lockstep/lockstep.hpp"

namespace mlp {

/// With --reproducible, 1 to this many ranks give the same bits.
inline constexpr std::size_t reproducible_leaves = 8;

struct settings {
  trainer::options shared;
  std::uint64_t micro_batches = 1;
  autograd::precision precision = autograd::precision::fp32;
  std::optional<lockstep::dtype> wire;
  double clip_norm = 0;  ///< 0: no clipping.
  bool shard_optimizer = false;
  bool reproducible = false;
};

// One translation unit each, since each instantiates the library for its transport. They return the exit status.
int train_on_host(lockstep::job& job, const settings& chosen);
int train_over_mpi(lockstep::job& job, const settings& chosen);
int train_on_cuda(lockstep::job& job, const settings& chosen);

}  // namespace mlp
