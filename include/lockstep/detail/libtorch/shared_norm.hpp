// Batch-norm over the global batch, from libtorch's own kernels and `shared_batch_norm`.
#pragma once

#include <ATen/ATen.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "lockstep/batch_norm.hpp"
#include "lockstep/detail/libtorch/channel_sums.hpp"
#include "lockstep/detail/libtorch/exchange.hpp"
#include "lockstep/detail/libtorch/streams.hpp"

namespace lockstep::detail {

/// The running statistics may be undefined.
struct norm_settings {
  at::Tensor running_mean;
  at::Tensor running_var;
  double momentum = 0;
  double eps = 0;
};

/// One layer's link to the other ranks.
class shared_norm {
 public:
  virtual ~shared_norm() = default;
  /// Whether the stock layer gives the same.
  virtual bool can_leave(const at::Tensor& input) const = 0;
  /// In training.
  virtual at::Tensor apply(const at::Tensor& input, const std::optional<at::Tensor>& scale,
                           const std::optional<at::Tensor>& shift, norm_settings settings) = 0;
};

template <class Transport>
class shared_norm_on final : public shared_norm, public std::enable_shared_from_this<shared_norm_on<Transport>> {
 public:
  shared_norm_on(const communicator<Transport>& world, std::int64_t channels, call_site site)
      : world_(world),
        statistics_(world, static_cast<std::size_t>(channels)),
        passes_(backward_passes::of(world_.comm)),
        channels_(channels),
        site_(site) {}

  bool can_leave(const at::Tensor& input) const override {
    return (world_.size() == 1 || is_working_alone(world_.comm)) && !sums_by_position(input);
  }

  at::Tensor apply(const at::Tensor& input, const std::optional<at::Tensor>& scale,
                   const std::optional<at::Tensor>& shift, norm_settings settings) override {
    if (input.dim() < 2 || input.size(1) != channels_) {
      world_.refuse("a batch-norm of ", channels_, " channels got an input of ", c10::str(input.sizes()),
                    "; a rank without samples gives it no rows, but the other extents as usual");
    }
    const c10::intrusive_ptr<exchange> use =
        c10::make_intrusive<one_use>(this->shared_from_this(), std::move(settings));
    return exchange_function::apply(use, input, scale, shift);
  }

 private:
  class one_use final : public exchange {
   public:
    one_use(std::shared_ptr<shared_norm_on> layer, norm_settings settings)
        : layer_(std::move(layer)), settings_(std::move(settings)) {}

    at::Tensor forward(context& saved, const at::Tensor& input, const at::Tensor& scale,
                       const at::Tensor& shift) override {
      wide_ = input.options().dtype(wide_type_of(input));
      count_ = static_cast<std::size_t>(input.numel() / layer_->channels_);
      std::tie(mean_, variance_) =
          count_ == 0 ? std::pair(per_channel(0), per_channel(0)) : channel_sums(input, wide_).moments(input);
      layer_->statistics_.forward(count_, mean_, variance_, layer_->world_.at(layer_->site_));
      if (settings_.running_mean.defined()) update_running_statistics();
      saved.save_for_backward({input, scale});
      has_shift_ = shift.defined();
      return count_ == 0 ? at::empty_like(input) : normalise(input, widened(scale), widened(shift));
    }

    std::array<at::Tensor, 3> backward(context& saved, const at::Tensor& given) override {
      const torch::autograd::variable_list inputs = saved.get_saved_variables();
      const at::Tensor& input = inputs[0];
      const at::Tensor gradient = given.contiguous(input.suggest_memory_format());
      const at::Tensor inverse = (variance_ + settings_.eps).rsqrt_();
      const at::Tensor scale = inputs[1].defined() ? widened(inputs[1]) : per_channel(1);
      auto [mean_dy, mean_dy_centred] = count_ == 0 ? std::pair(per_channel(0), per_channel(0))
                                                    : channel_sums(input, wide_).of_gradient(gradient, input, mean_);
      const at::Tensor of_shift = mean_dy.clone();
      const at::Tensor of_scale = mean_dy_centred * inverse;
      share(count_, mean_dy, mean_dy_centred);

      at::Tensor of_input;
      if (saved.needs_input_grad(0) && count_ == 0) {
        of_input = at::empty_like(input);
      } else if (saved.needs_input_grad(0)) {
        // (dy - mean_dy - (x - mean) inverse^2 mean_dy_centred) inverse scale, in two passes.
        const at::Tensor slope = inverse * scale;
        of_input = normalise(input, mean_dy_centred.mul_(slope).mul_(inverse).neg_(), mean_dy.mul_(slope).neg_());
        std::vector<std::int64_t> along_channels(static_cast<std::size_t>(input.dim()), 1);
        along_channels[1] = layer_->channels_;
        of_input.addcmul_(gradient, slope.view(along_channels));
      }
      return {of_input, inputs[1].defined() ? of_scale : at::Tensor(), has_shift_ ? of_shift : at::Tensor()};
    }

    void stand_in() override {
      at::Tensor sums = per_channel(0);
      at::Tensor centred = per_channel(0);
      share(0, sums, centred);
    }

   private:
    at::Tensor per_channel(double value) const { return at::full({layer_->channels_}, value, wide_); }
    at::Tensor widened(const at::Tensor& tensor) const { return tensor.defined() ? tensor.to(wide_) : tensor; }

    at::Tensor normalise(const at::Tensor& input, const at::Tensor& scale, const at::Tensor& shift) const {
      return std::get<0>(
          at::native_batch_norm(input, scale, shift, mean_, variance_, /*training=*/false, 0, settings_.eps));
    }

    void share(std::size_t count, at::Tensor& sum_dy, at::Tensor& sum_dy_centred) {
      const backward_pass pass = layer_->passes_->current(layer_->site_);
      layer_->statistics_.backward(count, pass.own, sum_dy, sum_dy_centred, layer_->world_.at(pass.site));
      is_done = true;
    }

    /// The count stays on the device, so that a GPU is not waited for. A batch of nothing changes nothing.
    void update_running_statistics() const {
      at::Tensor total = at::empty({1}, wide_);
      adapter_access::copy_total_count(layer_->statistics_, total, layer_->world_.at(layer_->site_));
      const at::Tensor share = total.sign().mul_(settings_.momentum);
      const at::Tensor unbiased = variance_ * (total / (total - 1).clamp_min_(1));
      const at::Tensor kept = 1 - share;
      settings_.running_mean.mul_(kept).addcmul_(mean_, share);
      settings_.running_var.mul_(kept).addcmul_(unbiased, share);
    }

    std::shared_ptr<shared_norm_on> layer_;
    norm_settings settings_;
    at::TensorOptions wide_;
    std::size_t count_ = 0;
    at::Tensor mean_;
    at::Tensor variance_;
    bool has_shift_ = false;
  };

  torch_world<Transport> world_;
  shared_batch_norm<Transport> statistics_;
  std::shared_ptr<backward_passes> passes_;
  std::int64_t channels_;
  call_site site_;
};

}  // namespace lockstep::detail
