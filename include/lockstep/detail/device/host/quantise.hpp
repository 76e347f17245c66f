// Rounds sums to the 8-bit wire's blocks and back, on the host. Both paths give the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "lockstep/detail/device/host/reduce.hpp"
#include "lockstep/detail/device/int8_block.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace lockstep::detail {

namespace portable {

/// Overwrites `sums`.
inline void encode_block(float* sums, float* errors, bool carries, int8_block& out) noexcept {
  const auto magnitude_of = [](float value) { return bit_cast<std::uint32_t>(value) & magnitude_mask; };
  block<float> kept;
  std::uint32_t largest = 0;
  static_assert(int8_block::length % block_length == 0);
  for (std::size_t first = 0; first < int8_block::length; first += block_length) {
    block<float> values = load_block<float>(sums, first, block_length);
    kept = carries ? load_block<float>(errors, first, block_length) : block<float>{};
    for (std::size_t i = 0; i < block_length; ++i) {
      const std::uint32_t is_live = magnitude_of(values[i]) != 0 ? ~0U : 0U;
      values[i] = bit_cast<float>(bit_cast<std::uint32_t>(values[i] + kept[i]) & is_live);
      kept[i] = bit_cast<float>(bit_cast<std::uint32_t>(kept[i]) & ~is_live);
      largest = std::max(largest, magnitude_of(values[i]));
    }
    std::memcpy(sums + first, values.data(), sizeof values);
    std::memcpy(errors + first, kept.data(), sizeof kept);
  }
  const float scale = out.scale = int8_scale_for(largest);
  const float inverse = 1 / scale;
  for (std::size_t first = 0; first < int8_block::length; first += block_length) {
    const block<float> values = load_block<float>(sums, first, block_length);
    kept = load_block<float>(errors, first, block_length);
    block<std::int8_t> codes;
    for (std::size_t i = 0; i < block_length; ++i) {
      // Adding this rounds to the nearest whole number, and leaves it in the low bits.
      codes[i] = static_cast<std::int8_t>(bit_cast<std::uint32_t>(values[i] * inverse + 0x1.8p23F));
      kept[i] += values[i] - static_cast<float>(codes[i]) * scale;
    }
    std::memcpy(out.codes + first, codes.data(), sizeof codes);
    std::memcpy(errors + first, kept.data(), sizeof kept);
  }
}

inline void decode_block(const int8_block& in, float* sums, bool adds) noexcept {
  for (std::size_t first = 0; first < int8_block::length; first += block_length) {
    const block<std::int8_t> codes = load_block<std::int8_t>(in.codes, first, block_length);
    block<float> values = adds ? load_block<float>(sums, first, block_length) : block<float>{};
    for (std::size_t i = 0; i < block_length; ++i) values[i] += static_cast<float>(codes[i]) * in.scale;
    std::memcpy(sums + first, values.data(), sizeof values);
  }
}

}  // namespace portable

#ifdef __x86_64__
namespace avx2 {

__attribute__((target("avx2"))) inline void encode_block(float* sums, float* errors, bool carries,
                                                         int8_block& out) noexcept {
  const __m256i magnitude = _mm256_set1_epi32(magnitude_mask);
  const __m256 carried = _mm256_castsi256_ps(_mm256_set1_epi32(carries ? -1 : 0));
  __m256i largest = _mm256_setzero_si256();
  for (std::size_t i = 0; i < int8_block::length; i += 8) {
    const __m256 fresh = _mm256_loadu_ps(sums + i);
    const __m256 error = _mm256_and_ps(_mm256_loadu_ps(errors + i), carried);
    const __m256 is_zero = _mm256_castsi256_ps(
        _mm256_cmpeq_epi32(_mm256_and_si256(_mm256_castps_si256(fresh), magnitude), _mm256_setzero_si256()));
    const __m256 value = _mm256_andnot_ps(is_zero, _mm256_add_ps(fresh, error));
    _mm256_storeu_ps(sums + i, value);
    _mm256_storeu_ps(errors + i, _mm256_and_ps(is_zero, error));
    largest = _mm256_max_epi32(largest, _mm256_and_si256(_mm256_castps_si256(value), magnitude));
  }
  __m128i most = _mm_max_epi32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4e));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0xb1));
  out.scale = int8_scale_for(static_cast<std::uint32_t>(_mm_cvtsi128_si32(most)));

  const __m256 scale = _mm256_set1_ps(out.scale);
  const __m256 inverse = _mm256_set1_ps(1 / out.scale);
  for (std::size_t first = 0; first < int8_block::length; first += 32) {
    __m256i codes[4];  // NOLINT(*-avoid-c-arrays): a template argument would lose the type's attributes
#ifndef __CUDACC__
#pragma GCC unroll 4
#endif
    for (std::size_t part = 0; part < 4; ++part) {
      const std::size_t i = first + 8 * part;
      const __m256 value = _mm256_loadu_ps(sums + i);
      codes[part] = _mm256_cvtps_epi32(_mm256_mul_ps(value, inverse));
      const __m256 lost = _mm256_sub_ps(value, _mm256_mul_ps(_mm256_cvtepi32_ps(codes[part]), scale));
      _mm256_storeu_ps(errors + i, _mm256_add_ps(_mm256_loadu_ps(errors + i), lost));
    }
    const __m256i packed =
        _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(out.codes + first),
                        _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
}

