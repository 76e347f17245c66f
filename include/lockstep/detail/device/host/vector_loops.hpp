// What an instruction set offers for fp32, fp16 and bf16. Every set gives the bits of the portable path.
#pragma once

#include "lockstep/detail/device/host/portable.hpp"
#include "lockstep/detail/device/host/prefetch.hpp"

namespace lockstep::detail {

/// The arithmetic takes whole strides, and the copies whole cache lines. Each bool says whether a stored result is
/// infinite or NaN.
struct vector_loops {
  std::size_t stride;  ///< In elements, and a power of two.
  bool (*sum)(const weighted_sum& work, dtype type) noexcept;
  bool (*convert)(const conversion& work) noexcept;
  bool (*any_non_finite)(const slice& values) noexcept;
  void (*add_squares)(const slice& values, portable::square_sums& sums) noexcept;
  void (*copy)(std::byte* to, const std::byte* from, std::size_t bytes, bool cold) noexcept;
  void (*copy_and_refill)(std::byte* to, std::byte* from, const std::byte* refill, std::size_t bytes,
                          bool cold) noexcept;
};

/// Calls `visitor` with fp32, fp16 or bf16 as a compile-time constant.
template <class Visitor>
decltype(auto) visit_vector_dtype(dtype type, const Visitor& visitor) {
  switch (type) {
    case dtype::f16: return visitor(std::integral_constant<dtype, dtype::f16>{});
    case dtype::bf16: return visitor(std::integral_constant<dtype, dtype::bf16>{});
    default: return visitor(std::integral_constant<dtype, dtype::f32>{});
  }
}

}  // namespace lockstep::detail
