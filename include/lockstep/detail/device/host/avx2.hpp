// The vector loops on 256-bit registers, with AVX2 and F16C. Each function carries its own target, so users need no
// -march flag; callers first ask `available()`.
#pragma once

#include "lockstep/detail/device/host/vector_loops.hpp"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#define LOCKSTEP_DETAIL_TARGET __attribute__((target("avx2,f16c")))
#define LOCKSTEP_DETAIL_TARGET_INLINE LOCKSTEP_DETAIL_TARGET __attribute__((always_inline)) inline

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

using floats = __m256;

LOCKSTEP_DETAIL_TARGET_INLINE floats broadcast(float value) noexcept { return _mm256_set1_ps(value); }
LOCKSTEP_DETAIL_TARGET_INLINE __m256d lower_doubles(floats values) noexcept {
  return _mm256_cvtps_pd(_mm256_castps256_ps128(values));
}
LOCKSTEP_DETAIL_TARGET_INLINE __m256d upper_doubles(floats values) noexcept {
  return _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1));
}

/// Eight elements of a dtype. `narrow` gives them as stored, in the low bytes of a register.
template <dtype Type>
struct lanes;

template <>
struct lanes<dtype::f32> {
  using stored_type = __m256i;
  static constexpr int infinity = 0x7f800000;
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256 load(const std::byte* at) noexcept {
    return _mm256_castsi256_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(at)));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i narrow(__m256 values) noexcept { return _mm256_castps_si256(values); }
  LOCKSTEP_DETAIL_TARGET_INLINE static void store(std::byte* at, __m256i stored) noexcept {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(at), stored);
  }
  /// Keeps the largest exponents seen, which are all ones once a value is infinite or NaN.
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i watch(__m256i seen, __m256i stored) noexcept {
    return _mm256_max_epi32(seen, _mm256_and_si256(stored, _mm256_set1_epi32(infinity)));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static bool saw_non_finite(__m256i seen) noexcept {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi32(seen, _mm256_set1_epi32(infinity))) != 0;
  }
};

template <short Infinity>
struct half_lanes {
  using stored_type = __m256i;
  LOCKSTEP_DETAIL_TARGET_INLINE static __m128i load_bits(const std::byte* at) noexcept {
    return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(at));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static void store(std::byte* at, __m256i stored) noexcept {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(at), _mm256_castsi256_si128(stored));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i watch(__m256i seen, __m256i stored) noexcept {
    return _mm256_max_epi16(seen, _mm256_and_si256(stored, _mm256_set1_epi16(Infinity)));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static bool saw_non_finite(__m256i seen) noexcept {
    return _mm_movemask_epi8(_mm_cmpeq_epi16(_mm256_castsi256_si128(seen), _mm_set1_epi16(Infinity))) != 0;
  }
};

template <>
struct lanes<dtype::f16> : half_lanes<0x7c00> {
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256 load(const std::byte* at) noexcept {
    return _mm256_cvtph_ps(load_bits(at));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i narrow(__m256 values) noexcept {
    return _mm256_zextsi128_si256(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};

template <>
struct lanes<dtype::bf16> : half_lanes<0x7f80> {
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256 load(const std::byte* at) noexcept {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bits(at)), 16));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i narrow(__m256 values) noexcept {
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

#include "lockstep/detail/device/host/vector_loops.ipp"

}  // namespace lockstep::detail::avx2

#undef LOCKSTEP_DETAIL_TARGET
#undef LOCKSTEP_DETAIL_TARGET_INLINE

#endif
