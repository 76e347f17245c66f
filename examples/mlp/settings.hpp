// The MLP's flags, and its entry point on each transport.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "autograd/kernels.hpp"
#include "common/options.hpp"
#include "common/step_options.hpp"
#include "lockstep/lockstep.hpp"

namespace mlp {

/// With --reproducible, 1 to this many ranks give the same bits.
inline constexpr std::size_t reproducible_leaves = 8;

struct settings {
  trainer::options shared;
  trainer::step_options step;
  autograd::precision precision = autograd::precision::fp32;
  bool reproducible = false;
  std::vector<std::uint64_t> hidden{512, 256};
  bool shard_weights = false;
  std::uint64_t shard_group = 0;      ///< 0: all ranks.
  std::uint64_t pipeline_stages = 0;  ///< 0: no pipeline.
  std::uint64_t micro_batches = 8;    ///< Of a pipeline. `step` has those of --accumulate.

  void add_to(trainer::command_line& flags);
  void add_hidden_to(trainer::command_line& flags);
  /// Completes them after parsing. Throws std::invalid_argument for flags that cannot work together.
  void settle(const trainer::command_line& flags);
  /// Throws a usage error unless the flags suit a job of this size.
  void require_fit(int ranks, bool can_survive) const;
};

// One translation unit each, since each instantiates the library for its transport. They return the exit status.
int train_on_host(lockstep::job& job, const settings& chosen);
int train_over_mpi(lockstep::job& job, const settings& chosen);
int train_on_cuda(lockstep::job& job, const settings& chosen);

}  // namespace mlp
