// Makes DLPack's descriptors tensors. They are borrowed: the library never calls a deleter.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>

#include "lockstep/detail/base/span.hpp"
#include "lockstep/detail/base/tensor_source.hpp"

namespace lockstep {
namespace detail {

inline dtype dtype_from_dlpack(DLDataType type) {
  if (type.lanes == 1) {
    const bool whole_bytes = type.bits == 8 || type.bits == 16 || type.bits == 32 || type.bits == 64;
    if ((type.code == kDLInt || type.code == kDLUInt) && whole_bytes) {
      return integer_dtype(type.bits / 8U, type.code == kDLInt);
    }
    if (type.code == kDLFloat && type.bits == 64) return dtype::f64;
    if (type.code == kDLFloat && type.bits == 32) return dtype::f32;
    if (type.code == kDLFloat && type.bits == 16) return dtype::f16;
    if (type.code == kDLBfloat && type.bits == 16) return dtype::bf16;
  }
  throw error(error_kind::usage,
              concat("a DLPack tensor has type code ", int{type.code}, " with ", int{type.bits}, " bits and ",
                     int{type.lanes}, " lanes; convert it to fp64, fp32, fp16, bf16 or an integer type"));
}

inline memory_kind memory_from_dlpack(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return memory_kind::host;
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) return memory_kind::cuda;
  throw error(error_kind::usage, concat("a DLPack tensor lies on device type ", static_cast<int>(device.device_type),
                                        "; move it to the host or to a CUDA device"));
}

template <>
struct tensor_keeper<DLTensor> : view_keeper {};
template <>
struct tensor_keeper<DLManagedTensor> : view_keeper {};

}  // namespace detail

template <>
struct tensor_traits<DLTensor> {
  /// Throws for gaps, and for a dtype or a device that the library does not have.
  static tensor_view view(const DLTensor& tensor) {
    if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
      throw error(error_kind::usage, "a DLPack tensor has no shape; set its ndim and shape");
    }
    const detail::span<const std::int64_t> shape(tensor.shape, static_cast<std::size_t>(tensor.ndim));
    std::size_t size = 1;
    for (const std::int64_t extent : shape) size *= static_cast<std::size_t>(extent);
    void* data = tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset;
    const tensor_view flat(data, size, detail::dtype_from_dlpack(tensor.dtype),
                           detail::memory_from_dlpack(tensor.device));
    if (tensor.strides == nullptr) return flat.with_shape(shape);
    return flat.with_shape(shape, detail::span<const std::int64_t>(tensor.strides, shape.size()));
  }
};

template <>
struct tensor_traits<DLManagedTensor> {
  static tensor_view view(const DLManagedTensor& tensor) { return tensor_traits<DLTensor>::view(tensor.dl_tensor); }
};

}  // namespace lockstep
