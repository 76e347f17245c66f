// Batch-norm over the global batch, as Python's SyncBatchNorm, on CPUs too.
//
// In training, each forward and backward through such a layer is a collective. Every rank must therefore run the model
// and give `backward` a loss that came from it, a rank without samples on a batch of no rows. In evaluation it is
// local.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/adapters/libtorch/tensor.hpp"
#include "lockstep/detail/libtorch/norm_conversion.hpp"

namespace lockstep::detail {

class sync_batch_norm_impl : public torch::nn::BatchNorm1dImpl {
 public:
  template <class Transport>
  sync_batch_norm_impl(const communicator<Transport>& world, const torch::nn::BatchNormOptions& chosen,
                       call_site site = call_site::here())
      : BatchNorm1dImpl(chosen) {
    share_layer(*this, world, site);
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a module's forward is never virtual
  at::Tensor forward(const at::Tensor& input) {
    double share = options.momentum().value_or(0);
    if (is_training() && options.track_running_stats()) {
      num_batches_tracked += 1;
      if (!options.momentum()) share = 1 / num_batches_tracked.item<double>();
    }
    return at::batch_norm(input, weight, bias, running_mean, running_var,
                          is_training() || !options.track_running_stats(), share, options.eps(),
                          at::globalContext().userEnabledCuDNN());
  }

  std::shared_ptr<Module> clone(const std::optional<at::Device>& device = std::nullopt) const override {
    const auto copy = std::make_shared<sync_batch_norm_impl>(*this);
    static_cast<BatchNorm1dImpl&>(*copy) = dynamic_cast<BatchNorm1dImpl&>(*BatchNorm1dImpl::clone(device));
    return copy;
  }
};

}  // namespace lockstep::detail

namespace lockstep::libtorch {

/// Makes every BatchNorm1d, 2d and 3d in the module take its statistics over the ranks of `world`. The layers keep
/// their types, names and tensors, and share the communicator. A `clone` of the module is not converted. Local, but
/// every rank must convert the same layers.
///
/// A stock layer refuses one value in a channel before lockstep sees it. Where a rank's share may be one row of an
/// [N, C] input, use `sync_batch_norm`.
template <class Transport>
void convert_sync_batch_norm(const communicator<Transport>& world, torch::nn::Module& module,
                             detail::call_site site = detail::call_site::here()) {
  detail::for_each_batch_norm(
      module, [&](const std::string& /*name*/, auto& layer) { detail::share_layer(layer, world, site); });
}

/// A converted batch-norm from the start, for an input of two or more dimensions and shares of any size. It is used as
/// a `torch::nn::BatchNorm1d`, and made as `sync_batch_norm(world, BatchNormOptions)`. That is local, and shares the
/// communicator. As any clone, its own keeps to one rank until it is converted.
TORCH_MODULE_IMPL(sync_batch_norm, detail::sync_batch_norm_impl);

}  // namespace lockstep::libtorch
