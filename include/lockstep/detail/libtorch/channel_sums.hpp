// Batch-norm's sums over one rank's values, by libtorch's own kernels.
//
// With the channels last, its CPU kernels add each channel up in one fp32 number. That puts a percent of error into a
// network's gradients, and another one for each number of ranks. So there a run of neighbouring positions is taken as
// one row of that many more channels, which is as fast, and their sums are joined afterwards.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <utility>

namespace lockstep::detail {

inline bool sums_by_position(const at::Tensor& input) {
  return input.is_cpu() && input.dim() >= 4 && input.numel() != 0 &&
         input.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

class channel_sums {
 public:
  /// `input` has elements. The results have the options `wide`.
  channel_sums(const at::Tensor& input, const at::TensorOptions& wide) : wide_(wide), channels_(input.size(1)) {
    if (!sums_by_position(input)) return;
    // No more positions than keep a sum to this many terms, since joining them has its cost too.
    constexpr std::int64_t most_terms = 32;
    const std::int64_t values = input.numel() / channels_;
    const std::int64_t of_image = values / input.size(0);
    positions_ = std::min((values + most_terms - 1) / most_terms, of_image);
    while (of_image % positions_ != 0) ++positions_;
  }

  /// The mean and the biased variance.
  std::pair<at::Tensor, at::Tensor> moments(const at::Tensor& input) const {
    // Running statistics are given only to widen the result's type.
    const auto widener = [&] {
      return input.dtype() == wide_.dtype() ? at::Tensor() : at::zeros({positions_ * channels_}, wide_);
    };
    auto [means, variances] = at::batch_norm_update_stats(columns_of(input), widener(), widener(), 0);
    if (positions_ == 1) return {means, variances};
    const at::Tensor mean = joined(means).div_(positions_);
    const at::Tensor distances = means.view({positions_, channels_}).sub_(mean).view(-1);
    return {mean, joined(variances.addcmul_(distances, distances)).div_(positions_)};
  }

  /// The sums of dy and of dy * (x - mean).
  std::pair<at::Tensor, at::Tensor> of_gradient(const at::Tensor& gradient, const at::Tensor& input,
                                                const at::Tensor& mean) const {
    const at::Tensor ones = at::ones({positions_ * channels_}, wide_);
    const auto [unasked, centred, plain] = at::native_batch_norm_backward(columns_of(gradient), columns_of(input), ones,
                                                                          {}, {}, mean.repeat(positions_), ones,
                                                                          /*train=*/true, 0, {false, true, true});
    return {joined(plain), joined(centred)};
  }

 private:
  at::Tensor columns_of(const at::Tensor& tensor) const {
    return positions_ == 1 ? tensor : tensor.movedim(1, -1).reshape({-1, positions_ * channels_});
  }

  at::Tensor joined(const at::Tensor& columns) const {
    return positions_ == 1 ? columns : columns.view({positions_, channels_}).sum(0);
  }

  at::TensorOptions wide_;
  std::int64_t channels_;
  std::int64_t positions_ = 1;
};

}  // namespace lockstep::detail
