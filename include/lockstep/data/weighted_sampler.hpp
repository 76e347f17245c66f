// Draws samples with replacement, in proportion to their weights.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/detail/data/weighted_order.hpp"

namespace lockstep {

/// Like `batch_sampler`, but an epoch is `draws` independent draws, with replacement. It keeps 8 bytes per weight,
/// borrows nothing and never communicates.
class weighted_sampler {
 public:
  using batch = detail::schedule_cursor<detail::weighted_order>::batch;

  /// `weights` is a range of numbers, one per sample; a sample of weight 0 is never drawn.
  /// Every rank must give the same arguments.
  template <class World, class Weights>
  weighted_sampler(const World& world, const Weights& weights, std::uint64_t draws, std::size_t global_batch,
                   const sampler_options& options = {})
      : schedule_(detail::sampler_rank(world), draws, global_batch, options),
        totals_(detail::total_weights(schedule_.place(), weights)),
        seed_(options.seed),
        notes_(world, draws, global_batch, options) {
    if (!options.shuffle) schedule_.place().refuse("weighted draws are always random; leave `shuffle` on");
    notes_.add_table(*totals_);
  }

  std::uint64_t steps_per_epoch() const noexcept { return schedule_.steps(); }

  /// The batches of an epoch, after its first `samples_consumed` draws.
  auto epoch(std::uint64_t epoch, std::uint64_t samples_consumed = 0) const {
    notes_.begin(epoch, samples_consumed);
    const detail::weighted_order order{totals_, derive_seed(seed_, epoch)};
    return detail::epoch_range(detail::schedule_cursor(schedule_, order, {epoch, samples_consumed}));
  }

 private:
  detail::batch_schedule schedule_;
  detail::running_totals totals_;
  std::uint64_t seed_;
  detail::epoch_notes notes_;
};

}  // namespace lockstep
