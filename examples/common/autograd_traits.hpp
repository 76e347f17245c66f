// All that joins the autograd, which knows nothing of lockstep, to the library.
#pragma once

#include <array>

#include "autograd/tensor.hpp"
#include "lockstep/lockstep.hpp"

/// A matrix of one row is seen as a vector, as PyTorch stores a bias.
template <class T>
struct lockstep::tensor_traits<autograd::matrix<T>> {
  static tensor_view view(autograd::matrix<T>& t) {
    if (t.data() == nullptr && t.rows() == 0) return {};  // a gradient before its first backward pass
    const tensor_view flat = t.on_gpu() ? device_view(t.data(), t.size()) : host_view(t.data(), t.size());
    return t.rows() == 1 ? flat : flat.with_shape(std::array{t.rows(), t.columns()});
  }
};
