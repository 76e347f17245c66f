// Samplers for sequences of many lengths. Ranks get about equal numbers of tokens, not of samples.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>

#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/detail/data/length_groups.hpp"

namespace lockstep {

/// Global batches of one size, each of samples of about one length, so that little padding is needed.
/// It keeps 4 bytes per sample and one group of indices, borrows nothing and never communicates.
class length_grouped_sampler {
 public:
  using batch = detail::length_cursor::batch;

  /// `lengths` is a range of integers, one per sample. Samples are sorted within groups of `batches_per_group`
  /// batches: more means less padding and less randomness. Every rank must give the same arguments.
  template <class World, class Lengths>
  length_grouped_sampler(const World& world, const Lengths& lengths, std::size_t global_batch,
                         const sampler_options& options = {}, std::size_t batches_per_group = 50)
      : plan_{detail::sampler_rank(world), detail::copy_lengths(detail::sampler_rank(world), lengths), options},
        notes_(world, plan_.lengths->size(), global_batch, options, batches_per_group) {
    if (batches_per_group == 0) plan_.place.refuse("batches_per_group is 0; it must be at least 1");
    steps_ = detail::batch_schedule(plan_.place, plan_.lengths->size(), global_batch, options).steps();
    plan_.samples = std::min<std::uint64_t>(plan_.lengths->size(), steps_ * global_batch);
    plan_.group_samples = std::min<std::uint64_t>(batches_per_group, steps_) * global_batch;
    plan_.batch_samples = global_batch;
    notes_.add_table(*plan_.lengths);
  }

  std::uint64_t steps_per_epoch() const noexcept { return steps_; }

  /// The batches of an epoch, after its first `samples_consumed` samples. Only the world size may have changed.
  auto epoch(std::uint64_t epoch, std::uint64_t samples_consumed = 0) const {
    notes_.begin(epoch, samples_consumed);
    return detail::epoch_range(detail::length_cursor(plan_, {epoch, samples_consumed}));
  }

 private:
  detail::length_plan plan_;
  detail::epoch_notes notes_;
  std::uint64_t steps_ = 0;
};

struct token_budget_options {
  std::uint64_t seed = 0;
  bool shuffle = true;
  bool count_padding = true;          ///< A batch costs its rows times its longest; else the sum of its lengths.
  std::size_t group_samples = 16384;  ///< Samples are sorted by length within groups of this many.
};

/// Global batches of as many samples as fit a number of tokens. Every sample is used once an epoch.
/// It keeps 4 bytes per sample and one group of indices, borrows nothing and never communicates.
class token_budget_sampler {
 public:
  using batch = detail::length_cursor::batch;

  /// `global_tokens` is the budget of all ranks together. Every rank must give the same arguments.
  template <class World, class Lengths>
  token_budget_sampler(const World& world, const Lengths& lengths, std::uint64_t global_tokens,
                       const token_budget_options& options = {})
      : plan_{detail::sampler_rank(world),
              detail::copy_lengths(detail::sampler_rank(world), lengths),
              {options.seed, options.shuffle}},
        notes_(world, plan_.lengths->size(), global_tokens, plan_.options,
               2 * options.group_samples + (options.count_padding ? 1 : 0)) {
    if (options.group_samples == 0) plan_.place.refuse("group_samples is 0; it must be at least 1");
    plan_.samples = plan_.lengths->size();
    plan_.group_samples = options.group_samples;
    plan_.batch_tokens = global_tokens;
    plan_.count_padding = options.count_padding;
    notes_.add_table(*plan_.lengths);
    for (std::uint64_t sample = 0; sample < plan_.samples; ++sample) {
      if (plan_.work(sample) <= global_tokens) continue;
      plan_.place.refuse("sample ", sample, " has ", detail::counted(plan_.work(sample), "token"),
                         ", more than the budget of ", global_tokens, "; raise the budget, or cut the sample");
    }
  }

  /// The number of steps differs a little between epochs. This walks the epoch to count them.
  std::uint64_t steps(std::uint64_t epoch) const {
    std::uint64_t count = 0;
    for (detail::length_cursor cursor(plan_, {epoch, 0}); cursor.next();) ++count;
    return count;
  }

  /// The batches of an epoch, after its first `samples_consumed` samples. Only the world size may have changed.
  auto epoch(std::uint64_t epoch, std::uint64_t samples_consumed = 0) const {
    notes_.begin(epoch, samples_consumed);
    return detail::epoch_range(detail::length_cursor(plan_, {epoch, samples_consumed}));
  }

 private:
  detail::length_plan plan_;
  detail::epoch_notes notes_;
};

}  // namespace lockstep
