// CUDA's half types as element types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "lockstep/dtype.hpp"

namespace lockstep {

template <>
struct dtype_traits<__half> : std::integral_constant<dtype, dtype::f16> {};
template <>
struct dtype_traits<__nv_bfloat16> : std::integral_constant<dtype, dtype::bf16> {};

}  // namespace lockstep
