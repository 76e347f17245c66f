// Tells the adapter when autograd has added to a parameter's gradient.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "lockstep/error.hpp"

namespace lockstep::detail {

/// Owns a parameter's one hook that runs after its gradient has been accumulated.
class accumulation_hook {
 public:
  accumulation_hook(at::Tensor parameter, const std::string& name, std::function<void(const at::Tensor&)> action)
      : parameter_(std::move(parameter)) {
    if (torch::autograd::impl::post_acc_grad_hooks(parameter_)) {
      throw error(error_kind::usage, concat("parameter '", name,
                                            "' already has a hook after accumulation; remove it, or destroy the "
                                            "distributed_module that has this parameter"));
    }
    auto after = std::make_unique<callback>(std::move(action));
    before_ = parameter_.register_hook([state = after.get(), gradient = &parameter_.mutable_grad()](
                                           const at::Tensor& /*term*/) { state->is_new = !gradient->defined(); });
    torch::autograd::impl::set_post_acc_grad_hooks(parameter_, std::move(after));
  }
  accumulation_hook(accumulation_hook&&) noexcept = default;
  accumulation_hook& operator=(accumulation_hook&&) = delete;

  /// Whether any `distributed_module` has this parameter.
  static bool is_on(const at::Tensor& parameter) {
    return dynamic_cast<const callback*>(torch::autograd::impl::post_acc_grad_hooks(parameter).get()) != nullptr;
  }

  /// For a parameter that has this hook: whether the program has registered none of its own.
  static bool is_alone_on(const at::Tensor& parameter) {
    const auto& registered = torch::autograd::impl::get_autograd_meta(parameter)->cpp_hooks_list_;
    return registered && registered->size() == 1;
  }

  ~accumulation_hook() {
    if (!parameter_.defined()) return;
    parameter_.remove_hook(before_);
    torch::autograd::impl::set_post_acc_grad_hooks(parameter_, nullptr);
  }

 private:
  struct callback final : torch::autograd::PostAccumulateGradHook {
    explicit callback(std::function<void(const at::Tensor&)> to_call) : action(std::move(to_call)) {}

    /// Autograd may take a view of another tensor as a new gradient, and go on using that tensor. One that the program
    /// made, as a part of a flat buffer, stays where it is.
    void operator()(const at::Tensor& parameter) override {
      at::Tensor& gradient = parameter.mutable_grad();
      if (is_new && gradient.defined() && gradient.has_storage() && gradient.storage().use_count() > 1) {
        gradient = gradient.clone(at::MemoryFormat::Preserve);
      }
      action(parameter);
    }

    std::function<void(const at::Tensor&)> action;
    bool is_new = false;
  };

  at::Tensor parameter_;
  unsigned before_ = 0;
};

}  // namespace lockstep::detail
