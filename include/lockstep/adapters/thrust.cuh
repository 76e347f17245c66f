// Thrust's vectors as tensors.
#pragma once

#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include <type_traits>

#include "lockstep/detail/device/cuda/dtypes.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep {
namespace detail {

template <class Vector, memory_kind Memory>
struct thrust_vector_traits {
  static tensor_view view(Vector& tensor) noexcept {
    return {thrust::raw_pointer_cast(tensor.data()), tensor.size(), dtype_of<typename Vector::value_type>(), Memory};
  }
  static void create(Vector& gradient, const tensor_view& value) { gradient.resize(value.size()); }
};

}  // namespace detail

/// Thrust's own algorithms run on the default stream unless given `thrust::cuda::par.on(stream)`.
/// Where Thrust is built for a CPU system, a device_vector is host memory.
template <class T, class Allocator>
struct tensor_traits<thrust::device_vector<T, Allocator>, std::enable_if_t<detail::has_dtype<T>>>
    : detail::thrust_vector_traits<thrust::device_vector<T, Allocator>,
                                   THRUST_DEVICE_SYSTEM == THRUST_DEVICE_SYSTEM_CUDA ? memory_kind::cuda
                                                                                     : memory_kind::host> {};

template <class T, class Allocator>
struct tensor_traits<thrust::host_vector<T, Allocator>, std::enable_if_t<detail::has_dtype<T>>>
    : detail::thrust_vector_traits<thrust::host_vector<T, Allocator>, memory_kind::host> {};

}  // namespace lockstep
