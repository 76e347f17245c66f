// The values that a training step takes and gives. Nothing here communicates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/base/access.hpp"
#include "lockstep/detail/base/step_reader.hpp"
#include "lockstep/detail/base/weight_data.hpp"
#include "lockstep/parameters.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep {

/// How much a rank's gradients count. A step's result is the sum of weight x mean gradient over the ranks, divided by
/// the sum of the weights: the mean over the global batch, however it was dealt.
/// Make one with `mean_over`, `sum_over` or `end_of_data`.
class weight {
 public:
  /// The gradients carry this loss scale, and the step divides by it in the same pass. Leave it out
  /// for fp16 gradients, which would underflow, and divide in the optimizer instead.
  weight with_loss_scale(double scale) const noexcept {
    weight result = *this;
    result.state_.loss_scale = scale;
    return result;
  }

  /// The step leaves the sum over the global batch, for an update that divides by the batch size itself. Every rank
  /// must say so, one without samples too; of several micro-batches or leaves, the last decides.
  weight keep_sum() const noexcept {
    weight result = *this;
    result.state_.keeps_sum = true;
    return result;
  }

 private:
  friend struct detail::access;

  explicit weight(const detail::weight_data& data) noexcept : state_(data) {}

  detail::weight_data state_;
};

/// This rank's gradients are the mean over `amount` samples or tokens. `amount` is a number, or a
/// pointer to one in the device's memory that stays valid until the step is finished and is read in
/// stream order. At 0 the gradients are ignored, whatever they hold.
template <class Amount>
weight mean_over(Amount amount) noexcept {
  return detail::access::make<weight>(detail::make_weight(amount, true));
}

/// The same, for gradients that are a sum. The step's result is still the mean.
template <class Amount>
weight sum_over(Amount amount) noexcept {
  return detail::access::make<weight>(detail::make_weight(amount, false));
}

/// This rank has run out of data. It keeps stepping, with weight 0, until the step says that all ranks have.
inline weight end_of_data() noexcept {
  detail::weight_data made;
  made.has_data = false;
  return detail::access::make<weight>(made);
}

/// What happens when a rank's weights have come to differ from rank 0's.
enum class on_drift : std::uint8_t { warn, fail, ignore };

/// Whether `synchronize_buffers` gives every rank rank 0's buffers, or their mean over the ranks.
enum class buffer_mode : std::uint8_t { copy, mean };

/// Every rank must choose the same; set-up checks that.
struct data_parallel_options {
  /// 0 lets the library choose.
  std::size_t bucket_bytes = 0;
  /// Slots in the order in which backward finishes them. Those left out follow, last added first.
  std::vector<slot> order;
  /// fp32, fp16, bf16 or int8: how gradients other than fp64 travel between GPUs and between hosts. By default fp16,
  /// and between CPUs bf16 too, is widened to fp32. Shared memory has no wire, and always sums in fp32 or wider.
  /// int8 carries each step's rounding error into the next. `rebind`, a checkpoint's `load` and a step that is not
  /// finite drop that error, and no checkpoint holds it.
  std::optional<dtype> wire_type;
  /// ZeRO-1: each rank gets and updates only its `shards`, then calls `gather_weights`.
  bool shard_optimizer = false;
  /// Above 0, reproducible mode with this many leaves: a power of two, at least the world size.
  std::size_t leaves = 0;
  /// Weights are compared after the first step, and then after every 64. `ignore` also turns off the warnings about
  /// the ranks' samplers and samples.
  on_drift replica_check = on_drift::warn;
};

/// Samples [begin, end) of the global batch, in reproducible mode.
struct leaf {
  std::size_t index = 0;
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const noexcept { return end - begin; }
  bool empty() const noexcept { return begin == end; }
};

/// Elements [offset, offset + size) of a parameter, in memory order, that this rank updates. Their
/// optimizer state goes at `state_offset` in arrays of `shard_size()` elements.
struct shard {
  slot parameter;
  std::size_t offset = 0;
  std::size_t size = 0;
  std::size_t state_offset = 0;
};

/// What a step found out. It is the same on every rank, so loops may branch on it. It borrows the `data_parallel`, and
/// throws if it is read after the next step has begun. On a GPU the first read waits for the step, and none but
/// `non_finite_flag` can be captured.
class step_result {
 public:
  /// The sum of every rank's weight.
  double total_weight() const { return reader_->total_weight(step_); }
  /// No rank had a sample. The gradients are zeros, and the optimizer should not run.
  bool empty() const { return total_weight() == 0; }
  /// Every rank said `end_of_data`.
  bool end_of_data() const { return !reader_->any_rank_had_data(step_); }
  /// No rank with samples had a gradient for this parameter. The optimizer should pass it over.
  bool unused(slot parameter) const { return !reader_->was_used(step_, parameter.index()); }

  /// Some rank called `drop_step`. The gradients may hold anything, and the optimizer must not run. Such a step is not
  /// `finite` either, so whatever passes over an overflow passes over it too.
  bool dropped() const { return reader_->was_dropped(step_); }

  /// Some rank had had SIGTERM when this step began; see `job::catch_sigterm`. It stays true in later steps.
  bool stop_requested() const { return reader_->stop_requested(step_); }

  /// The step left no gradient infinite or NaN, whatever has been done to them since. A single rank stops looking if it
  /// is not asked in its first 100 steps; a later first question gets a warning, and the gradients as they then are.
  bool finite() const { return !reader_->overflowed(step_); }

  /// The opposite, as 0 or 1 in the device's memory, for a kernel on the step's stream. Does not wait.
  const std::uint32_t* non_finite_flag() const { return reader_->overflow_flag(step_); }

 private:
  friend struct detail::access;

  step_result(detail::step_reader& reader, std::uint64_t step) noexcept : reader_(&reader), step_(step) {}

  detail::step_reader* reader_;
  std::uint64_t step_;
};

/// The rows that a step touched, merged and weighted. The views are of the library's memory, on the communicator's
/// device, and stay valid until the next call on the object that gave them.
struct sparse_rows {
  std::size_t count = 0;
  tensor_view indices;  ///< `count` different uint64 row numbers, rising.
  tensor_view values;   ///< `count` rows, in fp32 (fp64 for a table of fp64). The caller may change them.
  double total_weight = 0;
  std::size_t bytes_received = 0;  ///< The gradient values that reached this rank from others.
};

/// What `compare_with_one_rank` found.
struct gradient_comparison {
  /// The largest, over the parameters, of |N-rank gradient - one-rank gradient| / |one-rank gradient|.
  /// Rounding in fp32 gives about 1e-6. It is 1e300 where either is not finite, or only the one-rank gradient is 0.
  double relative_error = 0;
  /// The parameter with that error.
  std::string parameter;
  /// |N-rank gradient| / |one-rank gradient| there. Near the world size or its reciprocal, a sum was taken for a mean.
  double norm_ratio = 1;
};

}  // namespace lockstep
