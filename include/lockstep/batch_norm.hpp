// Batch-norm statistics over the global batch, for forward and backward.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/engine/bucket_plan.hpp"
#include "lockstep/step.hpp"

namespace lockstep {
namespace detail {

/// Each rank's row holds its count, its means, then its variances.
struct merge_moments_program {
  const double* rows;
  double* merged;
  std::size_t ranks;
  std::size_t channels;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()(std::size_t channel) const {
    const std::size_t length = 1 + 2 * channels;
    double count = 0;
    double sum = 0;
    for (const double* row = rows; row != rows + ranks * length; row += length) {
      if (row[0] == 0) continue;
      count += row[0];
      sum += row[0] * row[1 + channel];
    }
    const double mean = count == 0 ? 0 : sum / count;
    // Around the global mean, so that a large mean cannot swamp a small variance.
    double squares = 0;
    for (const double* row = rows; row != rows + ranks * length; row += length) {
      const double distance = row[1 + channel] - mean;
      if (row[0] != 0) squares += row[0] * (row[1 + channels + channel] + distance * distance);
    }
    merged[1 + channel] = mean;
    merged[1 + channels + channel] = count == 0 ? 0 : squares / count;
    if (channel == 0) merged[0] = count;
  }
};

struct backward_scales_program {
  weight_data own;
  const double* total_count;
  double* scales;  // into the sum over the ranks, then back to this rank's units

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    scales[0] = own.to_sum();
    const double units = own.is_mean ? own.read() : 1;
    scales[1] = units == 0 || *total_count == 0 ? 0 : 1 / (units * *total_count);
  }
};

}  // namespace detail

/// One for each batch-norm layer. Every rank must make each call, also a rank with an empty batch,
/// whose tensors may then hold anything. They must not fall between `begin` and `finish` unless every
/// rank readies its gradients in one order, so use `synchronize`. Tensors have one floating element
/// for each channel, in the device's memory. On a GPU nothing waits but `total_count`.
template <class Transport>
class shared_batch_norm {
  using device_type = typename Transport::device_type;
  using tensor = const detail::any_tensor&;
  using options = const detail::call_options<typename device_type::stream_type>&;

 public:
  /// Local.
  shared_batch_norm(const communicator<Transport>& world, std::size_t channels) : world_(world), channels_(channels) {
    if (channels == 0) link().refuse("shared_batch_norm needs at least one channel");
    memory_ = link().device().allocate((2 + (1 + ranks()) * row_length()) * sizeof(double));
  }

  /// Takes the mean and the biased variance of this rank's `count` values in each channel, and
  /// replaces them with those of all ranks' values.
  void forward(std::size_t count, tensor mean, tensor variance, options call = {}) {
    const std::array<detail::slice, 2> moments{checked(mean), checked(variance)};
    device_type& device = link().device();
    device.enqueue(call.stream.value_or(link().stream()), [&] {
      double* const own = rows() + static_cast<std::size_t>(link().rank()) * row_length();
      const auto samples = static_cast<double>(count);
      device.store(own, &samples, sizeof samples);
      device.pack(moments, {own + 1, 2 * channels_, dtype::f64}, nullptr, detail::pack_mode::assign);
      const detail::slice all{rows(), ranks() * row_length(), dtype::f64};
      link().all_gather({detail::purpose::batch_norm, call.site}, own, all,
                        detail::strided(row_length(), link().size(), all.count, offsets_));
      device.run_each(channels_, detail::merge_moments_program{rows(), merged(), ranks(), channels_});
      device.unpack({merged() + 1, 2 * channels_, dtype::f64}, moments, {});
    });
    has_forward_ = true;
    has_values_ = count != 0;
  }

  /// Takes this rank's sums of dy and of dy * (x - mean), and replaces them with the means over the
  /// global batch that the input gradient needs. `own` is the weight that this rank gives the step,
  /// since a loss that is a mean scales dy differently on each rank. A rank with values needs a weight
  /// above 0, as they have a gradient through the statistics even if all their losses are masked.
  void backward(const weight& own, tensor sum_dy, tensor sum_dy_centred, options call = {}) {
    require_forward("backward");
    if (has_values_ && detail::data_of(own).is_known_zero()) {
      link().refuse(
          "a weight of 0 would drop the gradient that this rank's values get through shared batch-norm; make the loss "
          "a sum, and give this call and the step sum_over(1e-30)");
    }
    const std::array<detail::slice, 2> sums{checked(sum_dy), checked(sum_dy_centred)};
    device_type& device = link().device();
    device.enqueue(call.stream.value_or(link().stream()), [&] {
      const detail::slice flat{rows(), 2 * channels_, dtype::f64};
      device.run(detail::backward_scales_program{detail::data_of(own), merged(), scales()});
      device.pack(sums, flat, scales(), detail::pack_mode::assign);
      link().all_reduce({detail::purpose::batch_norm, call.site}, flat, reduce_op::sum);
      device.unpack(flat, sums, {scales() + 1});
    });
  }

  /// All ranks' values in a channel at the last `forward`, as the unbiased running variance needs. Local.
  double total_count(options call = {}) const {
    require_forward("total_count");
    double count = 0;
    link().device().enqueue(call.stream.value_or(link().stream()),
                            [&] { link().device().load(&count, merged(), sizeof count); });
    return count;
  }

 private:
  detail::channel<Transport>& link() const noexcept { return detail::channel_of(world_); }
  std::size_t ranks() const noexcept { return static_cast<std::size_t>(world_.size()); }
  std::size_t row_length() const noexcept { return 1 + 2 * channels_; }
  double* scales() const noexcept { return static_cast<double*>(memory_.data()); }
  double* merged() const noexcept { return scales() + 2; }
  double* rows() const noexcept { return merged() + row_length(); }

  void require_forward(const char* name) const {
    if (!has_forward_) link().refuse("shared_batch_norm's `", name, "` needs a `forward` first");
  }

  detail::slice checked(const tensor_view& view) const {
    if (view.size() != channels_ || !detail::is_floating(view.type()) || view.memory() != device_type::kind ||
        view.read_only() || view.data() == nullptr) {
      link().refuse("shared_batch_norm got ", detail::describe(view), " in ", detail::describe(view.memory()),
                    "; pass ", channels_, " writable floating elements in ", detail::describe(device_type::kind));
    }
    return detail::slice_of(view);
  }

  communicator<Transport> world_;
  std::size_t channels_;
  typename device_type::memory memory_;
  std::vector<std::size_t> offsets_;
  bool has_forward_ = false;
  bool has_values_ = false;
};

}  // namespace lockstep
