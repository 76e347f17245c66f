// An all-gather of unequal parts as a node of autograd's graph. Its backward is a reduce-scatter.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/dtypes.hpp"
#include "lockstep/detail/libtorch/exchange.hpp"
#include "lockstep/detail/libtorch/streams.hpp"

namespace lockstep::detail {

/// What ranks tell each other of a tensor before they gather it.
struct torch_form {
  std::int64_t dimensions = -1;  ///< -1 for an undefined tensor.
  std::array<std::int64_t, tensor_view::max_dimensions> extents{};
  std::int64_t type = 0;
  std::int64_t needs_gradient = 0;

  static torch_form of(const at::Tensor& tensor) {
    if (!tensor.defined()) return {};
    if (tensor.dim() > static_cast<std::int64_t>(tensor_view::max_dimensions))
      throw error(error_kind::usage, "a tensor to gather has at most 8 dimensions; merge some");
    torch_form form{tensor.dim(), {}, static_cast<std::int64_t>(tensor.scalar_type()), tensor.requires_grad() ? 1 : 0};
    std::copy(tensor.sizes().begin(), tensor.sizes().end(), form.extents.begin());
    return form;
  }

  at::IntArrayRef sizes() const { return {extents.data(), static_cast<std::size_t>(dimensions)}; }
  at::ScalarType scalar_type() const { return static_cast<at::ScalarType>(type); }
  std::int64_t elements() const { return dimensions < 0 ? 0 : c10::multiply_integers(sizes()); }
  std::string text() const { return c10::str(scalar_type(), " ", sizes()); }
};

/// `to_sum()` as a tensor, which stays on the device if the weight is there.
inline at::Tensor to_sum_of(const weight_data& own, at::Device device) {
  if (own.on_device == nullptr || device.is_cpu()) return at::scalar_tensor(own.to_sum(), at::kDouble);
  const bool is_wide = size_of(own.device_type) == 8;
  const at::ScalarType type =
      is_floating(own.device_type) ? (is_wide ? at::kDouble : at::kFloat) : (is_wide ? at::kLong : at::kInt);
  const at::Tensor amount = at::from_blob(const_cast<void*>(own.on_device), {}, at::device(device).dtype(type));
  return (own.is_mean ? amount : amount.sign()).to(at::kDouble);
}

template <class Transport>
class gathering final : public exchange {
 public:
  /// `rows` are each rank's.
  gathering(const torch_world<Transport>& world, std::vector<std::int64_t> rows, call_site site)
      : world_(world), passes_(backward_passes::of(world.comm)), rows_(std::move(rows)), site_(site) {}

  at::Tensor forward(context& /*saved*/, const at::Tensor& own, const at::Tensor& /*scale*/,
                     const at::Tensor& /*shift*/) override {
    own_shape_ = all_shape_ = own.sizes().vec();
    all_shape_[0] = c10::sum_integers(rows_);
    wide_ = own.options().dtype(wide_type_of(own));
    const std::int64_t row_size = c10::multiply_integers(own.sizes().slice(1));
    for (const std::int64_t rows : rows_) counts_.push_back(static_cast<std::size_t>(rows * row_size));
    at::Tensor all = at::empty(all_shape_, own.options());
    world_.all_gather(own.contiguous().view(-1), all.view(-1), counts_, world_.at(site_));
    return all;
  }

  std::array<at::Tensor, 3> backward(context& /*saved*/, const at::Tensor& gradient) override {
    const backward_pass pass = passes_->current(site_);
    const weight_data& own = access::state(pass.own);
    if (own.is_known_zero() && own_shape_[0] != 0) {
      world_.refuse(
          "a weight of 0 would drop the gradient that this rank's rows get through all_gather; make the loss a sum, "
          "and give the step sum_over(1e-30)");
    }
    const at::Tensor to_sum = to_sum_of(own, world_.device);
    // With a weight of 0 the gradient may hold anything.
    at::Tensor result = scatter(at::where(to_sum != 0, gradient.to(wide_) * to_sum, 0).contiguous(), pass.site);
    return {result.div_(to_sum).to(gradient.scalar_type()), {}, {}};
  }

  void stand_in() override { scatter(at::zeros(all_shape_, wide_), passes_->current(site_).site); }

 private:
  at::Tensor scatter(const at::Tensor& all, call_site site) {
    at::Tensor own = at::empty(own_shape_, wide_);
    world_.reduce_scatter(all.view(-1), own.view(-1), counts_, reduce_op::sum, world_.at(site));
    is_done = true;
    return own;
  }

  torch_world<Transport> world_;
  std::shared_ptr<backward_passes> passes_;
  std::vector<std::int64_t> rows_;
  call_site site_;
  std::vector<std::int64_t> own_shape_;
  std::vector<std::int64_t> all_shape_;
  std::vector<std::size_t> counts_;
  at::TensorOptions wide_;
};

}  // namespace lockstep::detail
