// The vector loops on 512-bit registers, with AVX-512F. Callers first ask `available()`.
#pragma once

#include "lockstep/detail/device/host/vector_loops.hpp"

#ifdef __x86_64__

#include <immintrin.h>

#define LOCKSTEP_DETAIL_TARGET __attribute__((target("avx512f")))
#define LOCKSTEP_DETAIL_TARGET_INLINE LOCKSTEP_DETAIL_TARGET __attribute__((always_inline)) inline

namespace lockstep::detail::avx512 {

/// The compiler's answer includes whether the kernel saves these registers.
inline bool available() noexcept { return __builtin_cpu_supports("avx512f"); }

/// On Skylake, Cascade Lake and Cooper Lake, 512-bit arithmetic lowers the clock for the caller's code too, which
/// costs more than these loops gain. They lack VBMI2, which Intel has from Ice Lake on, and AMD from Zen 4.
inline bool keeps_its_clock() noexcept { return __builtin_cpu_supports("avx512vbmi2"); }

using floats = __m512;

// The masked forms compile to the plain instructions. GCC 12 warns of an uninitialised value in the plain forms.
inline constexpr __mmask16 all_floats = 0xffff;
inline constexpr __mmask8 all_doubles = 0xff;

LOCKSTEP_DETAIL_TARGET_INLINE floats broadcast(float value) noexcept { return _mm512_set1_ps(value); }

template <int Half>
LOCKSTEP_DETAIL_TARGET_INLINE __m512d doubles_of(floats values) noexcept {
  const __m256d half = _mm512_maskz_extractf64x4_pd(all_doubles, _mm512_castps_pd(values), Half);
  return _mm512_maskz_cvtps_pd(all_doubles, _mm256_castpd_ps(half));
}
LOCKSTEP_DETAIL_TARGET_INLINE __m512d lower_doubles(floats values) noexcept { return doubles_of<0>(values); }
LOCKSTEP_DETAIL_TARGET_INLINE __m512d upper_doubles(floats values) noexcept { return doubles_of<1>(values); }

/// Sixteen elements of a dtype, with the members of `avx2::lanes`.
template <dtype Type>
struct lanes;

template <>
struct lanes<dtype::f32> {
  using stored_type = __m512i;
  static constexpr int infinity = 0x7f800000;
  LOCKSTEP_DETAIL_TARGET_INLINE static __m512 load(const std::byte* at) noexcept { return _mm512_loadu_ps(at); }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m512i narrow(__m512 values) noexcept { return _mm512_castps_si512(values); }
  LOCKSTEP_DETAIL_TARGET_INLINE static void store(std::byte* at, __m512i stored) noexcept {
    _mm512_storeu_si512(at, stored);
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m512i watch(__m512i seen, __m512i stored) noexcept {
    return _mm512_maskz_max_epi32(all_floats, seen, _mm512_and_si512(stored, _mm512_set1_epi32(infinity)));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static bool saw_non_finite(__m512i seen) noexcept {
    return _mm512_cmpeq_epi32_mask(seen, _mm512_set1_epi32(infinity)) != 0;
  }
};

template <short Infinity>
struct half_lanes {
  using stored_type = __m256i;
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i load_bits(const std::byte* at) noexcept {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(at));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static void store(std::byte* at, __m256i stored) noexcept {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(at), stored);
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i watch(__m256i seen, __m256i stored) noexcept {
    return _mm256_max_epi16(seen, _mm256_and_si256(stored, _mm256_set1_epi16(Infinity)));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static bool saw_non_finite(__m256i seen) noexcept {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi16(seen, _mm256_set1_epi16(Infinity))) != 0;
  }
};

template <>
struct lanes<dtype::f16> : half_lanes<0x7c00> {
  LOCKSTEP_DETAIL_TARGET_INLINE static __m512 load(const std::byte* at) noexcept {
    return _mm512_maskz_cvtph_ps(all_floats, load_bits(at));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i narrow(__m512 values) noexcept {
    return _mm512_maskz_cvtps_ph(all_floats, values, _MM_FROUND_TO_NEAREST_INT);
  }
};

/// Not with AVX512-BF16, whose conversion flushes denormals to zero.
template <>
struct lanes<dtype::bf16> : half_lanes<0x7f80> {
  LOCKSTEP_DETAIL_TARGET_INLINE static __m512 load(const std::byte* at) noexcept {
    const __m512i wide = _mm512_maskz_cvtepu16_epi32(all_floats, load_bits(at));
    return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(all_floats, wide, 16));
  }
  LOCKSTEP_DETAIL_TARGET_INLINE static __m256i narrow(__m512 values) noexcept {
    const __m512i bits = _mm512_castps_si512(values);
    const __m512i upper = _mm512_maskz_srli_epi32(all_floats, bits, 16);
    const __m512i bias = _mm512_add_epi32(_mm512_and_si512(upper, _mm512_set1_epi32(1)), _mm512_set1_epi32(0x7fff));
    const __m512i rounded = _mm512_maskz_srli_epi32(all_floats, _mm512_add_epi32(bits, bias), 16);
    const __mmask16 is_nan =
        _mm512_cmpgt_epi32_mask(_mm512_and_si512(bits, _mm512_set1_epi32(0x7fffffff)), _mm512_set1_epi32(0x7f800000));
    return _mm512_maskz_cvtepi32_epi16(all_floats,
                                       _mm512_mask_or_epi32(rounded, is_nan, upper, _mm512_set1_epi32(0x40)));
  }
};

#include "lockstep/detail/device/host/vector_loops.ipp"

}  // namespace lockstep::detail::avx512

#undef LOCKSTEP_DETAIL_TARGET
#undef LOCKSTEP_DETAIL_TARGET_INLINE

#endif
