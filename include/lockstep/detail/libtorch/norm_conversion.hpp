// Makes a stock batch-norm layer a shared one where it stands.
//
// A C++ module holds its layers by their types, and their `forward` is not virtual, so none can be replaced as in
// Python. Instead a layer's running mean is marked, and libtorch's dispatcher sends `batch_norm` here, which looks for
// the mark.
#pragma once

#include <ATen/ops/batch_norm_compositeimplicitautograd_dispatch.h>
#include <torch/library.h>
#include <torch/nn/modules/batchnorm.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "lockstep/detail/libtorch/shared_norm.hpp"

namespace lockstep::detail {

/// A hook that never runs: of all that a tensor can carry, hooks outlast `to` and `load`.
struct norm_mark final : torch::autograd::FunctionPreHook {
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override {
    return gradients;
  }

  static norm_mark* on(const at::Tensor& tensor) {
    auto* const meta = tensor.defined() ? torch::autograd::impl::get_autograd_meta(tensor) : nullptr;
    return meta == nullptr || meta->hooks_.empty() ? nullptr : dynamic_cast<norm_mark*>(meta->hooks_.back().get());
  }

  std::shared_ptr<shared_norm> layer;
  /// Only for a layer without running statistics, which asks for the batch's in evaluation too. Its running mean is an
  /// empty tensor that exists for the mark.
  const torch::nn::Module* untracked = nullptr;
};

inline at::Tensor batch_norm_kernel(const at::Tensor& input, const std::optional<at::Tensor>& scale,
                                    const std::optional<at::Tensor>& shift, const std::optional<at::Tensor>& given_mean,
                                    const std::optional<at::Tensor>& running_var, bool training, double momentum,
                                    double eps, bool cudnn) {
  at::Tensor running_mean = given_mean.value_or(at::Tensor());
  if (const norm_mark* const mark = norm_mark::on(running_mean)) {
    if (mark->untracked != nullptr) running_mean.reset();
    if ((mark->untracked != nullptr ? mark->untracked->is_training() : training) && !mark->layer->can_leave(input))
      return mark->layer->apply(input, scale, shift, {running_mean, running_var.value_or(at::Tensor()), momentum, eps});
  }
  return at::compositeimplicitautograd::batch_norm(input, scale, shift, running_mean, running_var, training, momentum,
                                                   eps, cudnn);
}

/// Once for the process, whose dispatcher it is. Unmarked layers compute as before.
inline void route_batch_norm() {
  static const torch::Library registration = [] {
    torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    using key = c10::DispatchKey;
    for (const key each : {key::AutogradCPU, key::AutogradCUDA, key::CPU, key::CUDA})
      library.impl("batch_norm", torch::dispatch(each, TORCH_FN(batch_norm_kernel)));
    return library;
  }();
}

/// Calls `visit(name, layer)` for each stock batch-norm layer, the module itself included.
template <class Visit>
void for_each_batch_norm(torch::nn::Module& module, const Visit& visit) {
  module.apply([&](const std::string& name, torch::nn::Module& part) {
    if (auto* const layer = part.as<torch::nn::BatchNorm1dImpl>()) visit(name, *layer);
    if (auto* const layer = part.as<torch::nn::BatchNorm2dImpl>()) visit(name, *layer);
    if (auto* const layer = part.as<torch::nn::BatchNorm3dImpl>()) visit(name, *layer);
  });
}

template <class Layer, class Transport>
void share_layer(Layer& layer, const communicator<Transport>& world, call_site site) {
  route_batch_norm();
  if (!layer.running_mean.defined()) layer.running_mean = at::empty({0});
  auto mark = std::make_unique<norm_mark>();
  mark->layer = std::make_shared<shared_norm_on<Transport>>(world, layer.options.num_features(), site);
  if (!layer.running_var.defined()) mark->untracked = &layer;
  torch::autograd::impl::clear_hooks(layer.running_mean);
  torch::autograd::impl::add_hook(layer.running_mean, std::move(mark));
}

}  // namespace lockstep::detail
