// How a tensor travels: its dtype, memory and layout in the body, and then its elements.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <utility>

#include "lockstep/detail/base/layout.hpp"
#include "lockstep/detail/base/span.hpp"
#include "lockstep/detail/remote/message.hpp"

namespace lockstep::detail::rpc {

struct tensor_form {
  std::uint8_t is_defined = 0;
  std::uint8_t is_on_gpu = 0;
  std::uint8_t holds_booleans = 0;
  dtype type = dtype::u8;
  std::uint32_t dimensions = 0;
};

inline gpu_copier& require_gpu(const message_rules& rules) {
  if (rules.gpu != nullptr) return *rules.gpu;
  throw error(error_kind::usage,
              "a tensor is in GPU memory, but this rank's service has no GPU; pass it a cuda::communicator");
}

inline void put_tensor(message_writer& out, const tensor_view& view) {
  if (!view.defined()) return out.put(tensor_form{});
  const bool is_on_gpu = view.memory() != memory_kind::host;
  out.put(
      tensor_form{1, is_on_gpu, booleans::are_in(view), view.type(), static_cast<std::uint32_t>(view.dimensions())});
  for (std::size_t i = 0; i < view.dimensions(); ++i)
    out.put(std::array<std::uint64_t, 2>{view.extent(i), view.stride(i)});
  if (view.size() != 0 && view.data() == nullptr)
    throw error(error_kind::usage, concat("a tensor of ", describe(view), " has a null pointer for its elements"));
  // One that is too large is refused before it is read.
  if (!is_on_gpu || view.size_bytes() > out.rules().largest_bytes) return out.put_array(view.data(), view.size_bytes());
  std::shared_ptr<void> staged = allocate_bytes(view.size_bytes());
  require_gpu(out.rules()).download(staged.get(), view.data(), view.size_bytes());
  out.put_array(staged.get(), view.size_bytes());
  out.keep(std::move(staged));
}

/// A view like the one that was sent, of no data. It is in GPU memory if that one was and this rank has a GPU.
inline tensor_view get_tensor_form(message_reader& in) {
  const auto form = in.get<tensor_form>();
  if (form.is_defined == 0) return {};
  message_reader::require(form.type <= dtype::u64 && form.dimensions <= tensor_view::max_dimensions);
  std::array<std::int64_t, tensor_view::max_dimensions> extents{};
  std::array<std::int64_t, tensor_view::max_dimensions> strides{};
  std::uint64_t size = 1;
  for (std::size_t i = 0; i < form.dimensions; ++i) {
    extents[i] = in.get<std::int64_t>();
    strides[i] = in.get<std::int64_t>();
    message_reader::require(extents[i] >= 0 && !__builtin_mul_overflow(size, extents[i], &size));
  }
  const bool is_on_gpu = form.is_on_gpu != 0 && in.rules().gpu != nullptr;
  const tensor_view flat(static_cast<void*>(nullptr), in.checked_array(size, size_of(form.type)), form.type,
                         is_on_gpu ? memory_kind::cuda : memory_kind::host);
  const tensor_view shaped =
      flat.with_shape(span(extents.data(), form.dimensions), span(strides.data(), form.dimensions));
  return form.holds_booleans != 0 ? booleans::mark(shaped) : shaped;
}

/// Axes of one element do not count, and a flat view states no shape.
inline bool shapes_agree(const tensor_view& a, const tensor_view& b) noexcept {
  const auto extents_of = [](const tensor_view& view) {
    std::array<std::size_t, tensor_view::max_dimensions> extents{};
    for (std::size_t i = 0, kept = 0; i < view.dimensions(); ++i) {
      if (view.extent(i) != 1) extents[kept++] = view.extent(i);
    }
    return extents;
  };
  return a.dimensions() < 2 || b.dimensions() < 2 || extents_of(a) == extents_of(b);
}

inline tensor_view require_fit(const tensor_view& made, const tensor_view& sent) {
  const axis_order order = order_of(sent);
  const bool keeps_order = order == order_of(made) || (order <= row_major && order_of(made) == any_order) ||
                           (order == any_order && order_of(made) == row_major);
  if (sent.size() == 0 && made.size() == 0) return made;
  if (made.size() == sent.size() && made.type() == sent.type() && keeps_order && shapes_agree(made, sent)) return made;
  throw error(
      error_kind::usage,
      concat("a tensor of ", describe(sent), " arrived, but its type here made ",
             made.defined() ? describe(made) : "nothing",
             " of it; tensor_traits::create must give a tensor the dtype, shape and layout of its second argument"));
}

/// `make(like)` allocates the receiver's tensor, and gives its view. It may be called as late as `rest().finish()`.
inline void get_tensor(message_reader& in, std::function<tensor_view(const tensor_view&)> make) {
  const tensor_view like = get_tensor_form(in);
  if (!like.defined()) return;
  tensor_view made;
  if (like.memory() == memory_kind::host) {
    if (in.rules().gpu != nullptr) in.rules().gpu->make_current();
    made = require_fit(make(like), like);
    if (made.memory() == memory_kind::host) return in.get_array(made.data(), like.size_bytes());
  }
  const std::shared_ptr<void> staged = allocate_bytes(like.size_bytes());
  in.get_array(staged.get(), like.size_bytes());
  in.rest().uploads.emplace_back([&gpu = require_gpu(in.rules()), make = std::move(make), like, made, staged] {
    gpu.make_current();
    const tensor_view to = made.defined() ? made : require_fit(make(like), like);
    if (to.size() == 0) return;
    if (to.memory() != memory_kind::host) return gpu.upload(to.data(), staged.get(), to.size_bytes());
    std::memcpy(to.data(), staged.get(), to.size_bytes());
  });
}

/// In host memory that the message keeps.
inline tensor_view get_lent_tensor(message_reader& in) {
  const tensor_view like = get_tensor_form(in);
  if (!like.defined()) return {};
  if (!in.may_lend())
    throw error(error_kind::usage, "a tensor_view owns nothing, so it cannot be a result; use a tensor");
  void* const data = in.rest().kept.emplace_back(allocate_bytes(like.size_bytes())).get();
  in.get_array(data, like.size_bytes());
  std::array<std::size_t, tensor_view::max_dimensions> extents{};
  std::array<std::size_t, tensor_view::max_dimensions> strides{};
  for (std::size_t i = 0; i < like.dimensions(); ++i) {
    extents[i] = like.extent(i);
    strides[i] = like.stride(i);
  }
  return host_view(data, like.size(), like.type())
      .with_shape(span(extents.data(), like.dimensions()), span(strides.data(), like.dimensions()));
}

}  // namespace lockstep::detail::rpc
