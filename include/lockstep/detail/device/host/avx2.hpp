// The arithmetic of the host for fp32, fp16 and bf16, with AVX2 and F16C. Each function carries its
// own target, so users need no -march flag; callers first ask `available()`.
#pragma once

#include "lockstep/detail/device/host/portable.hpp"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#define LOCKSTEP_DETAIL_AVX2 __attribute__((target("avx2,f16c")))
#define LOCKSTEP_DETAIL_AVX2_INLINE __attribute__((target("avx2,f16c"), always_inline)) inline

namespace lockstep::detail::avx2 {

inline bool available() noexcept {
  static const bool supported = [] {
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  }();
  return supported;
}

/// Eight elements of a dtype. `narrow` gives them as stored, in the low bytes of a register.
template <dtype Type>
struct lanes;

template <>
struct lanes<dtype::f32> {
  static constexpr int infinity = 0x7f800000;
  LOCKSTEP_DETAIL_AVX2_INLINE static __m256 load(const std::byte* at) noexcept {
    return _mm256_castsi256_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(at)));
  }
  LOCKSTEP_DETAIL_AVX2_INLINE static __m256i narrow(__m256 values) noexcept { return _mm256_castps_si256(values); }
  LOCKSTEP_DETAIL_AVX2_INLINE static void store(std::byte* at, __m256i stored) noexcept {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(at), stored);
  }
  /// Keeps the largest exponents seen, which are all ones once a value is infinite or NaN.
  LOCKSTEP_DETAIL_AVX2_INLINE static __m256i watch(__m256i seen, __m256i stored) noexcept {
    return _mm256_max_epi32(seen, _mm256_and_si256(stored, _mm256_set1_epi32(infinity)));
  }
  LOCKSTEP_DETAIL_AVX2_INLINE static bool saw_non_finite(__m256i seen) noexcept {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi32(seen, _mm256_set1_epi32(infinity))) != 0;
  }
};

template <short Infinity>
struct half_lanes {
  LOCKSTEP_DETAIL_AVX2_INLINE static __m128i load_bits(const std::byte* at) noexcept {
    return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(at));
  }
  LOCKSTEP_DETAIL_AVX2_INLINE static void store(std::byte* at, __m256i stored) noexcept {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(at), _mm256_castsi256_si128(stored));
  }
  LOCKSTEP_DETAIL_AVX2_INLINE static __m256i watch(__m256i seen, __m256i stored) noexcept {
    return _mm256_max_epi16(seen, _mm256_and_si256(stored, _mm256_set1_epi16(Infinity)));
  }
  LOCKSTEP_DETAIL_AVX2_INLINE static bool saw_non_finite(__m256i seen) noexcept {
    return _mm_movemask_epi8(_mm_cmpeq_epi16(_mm256_castsi256_si128(seen), _mm_set1_epi16(Infinity))) != 0;
  }
};

template <>
struct lanes<dtype::f16> : half_lanes<0x7c00> {
  LOCKSTEP_DETAIL_AVX2_INLINE static __m256 load(const std::byte* at) noexcept {
    return _mm256_cvtph_ps(load_bits(at));
  }
  LOCKSTEP_DETAIL_AVX2_INLINE static __m256i narrow(__m256 values) noexcept {
    return _mm256_zextsi128_si256(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};

template <>
struct lanes<dtype::bf16> : half_lanes<0x7f80> {
  LOCKSTEP_DETAIL_AVX2_INLINE static __m256 load(const std::byte* at) noexcept {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bits(at)), 16));
  }
  LOCKSTEP_DETAIL_AVX2_INLINE static __m256i narrow(__m256 values) noexcept {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i upper = _mm256_srli_epi32(bits, 16);
    const __m256i bias = _mm256_add_epi32(_mm256_and_si256(upper, _mm256_set1_epi32(1)), _mm256_set1_epi32(0x7fff));
    const __m256i is_nan =
        _mm256_cmpgt_epi32(_mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff)), _mm256_set1_epi32(0x7f800000));
    const __m256i rounded = _mm256_blendv_epi8(_mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16),
                                               _mm256_or_si256(upper, _mm256_set1_epi32(0x40)), is_nan);
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(rounded, rounded), 0x08);
  }
};

/// Sums and conversions take this many elements at a time, and leave a shorter tail to the caller.
inline constexpr std::size_t stride = 32;

/// Sums whole strides. Returns whether a stored result is infinite or NaN.
template <dtype Type>
LOCKSTEP_DETAIL_AVX2 bool sum(const weighted_sum& work) noexcept {
  using lane = lanes<Type>;
  constexpr std::size_t step = 8 * size_of(Type);
  // Copies, because the stores below may alias anything.
  const span<const reduce_source> sources = work.sources;
  const span<void* const> targets = work.targets;
  const std::size_t bytes = work.count * size_of(Type);
  const double factor = work.factor;
  const bool divides = work.divisor != 1;
  const __m256 divisor = _mm256_set1_ps(static_cast<float>(work.divisor));
  __m256i seen = _mm256_setzero_si256();
  for (std::size_t at = 0; at < bytes; at += 4 * step) {
    __m256 a = _mm256_set1_ps(-0.0F);
    __m256 b = a;
    __m256 c = a;
    __m256 d = a;
    for (const reduce_source& source : sources) {
      if (source.scale == 0) continue;
      const __m256 scale = _mm256_set1_ps(static_cast<float>(source.scale * factor));
      const std::byte* from = advance(source.data, at);
      a = _mm256_add_ps(a, _mm256_mul_ps(lane::load(from), scale));
      b = _mm256_add_ps(b, _mm256_mul_ps(lane::load(from + step), scale));
      c = _mm256_add_ps(c, _mm256_mul_ps(lane::load(from + 2 * step), scale));
      d = _mm256_add_ps(d, _mm256_mul_ps(lane::load(from + 3 * step), scale));
    }
    if (divides) {
      a = _mm256_div_ps(a, divisor);
      b = _mm256_div_ps(b, divisor);
      c = _mm256_div_ps(c, divisor);
      d = _mm256_div_ps(d, divisor);
    }
    const __m256i stored_a = lane::narrow(a);
    const __m256i stored_b = lane::narrow(b);
    const __m256i stored_c = lane::narrow(c);
    const __m256i stored_d = lane::narrow(d);
    seen = lane::watch(lane::watch(lane::watch(lane::watch(seen, stored_a), stored_b), stored_c), stored_d);
    for (void* target : targets) {
      std::byte* to = advance(target, at);
      lane::store(to, stored_a);
      lane::store(to + step, stored_b);
      lane::store(to + 2 * step, stored_c);
      lane::store(to + 3 * step, stored_d);
    }
  }
  return lane::saw_non_finite(seen);
}

