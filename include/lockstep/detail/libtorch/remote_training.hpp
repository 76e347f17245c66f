// A libtorch optimizer, as a remote::optimizer's step sees it.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstddef>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/adapters/libtorch/tensor.hpp"
#include "lockstep/parameters.hpp"

namespace lockstep::detail {

/// A parameter has a `grad()` only while its optimizer runs, so any other has come from outside the passes.
class remote_training {
 public:
  parameters list(const torch::nn::Module& module, const torch::optim::Optimizer& optimizer) {
    std::unordered_map<const void*, std::string> names;
    for (const auto& item : module.named_parameters()) names.emplace(item.value().unsafeGetTensorImpl(), item.key());
    values_.clear();
    parameters listed;
    for (std::size_t group = 0; group < optimizer.param_groups().size(); ++group) {
      const std::vector<at::Tensor>& members = optimizer.param_groups()[group].params();
      for (std::size_t i = 0; i < members.size(); ++i) {
        const auto named = names.find(members[i].unsafeGetTensorImpl());
        add(listed, named != names.end() ? named->second : concat("param_groups()[", group, "].params()[", i, "]"),
            members[i]);
      }
    }
    gradients_.assign(values_.size(), {});
    return listed;
  }

  /// libtorch's optimizers pass over a parameter without a gradient.
  void step(torch::optim::Optimizer& optimizer, const std::vector<slot>& used) {
    for (const slot each : used) values_.at(each.index()).mutable_grad() = std::move(gradients_[each.index()]);
    try {
      optimizer.step();
    } catch (...) {
      optimizer.zero_grad();
      throw;
    }
    optimizer.zero_grad();
  }

 private:
  void add(parameters& listed, const std::string& name, const at::Tensor& value) {
    if (value.grad().defined()) {
      throw error(error_kind::usage,
                  concat("the parameter '", name,
                         "' has a gradient from a local backward, which no pass holds and the step would lose; reach "
                         "it through lockstep::libtorch::call, on its own rank too, or call zero_grad() first"));
    }
    // A tied parameter gets the slot of its first name.
    const auto index = std::make_shared<std::size_t>();
    *index =
        listed.add(
                  name, [value] { return value; }, [this, index]() -> at::Tensor& { return gradients_.at(*index); })
            .index();
    if (*index == values_.size()) values_.push_back(value);
  }

  // By slot.
  std::vector<at::Tensor> values_;
  std::vector<at::Tensor> gradients_;
};

}  // namespace lockstep::detail
