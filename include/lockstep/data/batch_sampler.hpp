// Deals out global batches of one size, shuffled or in order, with no table and no communication.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/data/sampling.hpp"
#include "lockstep/detail/data/batch_schedule.hpp"
#include "lockstep/detail/data/epoch_notes.hpp"

namespace lockstep {

/// Gives each rank its share of each global batch: of n samples, rank r takes floor(rn/W) up to floor((r+1)n/W).
/// All ranks take the same number of steps, and the order of samples does not depend on W.
/// It borrows nothing, never blocks and never communicates. Bad arguments throw a usage error.
///
/// A `batch` is a small value that may outlive its sampler. `size()`, `empty()`, `[i]`, `begin()` and `end()` give this
/// rank's sample indices, and `padding()` how many at their end are repeats. `global_size()`, `global(i)` and
/// `offset()` give the global batch, and `next_position()` where to resume after it.
class batch_sampler {
 public:
  using batch = detail::schedule_cursor<detail::permutation>::batch;

  /// `world` is anything with `rank()` and `size()`. Every rank must give the same other arguments; with a job or
  /// a communicator, the first training step warns if they do not.
  template <class World>
  batch_sampler(const World& world, std::uint64_t samples, std::size_t global_batch,
                const sampler_options& options = {})
      : schedule_(detail::sampler_rank(world), samples, global_batch, options),
        options_(options),
        notes_(world, samples, global_batch, options) {}

  std::uint64_t samples() const noexcept { return schedule_.samples(); }
  std::uint64_t steps_per_epoch() const noexcept { return schedule_.steps(); }

  /// The batches of an epoch, after its first `samples_consumed` samples. The world size and the batch size
  /// may differ from those with which the samples were consumed.
  auto epoch(std::uint64_t epoch, std::uint64_t samples_consumed = 0) const {
    notes_.begin(epoch, samples_consumed);
    return detail::epoch_range(
        detail::schedule_cursor(schedule_, detail::epoch_order(samples(), options_, epoch), {epoch, samples_consumed}));
  }

 private:
  detail::batch_schedule schedule_;
  sampler_options options_;
  detail::epoch_notes notes_;
};

}  // namespace lockstep
