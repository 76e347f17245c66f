// Batch-norm's sums over one rank's values, by libtorch's own kernels.
//
// With the channels last, its CPU kernels add each channel up in one fp32 number. That puts a percent of error into a
// network's gradients, and another one for each number of ranks. So there each position of an image is summed as a
// channel of its own, which is as fast, and the positions are joined afterwards.
#pragma once

#include <ATen/ATen.h>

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
    // With few images, joining all positions would cost as much as the sum.
    constexpr std::int64_t many_images = 8;
    if (sums_by_position(input))
      positions_ = input.size(0) >= many_images ? input.numel() / input.size(0) / channels_ : input.size(-1);
  }

  /// The mean and the biased variance.
  std::pair<at::Tensor, at::Tensor> moments(const at::Tensor& input) const {
    // The running statistics given here only choose the result's type.
    const at::Tensor unused = at::zeros({positions_ * channels_}, wide_);
    auto [means, variances] = at::batch_norm_update_stats(columns_of(input), unused, unused.clone(), 0);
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
