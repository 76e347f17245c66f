// What passes between two stages for one micro-batch: a header with the shapes, and then the tensors.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "lockstep/detail/base/buffer.hpp"
#include "lockstep/detail/base/span.hpp"
#include "lockstep/detail/base/weight_data.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

inline constexpr std::size_t most_stage_tensors = 8;

/// Which of a stage's calls a parcel belongs to. Neighbours must agree on it.
struct stage_call {
  std::uint64_t micro_batches = 0;
  std::uint64_t is_evaluation = 0;
};

/// Plain data, without padding, that travels as it is.
struct parcel_header {
  struct shape {
    std::uint64_t is_defined = 0;
    std::uint64_t type = 0;
    std::uint64_t size = 0;
    std::uint64_t dimensions = 0;
    std::array<std::uint64_t, tensor_view::max_dimensions> extents{};
    std::array<std::uint64_t, tensor_view::max_dimensions> strides{};
  };

  stage_call call;
  std::uint64_t tensors = 0;
  std::array<shape, most_stage_tensors> shapes{};

  // The micro-batch's weight, which only the last stage knows, travels back with the gradients.
  double amount = 0;
  double loss_scale = 1;
  std::uint64_t is_mean = 0;
  std::uint64_t has_data = 0;
  std::uint64_t keeps_sum = 0;

  void set_weight(const weight_data& own) noexcept {
    amount = own.amount;
    loss_scale = own.loss_scale;
    is_mean = own.is_mean ? 1 : 0;
    has_data = own.has_data ? 1 : 0;
    keeps_sum = own.keeps_sum ? 1 : 0;
  }

  weight_data weight() const noexcept {
    return {amount, nullptr, dtype::f64, is_mean != 0, has_data != 0, keeps_sum != 0, loss_scale};
  }
};

/// It keeps its memory from one micro-batch to the next.
template <class Device>
class parcel {
 public:
  parcel_header& header() noexcept { return header_; }
  const parcel_header& header() const noexcept { return header_; }
  std::size_t size() const noexcept { return header_.tensors; }
  const tensor_view& operator[](std::size_t which) const noexcept { return views_[which]; }

  /// Starts again, with this many tensors that are not defined.
  void clear(const stage_call& call, std::size_t tensors = 0) noexcept {
    header_ = {call, tensors};
    views_ = {};
  }

  /// Makes room for a tensor of this shape, and gives it.
  const tensor_view& put(Device& device, std::size_t which, const tensor_view& like) {
    parcel_header::shape& shape = header_.shapes[which] = {
        like.defined() ? 1U : 0U, static_cast<std::uint64_t>(like.type()), like.size(), like.dimensions()};
    for (std::size_t axis = 0; axis < like.dimensions(); ++axis) {
      shape.extents[axis] = like.extent(axis);
      shape.strides[axis] = like.stride(axis);
    }
    return make_room(device, which);
  }

  /// Makes room for all that a header which has arrived lists.
  void make_room(Device& device) {
    for (std::size_t which = 0; which < size(); ++which) make_room(device, which);
  }

  std::size_t memory_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const growing_buffer<Device>& each : buffers_) bytes += each.size();
    return bytes;
  }

 private:
  const tensor_view& make_room(Device& device, std::size_t which) {
    const parcel_header::shape& shape = header_.shapes.at(which);
    if (shape.is_defined == 0) return views_[which] = {};
    const auto type = static_cast<dtype>(shape.type);
    void* const data = buffers_[which].fit(device, shape.size * size_of(type));
    using axes = span<const std::uint64_t>;
    return views_[which] = tensor_view(data, shape.size, type, Device::kind)
                               .with_shape(axes(shape.extents.data(), shape.dimensions),
                                           axes(shape.strides.data(), shape.dimensions));
  }

  parcel_header header_;
  std::array<growing_buffer<Device>, most_stage_tensors> buffers_;
  std::array<tensor_view, most_stage_tensors> views_;
};

}  // namespace lockstep::detail
