// Lets the library see the tensors of the autograd, which knows nothing of lockstep.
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

  /// A matrix that has no device yet, as when a remote call brings it, goes to the host.
  static void create(autograd::matrix<T>& t, const tensor_view& like) {
    static const auto host = autograd::make_host_device();  // it only allocates and copies, which any thread may do
    t.resize(t.where() != nullptr ? *t.where() : *host, like.dimensions() == 2
                                                            ? autograd::extent{like.extent(0), like.extent(1)}
                                                            : autograd::extent{1, like.size()});
  }
};
