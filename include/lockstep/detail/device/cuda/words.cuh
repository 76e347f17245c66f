// Moves bytes through registers, 16 at a time whatever their alignment, and reads them as elements.
// Every index into an array here is a constant once loops are unrolled, so nothing goes to local memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/detail/device/cuda/dtypes.hpp"
#include "lockstep/detail/device/cuda/launch.cuh"

namespace lockstep::detail {

inline constexpr unsigned vector_bytes = 16;

template <unsigned Count>
struct words {
  std::uint32_t at[Count];  // NOLINT(*-avoid-c-arrays): std::array is not device code without a compiler flag
};

__device__ inline unsigned misalignment(const void* address, unsigned alignment = vector_bytes) {
  return static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(address) & (alignment - 1));
}

template <unsigned Count>
__device__ void load_vector(words<Count>& into, unsigned vector, const unsigned char* aligned) {
  const uint4 loaded = reinterpret_cast<const uint4*>(aligned)[vector];
  into.at[4 * vector] = loaded.x;
  into.at[4 * vector + 1] = loaded.y;
  into.at[4 * vector + 2] = loaded.z;
  into.at[4 * vector + 3] = loaded.w;
}

template <unsigned Count>
__device__ words<Count> load_aligned(const unsigned char* aligned) {
  words<Count> result;
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < Count / 4; ++i) load_vector(result, i, aligned);
  return result;
}

template <unsigned Count>
__device__ void store_aligned(unsigned char* aligned, const words<Count>& from) {
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < Count; i += 4) {
    reinterpret_cast<uint4*>(aligned)[i / 4] = make_uint4(from.at[i], from.at[i + 1], from.at[i + 2], from.at[i + 3]);
  }
}

/// The aligned vectors that cover `Count` words at `address`, which is `shift` bytes past a boundary.
/// The extra vector is the next thread's first, so it costs the cache a hit and the memory nothing.
template <unsigned Count>
__device__ words<Count + 4> load_cover(const unsigned char* address, unsigned shift) {
  words<Count + 4> cover{};
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < Count / 4; ++i) load_vector(cover, i, address - shift);
  if (shift != 0) load_vector(cover, Count / 4, address - shift);
  return cover;
}

/// The words that `load_cover` was asked for. It is a separate step so that several loads can be in flight.
template <unsigned Count>
__device__ words<Count> realign(words<Count + 4> cover, unsigned shift) {
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < Count + 2; ++i) cover.at[i] = (shift & 8U) != 0 ? cover.at[i + 2] : cover.at[i];
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < Count + 1; ++i) cover.at[i] = (shift & 4U) != 0 ? cover.at[i + 1] : cover.at[i];
  words<Count> result;
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < Count; ++i) result.at[i] = __funnelshift_r(cover.at[i], cover.at[i + 1], 8 * (shift & 3U));
  return result;
}

/// The slow way, for the ends of a tensor. Words past `bytes` are zero.
template <unsigned Count>
__device__ words<Count> load_bytes(const unsigned char* address, std::size_t bytes) {
  words<Count> result{};
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < 4 * Count; ++i) {
    if (i < bytes) result.at[i / 4] |= std::uint32_t{address[i]} << (8 * (i % 4));
  }
  return result;
}

template <unsigned Count>
__device__ void store_bytes(unsigned char* address, const words<Count>& from, unsigned bytes) {
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < 4 * Count; ++i) {
    if (i < bytes) address[i] = static_cast<unsigned char>(from.at[i / 4] >> (8 * (i % 4)));
  }
}

/// Element `lane` of some words, as a float or a double.
template <dtype Type, unsigned Count>
__device__ auto lane_value(const words<Count>& from, unsigned lane) {
  if constexpr (Type == dtype::f64) {
    return __hiloint2double(static_cast<int>(from.at[2 * lane + 1]), static_cast<int>(from.at[2 * lane]));
  } else if constexpr (Type == dtype::f32) {
    return __uint_as_float(from.at[lane]);
  } else if constexpr (Type == dtype::f16) {
    return __half2float(__ushort_as_half(static_cast<unsigned short>(from.at[lane / 2] >> (16 * (lane % 2)))));
  } else {
    return __uint_as_float(from.at[lane / 2] >> (16 * (lane % 2)) << 16U);
  }
}

/// Rounds to nearest even. The lane must hold zeros.
template <dtype Type, unsigned Count, class Real>
__device__ void set_lane(words<Count>& into, unsigned lane, Real value) {
  if constexpr (Type == dtype::f64) {
    into.at[2 * lane] = static_cast<std::uint32_t>(__double2loint(value));
    into.at[2 * lane + 1] = static_cast<std::uint32_t>(__double2hiint(value));
  } else if constexpr (Type == dtype::f32) {
    into.at[lane] = __float_as_uint(static_cast<float>(value));
  } else if constexpr (Type == dtype::f16) {
    into.at[lane / 2] |= std::uint32_t{__half_as_ushort(__float2half_rn(static_cast<float>(value)))}
                         << (16 * (lane % 2));
  } else {
    into.at[lane / 2] |= std::uint32_t{__bfloat16_as_ushort(__float2bfloat16_rn(static_cast<float>(value)))}
                         << (16 * (lane % 2));
  }
}

/// Whether any element is infinite or NaN. Adding one to an exponent of all ones carries into the sign.
template <dtype Type, unsigned Count>
__device__ bool has_non_finite_lane(const words<Count>& from) {
  constexpr std::uint32_t exponents = Type == dtype::f64   ? 0x7ff00000U
                                      : Type == dtype::f32 ? 0x7f800000U
                                      : Type == dtype::f16 ? 0x7c007c00U
                                                           : 0x7f807f80U;
  constexpr std::uint32_t ones = exponents & ~(exponents << 1U);
  constexpr std::uint32_t signs = (exponents << 1U) & ~exponents;
  constexpr unsigned step = Type == dtype::f64 ? 2 : 1;
  std::uint32_t carries = 0;
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = step - 1; i < Count; i += step) carries |= (from.at[i] & exponents) + ones;
  return (carries & signs) != 0;
}

// These never fuse, so an element's result does not depend on which path its alignment sends it down.
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }
__device__ inline float rounded_sum(float a, float b) { return __fadd_rn(a, b); }
__device__ inline double rounded_sum(double a, double b) { return __dadd_rn(a, b); }

}  // namespace lockstep::detail
