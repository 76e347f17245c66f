// Makes torch::Tensor a tensor. All of it is local.
#pragma once

#include <c10/core/InferenceMode.h>
#include <torch/nn/module.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "lockstep/detail/base/tensor_source.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep {
namespace detail {

inline constexpr std::array<std::pair<at::ScalarType, dtype>, 13> torch_dtypes{{
    {at::kDouble, dtype::f64},
    {at::kFloat, dtype::f32},
    {at::kHalf, dtype::f16},
    {at::kBFloat16, dtype::bf16},
    {at::kChar, dtype::i8},
    {at::kByte, dtype::u8},
    {at::kShort, dtype::i16},
    {at::kUInt16, dtype::u16},
    {at::kInt, dtype::i32},
    {at::kUInt32, dtype::u32},
    {at::kLong, dtype::i64},
    {at::kUInt64, dtype::u64},
    {at::kBool, dtype::u8},
}};

inline dtype dtype_from_torch(at::ScalarType type) {
  for (const auto& [theirs, ours] : torch_dtypes) {
    if (theirs == type) return ours;
  }
  throw error(error_kind::usage, concat("a torch tensor has dtype ", c10::toString(type),
                                        "; convert it to fp64, fp32, fp16, bf16 or an integer type"));
}

inline at::ScalarType torch_type_of(dtype type) {
  const auto* match = torch_dtypes.data();
  while (match->second != type) ++match;
  return match->first;
}

inline at::TensorOptions torch_options_of(const tensor_view& view) {
  return at::TensorOptions(torch_type_of(view.type()))
      .device(view.memory() == memory_kind::cuda ? at::kCUDA : at::kCPU);
}

inline at::Tensor empty_torch_tensor(const tensor_view& like, const at::TensorOptions& options) {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  for (std::size_t i = 0; i < like.dimensions(); ++i) {
    sizes.push_back(static_cast<std::int64_t>(like.extent(i)));
    strides.push_back(static_cast<std::int64_t>(like.stride(i)));
  }
  return at::empty_strided(sizes, strides, options);
}

}  // namespace detail

template <>
struct tensor_traits<at::Tensor> {
  /// An undefined tensor is a gradient that does not exist yet. Throws for gaps and for a sparse layout.
  static tensor_view view(const at::Tensor& tensor) {
    if (!tensor.defined()) return {};
    if (tensor.layout() != at::kStrided || !(tensor.is_cpu() || tensor.is_cuda())) {
      throw error(error_kind::usage,
                  detail::concat("a ", tensor.toString(), " is not dense in host or CUDA memory; convert it first"));
    }
    const tensor_view flat(tensor.mutable_data_ptr(), static_cast<std::size_t>(tensor.numel()),
                           detail::dtype_from_torch(tensor.scalar_type()),
                           tensor.is_cuda() ? memory_kind::cuda : memory_kind::host);
    const tensor_view shaped = flat.with_shape(tensor.sizes(), tensor.strides());
    return tensor.scalar_type() == at::kBool ? detail::booleans::mark(shaped) : shaped;
  }

  static void create(at::Tensor& gradient, const tensor_view& value) {
    gradient = detail::empty_torch_tensor(value, detail::torch_options_of(value)).zero_();
  }
};

namespace detail {

template <>
struct tensor_shipping<at::Tensor> {
  static at::Tensor dense(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.layout() != at::kStrided) return tensor;
    return tensor.is_non_overlapping_and_dense() ? tensor.resolve_neg() : tensor.detach().contiguous();
  }

  /// Not for a leaf, since parameters are fetched as they are.
  static const char* warning(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.requires_grad() || !at::GradMode::is_enabled() || tensor.is_leaf()) return nullptr;
    return "a plain remote call has sent a tensor that autograd recorded, and backward will not cross that call; use "
           "lockstep::libtorch::call and differentiable, or detach() or a NoGradGuard if it needs no gradient";
  }

  static void make(at::Tensor& tensor, const tensor_view& like) {
    // Any thread that waits for an answer may be the one to read another call's tensors.
    const c10::InferenceMode for_any_use(false);
    const at::TensorOptions options = torch_options_of(like);
    tensor = empty_torch_tensor(like, booleans::are_in(like) ? options.dtype(at::kBool) : options);
  }
};

/// Programs add the elements of `named_parameters()`, which die at once, so a checkpoint keeps a handle of its own.
/// When nothing else holds the elements any more, the program has assigned another tensor to its variable.
template <>
struct tensor_keeper<at::Tensor> {
  static constexpr bool keeps_address = false;

  template <class Tensor>
  static std::function<tensor_view()> keep(Tensor& tensor) {
    return [variable = &tensor, handle = at::Tensor(tensor)]() mutable {
      if (!handle.defined() || (handle.use_count() == 1 && handle.has_storage() && handle.storage().use_count() == 1 &&
                                handle.storage().resizable())) {
        handle = *variable;
      }
      return view_of(static_cast<Tensor&>(handle));
    };
  }
};

/// The module's parameters and then its buffers. A tied tensor comes once, under its first name.
inline std::vector<std::pair<std::string, at::Tensor>> tensors_of(const torch::nn::Module& module) {
  std::vector<std::pair<std::string, at::Tensor>> tensors;
  std::unordered_set<const void*> seen;
  for (const auto& listed : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : listed) {
      if (seen.insert(item.value().unsafeGetTensorImpl()).second) tensors.emplace_back(item.key(), item.value());
    }
  }
  return tensors;
}

}  // namespace detail

namespace libtorch {

/// Views of a module's parameters and buffers under PyTorch's names, as `save_safetensors` and `load_safetensors` take
/// them. A tied tensor comes once, under its first name. They are valid until the module is moved or destroyed.
inline std::vector<named_view> state_dict(const torch::nn::Module& module) {
  std::vector<named_view> views;
  for (auto& [name, tensor] : detail::tensors_of(module)) views.emplace_back(name, tensor);
  return views;
}

}  // namespace libtorch
}  // namespace lockstep
