// Rounds sums to the 8-bit wire's blocks and back, on a GPU, with the host's bits.
//
// A warp takes a block, and lane i its elements i, i + 32 and so on. So accesses are coalesced wherever a tensor
// begins, and a lane has eight loads in flight for each term.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lockstep/detail/device/cuda/segments.cuh"
#include "lockstep/detail/device/cuda/words.cuh"
#include "lockstep/detail/device/int8_block.hpp"

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wattributes"  // see LOCKSTEP_DETAIL_HIDDEN

namespace lockstep::detail {

inline constexpr unsigned warp_lanes = 32;
inline constexpr unsigned elements_per_lane = int8_block::length / warp_lanes;

/// Every lane must call it.
__device__ inline unsigned warp_max(unsigned value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned distance = warp_lanes / 2; distance != 0; distance /= 2)
    value = max(value, __shfl_xor_sync(~0U, value, distance));
  return value;
#else
  return __reduce_max_sync(~0U, value);
#endif
}

/// What a launch needs besides its table, whose segments go `from` a slice and have its first plain term as `to`.
struct int8_launch {
  int8_terms terms;
  std::size_t first_block = 0;
  dtype type = dtype::f32;
};

/// One lane's elements of one block. Its codes are words `lane` and `lane + 32` of the block.
class int8_lane {
 public:
  __device__ int8_lane(const segment_table& table, unsigned tile, const int8_launch& launched)
      : block(launched.first_block + tile), lane(threadIdx.x % warp_lanes), type_(launched.type) {
    const unsigned found = table.find(tile);
    const segment work = table.segments[found];
    const std::size_t first = std::size_t{tile - table.first_tile[found]} * int8_block::length;
    length_ = static_cast<unsigned>(work.count - first < int8_block::length ? work.count - first : int8_block::length);
    own_ = const_cast<unsigned char*>(work.from) + first * size_of(type_);

    const int8_terms& terms = launched.terms;
    if (const double scale = terms.own_scale != nullptr ? *terms.own_scale : 0.0; scale != 0.0)
      load_own(static_cast<float>(scale));
    for (std::size_t term = 0; term < terms.plain_terms; ++term)
      add_plain(reinterpret_cast<const float*>(work.to) + term * terms.plain_stride + first);
    for (std::size_t term = 0; term < terms.coded_terms; ++term)
      add_coded(terms.coded[term * terms.coded_stride + block]);
  }

  __device__ unsigned place(unsigned i) const { return i * warp_lanes + lane; }

  /// Returns whether a stored result is infinite or NaN.
  __device__ bool store() const {
    return type_ == dtype::f32   ? store_as<dtype::f32>()
           : type_ == dtype::f16 ? store_as<dtype::f16>()
                                 : store_as<dtype::bf16>();
  }

  std::size_t block;
  unsigned lane;
  float sums[elements_per_lane] = {};  // NOLINT(*-avoid-c-arrays)

 private:
  template <dtype Type>
  using bits_of = std::conditional_t<Type == dtype::f32, std::uint32_t, std::uint16_t>;

  __device__ void load_own(float scale) {
    if (type_ == dtype::f32) return load_as<dtype::f32>(scale);
    type_ == dtype::f16 ? load_as<dtype::f16>(scale) : load_as<dtype::bf16>(scale);
  }

  template <dtype Type>
  __device__ void load_as(float scale) {
    constexpr unsigned size = size_of(Type);
    words<elements_per_lane> stored{};
    if (misalignment(own_, size) == 0) {
      LOCKSTEP_DETAIL_UNROLL
      for (unsigned i = 0; i < elements_per_lane; ++i) {
        if (place(i) < length_) stored.at[i] = reinterpret_cast<const bits_of<Type>*>(own_)[place(i)];
      }
    } else {
      LOCKSTEP_DETAIL_UNROLL
      for (unsigned i = 0; i < elements_per_lane; ++i) {
        if (place(i) < length_) stored.at[i] = load_bytes<1>(own_ + std::size_t{place(i)} * size, size).at[0];
      }
    }
    LOCKSTEP_DETAIL_UNROLL
    for (unsigned i = 0; i < elements_per_lane; ++i) {
      if (place(i) < length_) sums[i] = rounded_product(lane_value<Type>(words<1>{{stored.at[i]}}, 0), scale);
    }
  }

  __device__ void add_plain(const float* from) {
    LOCKSTEP_DETAIL_UNROLL
    for (unsigned i = 0; i < elements_per_lane; ++i) {
      if (place(i) < length_) sums[i] = rounded_sum(sums[i], from[place(i)]);
    }
  }

  __device__ void add_coded(const int8_block& from) {
    const auto* const stored = reinterpret_cast<const std::uint32_t*>(from.codes);
    const words<2> codes{{stored[place(0)], stored[place(1)]}};
    LOCKSTEP_DETAIL_UNROLL
    for (unsigned i = 0; i < elements_per_lane; ++i) {
      const auto code = static_cast<std::int8_t>(codes.at[i / 4] >> (8 * (i % 4)));
      sums[i] = rounded_sum(sums[i], rounded_product(static_cast<float>(code), from.scale));
    }
  }

