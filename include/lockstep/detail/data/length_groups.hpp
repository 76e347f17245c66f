// The plan behind the samplers that know lengths: shuffle, sort within a group, cut the group into batches.
// Only one group is held at a time. Checkpoints store a place in this order, so it never changes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "lockstep/detail/data/batch_schedule.hpp"

namespace lockstep::detail {

using length_table = std::shared_ptr<const std::vector<std::uint32_t>>;

template <class Lengths>
length_table copy_lengths(const sampler_rank& place, const Lengths& lengths) {
  auto table = std::make_shared<std::vector<std::uint32_t>>();
  for (const auto& length : lengths) {
    if (static_cast<std::uint64_t>(static_cast<std::int64_t>(length)) > UINT32_MAX) {
      place.refuse("the length of sample ", table->size(), " is ", length, "; lengths must be from 0 to ", UINT32_MAX);
    }
    table->push_back(static_cast<std::uint32_t>(length));
  }
  table->shrink_to_fit();
  return table;
}

struct length_plan {
  sampler_rank place;
  length_table lengths;
  sampler_options options;
  std::uint64_t samples = 0;  ///< In an epoch, after any are dropped.
  std::uint64_t group_samples = 1;
  std::size_t batch_samples = SIZE_MAX;
  std::uint64_t batch_tokens = UINT64_MAX;
  bool count_padding = false;

  /// An empty sample still costs a row.
  std::uint64_t work(std::uint64_t sample) const noexcept { return std::max<std::uint32_t>(1, (*lengths)[sample]); }
};

struct listed_order {
  std::shared_ptr<const std::vector<std::uint64_t>> samples;
  std::size_t first;

  std::uint64_t operator()(std::size_t i) const noexcept { return (*samples)[first + i]; }
};

class length_cursor {
 public:
  using batch = basic_batch<listed_order>;

  length_cursor(length_plan plan, const sampler_position& start)
      : plan_(std::move(plan)), order_(epoch_order(plan_.lengths->size(), plan_.options, start.epoch)), at_(start) {
    plan_.place.check_resume(start.samples_consumed, plan_.lengths->size());
    if (start.samples_consumed >= plan_.samples) return;
    const std::uint64_t inside = start.samples_consumed % plan_.group_samples;
    load_group(start.samples_consumed - inside);
    while (cuts_[batch_] < inside) ++batch_;
    if (cuts_[batch_] != inside) {
      plan_.place.refuse("no batch begins after ", start.samples_consumed, " samples of epoch ", start.epoch,
                         "; resume with the lengths, seed and batch limits that the position was saved with");
    }
  }

  std::optional<batch> next() {
    if (at_.samples_consumed >= plan_.samples) return std::nullopt;
    if (batch_ + 1 == cuts_.size()) load_group(at_.samples_consumed);
    const listed_order order{group_, cuts_[batch_]};
    batch_extent extent;
    extent.samples = cuts_[batch_ + 1] - cuts_[batch_];
    extent.global_size = plan_.options.pad ? plan_.batch_samples : extent.samples;
    share_by_work(order, extent);
    ++batch_;
    at_.samples_consumed += extent.samples;
    extent.next = at_.samples_consumed < plan_.samples ? at_ : sampler_position{at_.epoch + 1, 0};
    return batch(order, extent);
  }

 private:
  void load_group(std::uint64_t first) {
    std::vector<std::uint64_t> sorted(std::min(plan_.group_samples, plan_.samples - first));
    // The most work first, and equals in their shuffled order.
    std::vector<std::pair<std::uint64_t, std::uint64_t>> keys(sorted.size());
    for (std::size_t i = 0; i < keys.size(); ++i) keys[i] = {~std::uint64_t{plan_.work(order_(first + i))}, i};
    std::sort(keys.begin(), keys.end());
    for (std::size_t i = 0; i < keys.size(); ++i) sorted[i] = order_(first + keys[i].second);
    const std::vector<std::size_t> cuts = cut(sorted);

    // An epoch opens with its first group's longest batch, so that too little memory shows at once.
    // Where batches have one size, a short one stays last.
    const std::size_t batches = cuts.size() - 1;
    const bool ends_short = plan_.batch_samples != SIZE_MAX && sorted.size() % plan_.batch_samples != 0;
    const std::size_t from = first == 0 ? 1 : 0;
    const std::size_t to = std::max(from, batches - (ends_short ? 1 : 0));
    const std::uint64_t key = derive_seed(plan_.options.seed, at_.epoch, first + 1);
    const permutation shuffled = plan_.options.shuffle ? permutation(to - from, key) : permutation();

    auto group = std::make_shared<std::vector<std::uint64_t>>();
    group->reserve(sorted.size());
    cuts_.assign(1, 0);
    for (std::size_t place = 0; place < batches; ++place) {
      const std::size_t chosen = place >= from && place < to ? from + shuffled(place - from) : place;
      // Longest, shortest, second longest...: any run of the batch then has about the mean length.
      for (std::size_t low = cuts[chosen], high = cuts[chosen + 1]; low < high;) {
        group->push_back(sorted[low++]);
        if (low < high) group->push_back(sorted[--high]);
      }
      cuts_.push_back(group->size());
    }
    for (std::uint64_t repeat = 0; plan_.options.pad && group->size() % plan_.batch_samples != 0; ++repeat) {
      group->push_back(order_(repeat % plan_.samples));
    }
    group_ = std::move(group);
    batch_ = 0;
  }

  std::vector<std::size_t> cut(const std::vector<std::uint64_t>& sorted) const {
    std::vector<std::size_t> cuts{0};
    std::uint64_t tokens = 0;
    for (std::size_t i = 0; i < sorted.size(); ++i) {
      const std::uint64_t cost = plan_.work(sorted[plan_.count_padding ? cuts.back() : i]);
      if (i - cuts.back() == plan_.batch_samples || cost > plan_.batch_tokens - tokens) {
        cuts.push_back(i);
        tokens = plan_.work(sorted[i]);
      } else {
        tokens += cost;
      }
    }
    cuts.push_back(sorted.size());
    return cuts;
  }

  /// A sample goes to the rank in whose even share of the tokens its middle lies.
  void share_by_work(const listed_order& order, batch_extent& extent) const noexcept {
    std::uint64_t total = 0;
    for (std::size_t i = 0; i < extent.global_size; ++i) total += plan_.work(order(i));
    const std::uint64_t begin = share_begin(2 * total, plan_.place.rank(), plan_.place.ranks());
    const std::uint64_t end = share_begin(2 * total, plan_.place.rank() + 1, plan_.place.ranks());
    std::uint64_t before = 0;
    for (std::size_t i = 0; i < extent.global_size; ++i) {
      const std::uint64_t work = plan_.work(order(i));
      const std::uint64_t twice_middle = 2 * before + work;
      if (twice_middle >= end) break;
      ++(twice_middle < begin ? extent.offset : extent.size);
      before += work;
    }
  }

  length_plan plan_;
  permutation order_;
  sampler_position at_;
  std::shared_ptr<const std::vector<std::uint64_t>> group_;
  std::vector<std::size_t> cuts_;  // where the group's batches begin, and its end
  std::size_t batch_ = 0;
};

}  // namespace lockstep::detail