__attribute__((target("avx2"))) inline void decode_block(const int8_block& in, float* sums, bool adds) noexcept {
  const __m256 scale = _mm256_set1_ps(in.scale);
  for (std::size_t i = 0; i < int8_block::length; i += 8) {
    const __m256i codes = _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(in.codes + i)));
    const __m256 value = _mm256_mul_ps(_mm256_cvtepi32_ps(codes), scale);
    _mm256_storeu_ps(sums + i, adds ? _mm256_add_ps(_mm256_loadu_ps(sums + i), value) : value);
  }
}

}  // namespace avx2
#endif

struct int8_codec {
  void (*encode)(float* sums, float* errors, bool carries, int8_block& out) noexcept = portable::encode_block;
  void (*decode)(const int8_block& in, float* sums, bool adds) noexcept = portable::decode_block;

  static int8_codec fastest() noexcept {
#ifdef __x86_64__
    if (avx2::available()) return {avx2::encode_block, avx2::decode_block};
#endif
    return {};
  }
};

/// Adds up the terms in pieces that stay in the nearest cache, and calls `take(part, sums, first_block)` for each piece
/// of a slice. The sums are padded with zeros to whole blocks.
template <class Take>
void for_each_int8_sum(slice_list slices, const int8_terms& terms, int8_codec codec, const Take& take) noexcept {
  alignas(64) std::array<float, 8 * int8_block::length> sums;
  const double own_scale = terms.own_scale != nullptr ? *terms.own_scale : 0;
  std::size_t element = 0;
  std::size_t first_block = 0;
  for (const slice& each : slices) {
    for (std::size_t done = 0; done < each.count; done += sums.size()) {
      const slice part = each.part(done, std::min(sums.size(), each.count - done));
      const slice wide{sums.data(), part.count, dtype::f32};
      const std::size_t blocks = int8_blocks_for(part.count);
      bool adds = terms.own_scale != nullptr || terms.plain_terms != 0 || terms.coded_terms == 0;
      if (adds) convert_elements({part, wide, own_scale});
      std::fill(sums.data() + part.count, sums.data() + blocks * int8_block::length, 0.0F);
      for (std::size_t term = 0; term < terms.plain_terms; ++term) {
        auto* const from = const_cast<float*>(terms.plain) + term * terms.plain_stride + element;
        convert_elements({{from, part.count, dtype::f32}, wide, 1, true});
      }
      for (std::size_t term = 0; term < terms.coded_terms; ++term, adds = true) {
        const int8_block* const from = terms.coded + term * terms.coded_stride + first_block;
        for (std::size_t i = 0; i < blocks; ++i) codec.decode(from[i], &sums[i * int8_block::length], adds);
      }
      take(part, sums.data(), first_block);
      element += part.count;
      first_block += blocks;
    }
  }
}

inline void quantise_slices(slice_list slices, const int8_terms& terms, carried_error error, int8_block* out,
                            int8_codec codec = int8_codec::fastest()) noexcept {
  const bool carries = *error.is_void == 0;
  for_each_int8_sum(slices, terms, codec, [&](const slice& part, float* sums, std::size_t first_block) {
    for (std::size_t i = 0; i < int8_blocks_for(part.count); ++i) {
      const std::size_t index = first_block + i;
      codec.encode(sums + i * int8_block::length, error.values + index * int8_block::length, carries, out[index]);
    }
  });
}

/// Returns whether a stored result is infinite or NaN.
inline bool dequantise_slices(const int8_terms& terms, slice_list to,
                              int8_codec codec = int8_codec::fastest()) noexcept {
  bool non_finite = false;
  for_each_int8_sum(to, terms, codec, [&](const slice& part, float* sums, std::size_t /*first_block*/) {
    non_finite |= convert_elements({{sums, part.count, dtype::f32}, part}, true);
  });
  return non_finite;
}

}  // namespace lockstep::detail
