// SGD and Adam, as PyTorch has them by default. They update ranges, so a rank may keep state for its shard alone.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "autograd/tensor.hpp"

namespace autograd {

enum class method : std::uint8_t { sgd, adam };

class optimizer {
 public:
  /// Adam keeps its two moments for `state_size` elements; SGD keeps nothing.
  optimizer(device& where, method rule, double rate, std::size_t state_size)
      : device_(&where),
        rule_(rule),
        rate_(rate),
        mean_(where, {1, rule == method::adam ? state_size : 0}),
        mean_square_(where, mean_.shape()) {}

  /// Call it once before each step's updates.
  void begin_step() { ++steps_; }

  /// Updates `size` elements of a parameter from `offset` on, whose moments lie from `state_offset` on.
  void update(parameter& weights, std::size_t offset, std::size_t size, std::size_t state_offset) {
    float* const value = weights.value.data() + offset;
    const float* const gradient = weights.gradient.data() + offset;
    if (rule_ == method::sgd) {
      return device_->run({1, size}, kernels::sgd_update{value, gradient, static_cast<float>(rate_)});
    }
    using adam = kernels::adam_update;
    const auto steps = static_cast<double>(steps_);
    device_->run({1, size}, adam{value, gradient, mean_.data() + state_offset, mean_square_.data() + state_offset,
                                 static_cast<float>(rate_ / (1 - std::pow(adam::beta1, steps))),
                                 static_cast<float>(1 / std::sqrt(1 - std::pow(adam::beta2, steps)))});
  }

  // The state, for checkpoints.
  method rule() const { return rule_; }
  std::uint64_t& steps() { return steps_; }
  tensor& mean() { return mean_; }
  tensor& mean_square() { return mean_square_; }

 private:
  device* device_;
  method rule_;
  double rate_;
  std::uint64_t steps_ = 0;
  tensor mean_;
  tensor mean_square_;
};

}  // namespace autograd
