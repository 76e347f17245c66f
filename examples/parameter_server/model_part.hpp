// The layers that one rank trains, with their optimizer. Nothing here communicates.
#pragma once

#include <cstddef>
#include <vector>

#include "mlp/mode.hpp"

namespace parameter_server {

class model_part {
 public:
  model_part(mlp::network& model, mlp::range layers, const trainer::options& shared)
      : weights_(mlp::weights_of(model, layers)),
        optimizer_(mlp::make_optimizer(model.device(), shared, size_of(weights_))) {
    const mlp::range own = mlp::architecture::parameters_of(layers);
    for (std::size_t index = own.begin; index < own.end; ++index) parameters_.push_back(&model.parameter(index));
  }

  const std::vector<autograd::parameter*>& parameters() const { return parameters_; }
  const std::vector<lockstep::named_view>& weights() const { return weights_; }
  autograd::optimizer& optimizer() { return optimizer_; }

  void update() {
    optimizer_.begin_step();
    std::size_t offset = 0;
    for (autograd::parameter* each : parameters_) {
      optimizer_.update(*each, 0, each->value.size(), offset);
      offset += each->value.size();
    }
  }

  /// The weights and Adam's moments, under the names that mlp's checkpoints give them.
  std::vector<lockstep::named_view> state() {
    std::vector<lockstep::named_view> all = weights_;
    if (optimizer_.rule() != autograd::method::adam) return all;
    std::size_t offset = 0;
    for (const auto& [name, view] : weights_) {
      all.emplace_back("adam.mean." + name, lockstep::host_view(optimizer_.mean().data() + offset, view.size()));
      all.emplace_back("adam.mean_square." + name,
                       lockstep::host_view(optimizer_.mean_square().data() + offset, view.size()));
      offset += view.size();
    }
    return all;
  }

 private:
  static std::size_t size_of(const std::vector<lockstep::named_view>& tensors) {
    std::size_t size = 0;
    for (const lockstep::named_view& each : tensors) size += each.view.size();
    return size;
  }

  std::vector<lockstep::named_view> weights_;
  autograd::optimizer optimizer_;
  std::vector<autograd::parameter*> parameters_;
};

}  // namespace parameter_server
