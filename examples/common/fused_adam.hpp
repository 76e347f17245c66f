// Python's Adam(fused=True), which libtorch has as a kernel but not as an optimizer. The stock one makes a dozen passes
// over each parameter, and this makes one.
#pragma once

#include <torch/optim/adam.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace trainer {

/// Its state is the stock one's. It has no amsgrad and takes no closure.
class fused_adam : public torch::optim::Adam {
 public:
  using Adam::Adam;

  at::Tensor step(LossClosure closure = nullptr) override {
    TORCH_CHECK(!closure, "fused_adam takes no closure");
    const at::NoGradGuard no_grad;
    for (auto& group : param_groups()) {
      std::vector<at::Tensor> weights, gradients, means, squares, steps;
      std::int64_t last_count = 0;
      for (const at::Tensor& weight : group.params()) {
        if (!weight.grad().defined()) continue;
        torch::optim::AdamParamState& kept = state_of(weight);
        ++kept.step();
        if (weight.numel() == 0) continue;
        const bool is_as_last = std::exchange(last_count, kept.step()) == kept.step();
        steps.push_back(is_as_last ? steps.back() : at::full({}, kept.step(), weight.options().dtype(at::kFloat)));
        weights.push_back(weight);
        gradients.push_back(weight.grad());
        means.push_back(kept.exp_avg());
        squares.push_back(kept.exp_avg_sq());
      }
      if (weights.empty()) continue;
      const auto& chosen = static_cast<const torch::optim::AdamOptions&>(group.options());
      TORCH_CHECK(!chosen.amsgrad(), "fused_adam has no amsgrad");
      at::_fused_adam_(weights, gradients, means, squares, {}, steps, chosen.lr(), std::get<0>(chosen.betas()),
                       std::get<1>(chosen.betas()), chosen.weight_decay(), chosen.eps(), false, false);
    }
    return {};
  }

 private:
  torch::optim::AdamParamState& state_of(const at::Tensor& weight) {
    auto& kept = state()[weight.unsafeGetTensorImpl()];
    if (!kept) {
      auto fresh = std::make_unique<torch::optim::AdamParamState>();
      fresh->exp_avg(at::zeros_like(weight)).exp_avg_sq(at::zeros_like(weight));
      kept = std::move(fresh);
    }
    return static_cast<torch::optim::AdamParamState&>(*kept);
  }
};

}  // namespace trainer
