// The perceptron as names, shapes and starting values. It holds no weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "autograd/kernels.hpp"

namespace mlp {

/// From `begin` up to, and without, `end`.
struct range {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
  /// One of `parts` nearly equal ones.
  range part(std::size_t index, std::size_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
};

/// Linear layers with ReLU between. Layer l has the parameters 2l, its weight, and 2l + 1, its bias.
class architecture {
 public:
  explicit architecture(const std::vector<std::uint64_t>& hidden);

  std::size_t layers() const { return widths_.size() - 1; }
  static range parameters_of(range layers) { return {2 * layers.begin, 2 * layers.end}; }

  /// fc1, fc2 and so on.
  static std::string layer_name(std::size_t layer) { return "fc" + std::to_string(layer + 1); }
  static std::string name(std::size_t parameter);
  autograd::extent extent(std::size_t parameter) const;
  /// As PyTorch has it, where a bias is a vector.
  std::vector<std::size_t> shape(std::size_t parameter) const;

  /// Some elements of a parameter, from the distribution of PyTorch's nn.Linear. Each depends only on its place.
  std::vector<float> draw(std::size_t parameter, range elements, std::uint64_t seed) const;

  /// Cuts the layers into 1 to `layers()` stages, so that the slowest has as little work as it can.
  std::vector<range> stages(std::size_t count) const;

 private:
  std::vector<std::size_t> widths_;
};

}  // namespace mlp
