// Batch-norm statistics over the global batch, for forward and backward.
#pragma once

#include <cstddef>
#include <memory>

#include "lockstep/communicator.hpp"
#include "lockstep/step.hpp"

namespace lockstep {

namespace detail {
template <class Device>
class batch_statistics;
}  // namespace detail

/// One for each batch-norm layer. Every rank must make each call, also a rank with an empty batch,
/// whose tensors may then hold anything. They must not fall between `begin` and `finish` unless every
/// rank readies its gradients in one order, so use `synchronize`. Tensors are borrowed, and have one floating element
/// for each channel, in the device's memory; others throw a usage error. On a GPU nothing waits but `total_count`.
template <class Transport>
class shared_batch_norm {
  using tensor = const detail::any_tensor&;
  using options = const detail::call_options<typename Transport::stream_type>&;

 public:
  /// Local.
  shared_batch_norm(const communicator<Transport>& world, std::size_t channels);
  shared_batch_norm(shared_batch_norm&& other) noexcept;
  shared_batch_norm& operator=(shared_batch_norm&& other) noexcept;
  ~shared_batch_norm();

  /// Takes the mean and the variance of this rank's `count` values in each channel, and replaces them with those of all
  /// ranks' values. Both variances are biased: the sum of squares is divided by the count, not by one less.
  void forward(std::size_t count, tensor mean, tensor variance, options call = {});

  /// Takes this rank's **sums** of dy and of dy * (x - mean), and replaces them with the **means** over the global
  /// batch that the input gradient needs; the gradients of scale and shift come from the sums before the call.
  /// `own` is the weight that this rank gives the step, since a loss that is a mean scales dy differently on each rank.
  /// A rank with values needs a weight above 0, as they have a gradient through the statistics even if all their
  /// losses are masked.
  ///
  /// `count` is that of the `forward` that this belongs to. Without it, that is the latest which has had no backward.
  void backward(const weight& own, tensor sum_dy, tensor sum_dy_centred, options call = {});
  void backward(std::size_t count, const weight& own, tensor sum_dy, tensor sum_dy_centred, options call = {});

  /// All ranks' values in a channel at the last `forward`, as the unbiased running variance needs. Local.
  double total_count(options call = {}) const;

 private:
  friend struct detail::adapter_access;

  void copy_total_count(tensor count, options call) const;

  std::unique_ptr<detail::batch_statistics<typename Transport::device_type>> state_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/batch_norm.ipp"
#endif
