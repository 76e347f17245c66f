// Takes each term of a parameter's gradient from the node that made it. Autograd would keep the terms of a tied weight,
// or of a unit that ran twice, whole until the last had come, and then add them into one more copy.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <typeinfo>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// It diverts while it lives.
class gradient_diversion {
 public:
  /// Returns whether it has taken the term. If not, that goes its usual way.
  using taker = std::function<bool(const at::Tensor& leaf, const at::Tensor& term)>;

  gradient_diversion(const std::vector<torch::autograd::Node*>& nodes, taker take)
      : take_(std::make_shared<taker>(std::move(take))) {
    for (torch::autograd::Node* node : nodes) {
      for (std::size_t output = 0; output < node->next_edges().size(); ++output) {
        const torch::autograd::Node* const next = node->next_edge(output).function.get();
        if (next == nullptr || typeid(*next) != typeid(torch::autograd::AccumulateGrad)) continue;
        const at::Tensor& leaf = static_cast<const torch::autograd::AccumulateGrad*>(next)->variable;
        node->add_post_hook(std::make_unique<after_node>(take_, leaf, output));
      }
    }
  }

 private:
  struct after_node final : torch::autograd::FunctionPostHook {
    after_node(std::weak_ptr<taker> of_pass, at::Tensor of, std::size_t place)
        : take(std::move(of_pass)), leaf(std::move(of)), output(place) {}

    torch::autograd::variable_list operator()(const torch::autograd::variable_list& outputs,
                                              const torch::autograd::variable_list& /*inputs*/) override {
      torch::autograd::variable_list left = outputs;
      const auto alive = take.lock();
      if (alive && left[output].defined() && (*alive)(leaf, left[output])) left[output].reset();
      return left;
    }

    std::weak_ptr<taker> take;
    at::Tensor leaf;
    std::size_t output;
  };

  std::shared_ptr<taker> take_;
};

}  // namespace lockstep::detail
