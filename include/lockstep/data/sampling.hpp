// The values that all samplers share.
#pragma once

#include <cstdint>

namespace lockstep {

/// All that a checkpoint stores of a sampler. It means the same at every world size.
struct sampler_position {
  std::uint64_t epoch = 0;
  std::uint64_t samples_consumed = 0;  ///< Over all ranks, within the epoch.

  friend constexpr bool operator==(const sampler_position& a, const sampler_position& b) noexcept {
    return a.epoch == b.epoch && a.samples_consumed == b.samples_consumed;
  }
  friend constexpr bool operator!=(const sampler_position& a, const sampler_position& b) noexcept { return !(a == b); }
};

/// Every rank must give the same options.
struct sampler_options {
  std::uint64_t seed = 0;
  bool shuffle = true;     ///< Without it, step k takes samples kB to (k+1)B - 1.
  bool drop_last = false;  ///< Leaves out a last batch that is short.
  bool pad = false;        ///< Fills a short last batch with repeats from the start of the epoch.
};

}  // namespace lockstep