/// Converts whole strides. Returns whether a stored result is infinite or NaN.
template <dtype From, dtype To>
LOCKSTEP_DETAIL_AVX2 bool convert(const conversion& work) noexcept {
  const std::byte* const from = work.from.at(0);
  std::byte* const to = work.to.at(0);
  const std::size_t count = work.to.count;
  const bool add = work.add;
  const __m256 scale = _mm256_set1_ps(static_cast<float>(work.scale));
  __m256i seen = _mm256_setzero_si256();
  for (std::size_t i = 0; i < count; i += 8) {
    __m256 values = _mm256_mul_ps(lanes<From>::load(from + i * size_of(From)), scale);
    if (add) values = _mm256_add_ps(values, lanes<To>::load(to + i * size_of(To)));
    const __m256i stored = lanes<To>::narrow(values);
    seen = lanes<To>::watch(seen, stored);
    lanes<To>::store(to + i * size_of(To), stored);
  }
  return lanes<To>::saw_non_finite(seen);
}

/// Copies a multiple of 64 bytes.
LOCKSTEP_DETAIL_AVX2 inline void copy(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
  using lane = lanes<dtype::f32>;
  for (std::size_t at = 0; at < bytes; at += 64) {
    const __m256i first = lane::narrow(lane::load(from + at));
    const __m256i second = lane::narrow(lane::load(from + at + 32));
    lane::store(to + at, first);
    lane::store(to + at + 32, second);
  }
}

/// Looks at whole strides.
template <dtype Type>
LOCKSTEP_DETAIL_AVX2 bool any_non_finite(const slice& values) noexcept {
  __m256i seen = _mm256_setzero_si256();
  for (std::size_t i = 0; i < values.count; i += 8) {
    const __m256 loaded = lanes<Type>::load(advance(values.data, i * size_of(Type)));
    seen = lanes<dtype::f32>::watch(seen, _mm256_castps_si256(loaded));
  }
  return lanes<dtype::f32>::saw_non_finite(seen);
}

LOCKSTEP_DETAIL_AVX2_INLINE __m256d add_square(__m256d sum, __m128 values) noexcept {
  const __m256d wide = _mm256_cvtps_pd(values);
  return _mm256_add_pd(sum, _mm256_mul_pd(wide, wide));
}

/// Takes whole strides, in the same order of additions as the portable path.
template <dtype Type>
LOCKSTEP_DETAIL_AVX2 void add_squares(const slice& values, portable::square_sums& sums) noexcept {
  __m256d a = _mm256_loadu_pd(sums.data());
  __m256d b = _mm256_loadu_pd(sums.data() + 4);
  __m256d c = _mm256_loadu_pd(sums.data() + 8);
  __m256d d = _mm256_loadu_pd(sums.data() + 12);
  for (std::size_t i = 0; i < values.count; i += portable::square_lanes) {
    const __m256 low = lanes<Type>::load(advance(values.data, i * size_of(Type)));
    const __m256 high = lanes<Type>::load(advance(values.data, (i + 8) * size_of(Type)));
    a = add_square(a, _mm256_castps256_ps128(low));
    b = add_square(b, _mm256_extractf128_ps(low, 1));
    c = add_square(c, _mm256_castps256_ps128(high));
    d = add_square(d, _mm256_extractf128_ps(high, 1));
  }
  _mm256_storeu_pd(sums.data(), a);
  _mm256_storeu_pd(sums.data() + 4, b);
  _mm256_storeu_pd(sums.data() + 8, c);
  _mm256_storeu_pd(sums.data() + 12, d);
}

/// Calls `visitor` with fp32, fp16 or bf16 as a compile-time constant.
template <class Visitor>
decltype(auto) visit(dtype type, const Visitor& visitor) {
  switch (type) {
    case dtype::f16: return visitor(std::integral_constant<dtype, dtype::f16>{});
    case dtype::bf16: return visitor(std::integral_constant<dtype, dtype::bf16>{});
    default: return visitor(std::integral_constant<dtype, dtype::f32>{});
  }
}

/// How many of `count` elements these functions take: whole strides, or none on this processor or for fp64.
inline std::size_t share_of(std::size_t count, dtype type) noexcept {
  return type != dtype::f64 && available() ? count - count % stride : 0;
}

}  // namespace lockstep::detail::avx2

#undef LOCKSTEP_DETAIL_AVX2
#undef LOCKSTEP_DETAIL_AVX2_INLINE

#endif