  template <dtype Type>
  __device__ bool store_as() const {
    constexpr unsigned size = size_of(Type);
    bool non_finite = false;
    LOCKSTEP_DETAIL_UNROLL
    for (unsigned i = 0; i < elements_per_lane; ++i) {
      if (place(i) >= length_) continue;
      words<1> result{};
      set_lane<Type>(result, 0, sums[i]);
      non_finite |= has_non_finite_lane<Type>(result);
      if (misalignment(own_, size) == 0) {
        reinterpret_cast<bits_of<Type>*>(own_)[place(i)] = static_cast<bits_of<Type>>(result.at[0]);
      } else {
        store_bytes(own_ + std::size_t{place(i)} * size, result, size);
      }
    }
    return non_finite;
  }

  dtype type_;
  unsigned length_;
  unsigned char* own_;
};

__device__ inline unsigned warp_in_grid() { return static_cast<unsigned>(thread_in_grid() / warp_lanes); }

template <class Block>
LOCKSTEP_DETAIL_HIDDEN __global__ void __launch_bounds__(block_threads)
    quantise_kernel(const LOCKSTEP_DETAIL_GRID_CONSTANT segment_table table,
                    const LOCKSTEP_DETAIL_GRID_CONSTANT int8_launch launched, carried_error error, Block* out) {
  if (warp_in_grid() >= table.tiles()) return;
  int8_lane own(table, warp_in_grid(), launched);
  float* const errors = error.values + own.block * Block::length;
  const bool carries = *error.is_void == 0;

  float kept[elements_per_lane];  // NOLINT(*-avoid-c-arrays)
  unsigned largest = 0;
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < elements_per_lane; ++i) {
    const float before = carries ? errors[own.place(i)] : 0.0F;
    const bool is_zero = (__float_as_uint(own.sums[i]) & magnitude_mask) == 0;
    own.sums[i] = is_zero ? 0.0F : rounded_sum(own.sums[i], before);
    kept[i] = is_zero ? before : 0.0F;
    const unsigned magnitude = __float_as_uint(own.sums[i]) & magnitude_mask;
    largest = magnitude > largest ? magnitude : largest;
  }

  const float scale = int8_scale_for(warp_max(largest));
  const float inverse = __frcp_rn(scale);
  words<2> codes{};
  LOCKSTEP_DETAIL_UNROLL
  for (unsigned i = 0; i < elements_per_lane; ++i) {
    const int code = __float2int_rn(rounded_product(own.sums[i], inverse));
    const float lost = rounded_sum(own.sums[i], -rounded_product(static_cast<float>(code), scale));
    errors[own.place(i)] = rounded_sum(kept[i], lost);
    codes.at[i / 4] |= (static_cast<unsigned>(code) & 0xffU) << (8 * (i % 4));
  }
  auto* const stored = reinterpret_cast<std::uint32_t*>(out[own.block].codes);
  stored[own.place(0)] = codes.at[0];
  stored[own.place(1)] = codes.at[1];
  if (own.lane == 0) out[own.block].scale = scale;
}

template <class Flag>
LOCKSTEP_DETAIL_HIDDEN __global__ void __launch_bounds__(block_threads)
    dequantise_kernel(const LOCKSTEP_DETAIL_GRID_CONSTANT segment_table table,
                      const LOCKSTEP_DETAIL_GRID_CONSTANT int8_launch launched, Flag* non_finite) {
  if (warp_in_grid() >= table.tiles()) return;
  if (int8_lane(table, warp_in_grid(), launched).store()) *non_finite = 1;
}

/// One launch for each full table. The slices have one dtype.
template <class Kernel, class... Arguments>
LOCKSTEP_DETAIL_HIDDEN void launch_on_int8_blocks(Kernel kernel, slice_list slices, const int8_terms& terms,
                                                  cudaStream_t stream, const Arguments&... arguments) {
  if (slices.empty()) return;
  int8_launch launched{terms, 0, slices[0].type};
  segment_batcher batcher(int8_block::length, [&](const segment_table& table) {
    launch(kernel, blocks_for(std::size_t{table.tiles()} * warp_lanes), block_threads, stream, table, launched,
           arguments...);
    launched.first_block += table.tiles();
  });
  auto* plain = const_cast<float*>(terms.plain);
  for (const slice& each : slices) {
    batcher.add(each.data, plain, each.count);
    if (terms.plain_terms != 0) plain += each.count;
  }
  batcher.flush();
}

LOCKSTEP_DETAIL_HIDDEN inline void launch_quantise(slice_list slices, const int8_terms& terms, carried_error error,
                                                   int8_block* out, cudaStream_t stream) {
  launch_on_int8_blocks(preloaded<quantise_kernel<int8_block>>(), slices, terms, stream, error, out);
}

LOCKSTEP_DETAIL_HIDDEN inline void launch_dequantise(const int8_terms& terms, slice_list to, std::uint32_t* non_finite,
                                                     cudaStream_t stream) {
  launch_on_int8_blocks(preloaded<dequantise_kernel<std::uint32_t>>(), to, terms, stream, non_finite);
}

}  // namespace lockstep::detail

#pragma GCC diagnostic pop
