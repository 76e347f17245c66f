// Cuts an epoch into global batches of one size.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "lockstep/detail/data/batch.hpp"
#include "lockstep/detail/data/permutation.hpp"
#include "lockstep/seed.hpp"

namespace lockstep::detail {

/// Cuts an epoch into global batches of one size, and each into even shares.
class batch_schedule {
 public:
  batch_schedule(sampler_rank place, std::uint64_t samples, std::size_t global_batch, const sampler_options& options)
      : place_(place),
        samples_(samples),
        global_batch_(global_batch),
        drop_last_(options.drop_last),
        pad_(options.pad) {
    if (samples > permutation::max_size) place.refuse("a sampler takes at most 2^63 samples, and was given ", samples);
    if (global_batch == 0 || global_batch > permutation::max_size) {
      place.refuse("the global batch size is ", global_batch, "; it must be from 1 to 2^63");
    }
    if (drop_last_ && pad_) place.refuse("a sampler cannot both drop and pad the last batch; choose one");
    if (drop_last_ && samples != 0 && samples < global_batch) {
      place.refuse("drop_last would drop all ", counted(samples, "sample"), ", as the global batch is ", global_batch,
                   "; use a smaller batch, or keep the last one");
    }
  }

  const sampler_rank& place() const noexcept { return place_; }
  std::uint64_t samples() const noexcept { return samples_; }
  std::size_t global_batch() const noexcept { return global_batch_; }
  std::uint64_t steps() const noexcept {
    return drop_last_ ? samples_ / global_batch_ : divide_rounding_up<std::uint64_t>(samples_, global_batch_);
  }

  bool has_batch_at(std::uint64_t consumed) const noexcept {
    return samples_ - consumed >= (drop_last_ ? global_batch_ : 1);
  }

  batch_extent extent_at(const sampler_position& at) const noexcept {
    batch_extent extent;
    extent.samples = std::min<std::uint64_t>(global_batch_, samples_ - at.samples_consumed);
    extent.global_size = pad_ ? global_batch_ : extent.samples;
    extent.offset = share_begin(extent.global_size, place_.rank(), place_.ranks());
    extent.size = share_begin(extent.global_size, place_.rank() + 1, place_.ranks()) - extent.offset;
    const std::uint64_t consumed = at.samples_consumed + extent.samples;
    extent.next = has_batch_at(consumed) ? sampler_position{at.epoch, consumed} : sampler_position{at.epoch + 1, 0};
    return extent;
  }

 private:
  sampler_rank place_;
  std::uint64_t samples_;
  std::size_t global_batch_;
  bool drop_last_;
  bool pad_;
};

/// An epoch's order, seen from the start of a batch. Padding wraps round to the start of the epoch.
template <class EpochOrder>
struct shifted_order {
  EpochOrder order;
  std::uint64_t first;
  std::uint64_t samples;

  std::uint64_t operator()(std::size_t i) const noexcept {
    const std::uint64_t place = first + i;
    return order(place < samples ? place : place % samples);
  }
};

template <class EpochOrder>
class schedule_cursor {
 public:
  using batch = basic_batch<shifted_order<EpochOrder>>;

  schedule_cursor(const batch_schedule& schedule, EpochOrder order, const sampler_position& start)
      : schedule_(schedule), order_(std::move(order)), at_(start) {
    schedule.place().check_resume(start.samples_consumed, schedule.samples());
  }

  std::optional<batch> next() noexcept {
    if (!schedule_.has_batch_at(at_.samples_consumed)) return std::nullopt;
    const batch_extent extent = schedule_.extent_at(at_);
    const std::uint64_t first = std::exchange(at_.samples_consumed, at_.samples_consumed + extent.samples);
    return batch({order_, first, schedule_.samples()}, extent);
  }

 private:
  batch_schedule schedule_;
  EpochOrder order_;
  sampler_position at_;
};

inline permutation epoch_order(std::uint64_t samples, const sampler_options& options, std::uint64_t epoch) noexcept {
  return options.shuffle ? permutation(samples, derive_seed(options.seed, epoch)) : permutation();
}

}  // namespace lockstep::detail
