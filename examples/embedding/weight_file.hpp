// The model as --init and --save hold it: four tensors, named as in fastai's EmbeddingDotBias.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "common/epochs.hpp"

namespace embedding {

class weight_file {
 public:
  weight_file(std::size_t users, std::size_t items, std::size_t factors)
      : users_(users), items_(items), factors_(factors), weights_((users + items) * factors), biases_(users + items) {}

  std::vector<lockstep::named_view> tensors() {
    const auto matrix = [](std::vector<float>& values, std::size_t first, std::size_t rows, std::size_t width) {
      return lockstep::host_view(values.data() + first * width, rows * width)
          .with_shape(std::vector<std::size_t>{rows, width});
    };
    return {{"u_weight.weight", matrix(weights_, 0, users_, factors_)},
            {"i_weight.weight", matrix(weights_, users_, items_, factors_)},
            {"u_bias.weight", matrix(biases_, 0, users_, 1)},
            {"i_bias.weight", matrix(biases_, users_, items_, 1)}};
  }

  void get(std::size_t row, float* out) const { *std::copy_n(&weights_[row * factors_], factors_, out) = biases_[row]; }

  void set(std::size_t row, const float* values) {
    std::copy_n(values, factors_, &weights_[row * factors_]);
    biases_[row] = values[factors_];
  }

 private:
  std::size_t users_;
  std::size_t items_;
  std::size_t factors_;
  std::vector<float> weights_;
  std::vector<float> biases_;
};

}  // namespace embedding
