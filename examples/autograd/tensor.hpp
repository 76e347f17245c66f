// Arrays and matrices on a device.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "autograd/device.hpp"

namespace autograd {

/// A row-major matrix. Copies share their elements.
template <class T>
class matrix {
 public:
  matrix() = default;

  /// Zeros.
  matrix(device& where, extent size) : matrix(where, size, where.allocate(size.size() * sizeof(T))) {}

  /// Over memory of the device that was allocated elsewhere.
  matrix(device& where, extent size, std::shared_ptr<void> memory)
      : device_(&where), memory_(std::move(memory)), extent_(size), capacity_(size.size()) {}

  matrix(device& where, extent size, const std::vector<T>& values) : matrix(where, size) { assign(values); }

  /// Over memory of the device that must outlive its use. It allocates nothing.
  static matrix borrow(device& where, extent size, void* data) {
    return {where, size, std::shared_ptr<void>(std::shared_ptr<void>(), data)};
  }

  T* data() const { return static_cast<T*>(memory_.get()); }
  extent shape() const { return extent_; }
  std::size_t rows() const { return extent_.rows; }
  std::size_t columns() const { return extent_.columns; }
  std::size_t size() const { return extent_.size(); }
  /// Null until it has been given one.
  device* where() const { return device_; }
  bool on_gpu() const { return device_ != nullptr && device_->is_gpu(); }

  /// Leaves the elements unspecified. It allocates only to grow beyond its largest size so far.
  void resize(device& where, extent size) {
    if (device_ != &where || size.size() > capacity_) *this = matrix(where, size);
    extent_ = size;
  }

  void assign(const std::vector<T>& values) {
    if (values.size() != size()) throw std::invalid_argument("autograd: the number of values is not the matrix's size");
    if (size() != 0) device_->upload(data(), values.data(), size() * sizeof(T));
  }

  /// Waits for the device.
  std::vector<T> to_host() const {
    std::vector<T> values(size());
    if (size() != 0) device_->download(values.data(), data(), size() * sizeof(T));
    return values;
  }

 private:
  device* device_ = nullptr;
  std::shared_ptr<void> memory_;
  extent extent_;
  std::size_t capacity_ = 0;
};

using tensor = matrix<float>;

struct parameter {
  std::string name;
  /// It may move between the forward pass and backward.
  tensor value;
  /// Each backward pass that reaches the parameter writes it, and allocates it if it is empty.
  tensor gradient;
  /// Called during backward, once, when the gradient is complete (on a GPU: queued).
  std::function<void()> on_gradient_ready;
  /// Backward adds to the gradient, where it would overwrite it.
  bool accumulates = false;
};

}  // namespace autograd
