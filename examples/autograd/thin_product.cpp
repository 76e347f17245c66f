#include "autograd/thin_product.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace autograd {

#ifdef __x86_64__

namespace {

// The few rows are transposed, so that a vector holds one column of 16 of them and the large matrix is read one number
// at a time, in any order.
constexpr std::size_t lanes = 16;
constexpr std::size_t most_rows = 4 * lanes;
constexpr std::size_t tile_columns = 6;  // with four vectors each, these fill the registers

struct thin_operands {
  const float* a;  ///< [inner][rows]
  const float* b;
  float* sums;  ///< [columns][rows]
  std::size_t inner_step;
  std::size_t column_step;
};

// NOLINTBEGIN(*-avoid-c-arrays, portability-simd-intrinsics): std::array would drop a vector's alignment
template <std::size_t Vectors, std::size_t Columns>
__attribute__((target("avx512f"))) void add_tile(const thin_operands& in, std::size_t column, std::size_t first,
                                                 std::size_t count) {
  float* const sums = in.sums + column * Vectors * lanes;
  const float* a = in.a + first * Vectors * lanes;
  const float* b = in.b + first * in.inner_step + column * in.column_step;
  __m512 tile[Columns * Vectors];
#pragma GCC unroll 24
  for (std::size_t i = 0; i < Columns * Vectors; ++i) tile[i] = _mm512_load_ps(sums + i * lanes);
  for (std::size_t k = 0; k < count; ++k, a += Vectors * lanes, b += in.inner_step) {
    __builtin_prefetch(b + 3 * lanes);
#pragma GCC unroll 6
    for (std::size_t j = 0; j < Columns; ++j) {
      const __m512 factor = _mm512_set1_ps(b[j * in.column_step]);
#pragma GCC unroll 4
      for (std::size_t v = 0; v < Vectors; ++v)
        tile[j * Vectors + v] = _mm512_fmadd_ps(_mm512_load_ps(a + v * lanes), factor, tile[j * Vectors + v]);
    }
  }
#pragma GCC unroll 24
  for (std::size_t i = 0; i < Columns * Vectors; ++i) _mm512_store_ps(sums + i * lanes, tile[i]);
}

/// Of up to 16 rows and columns. `size` is that of `in`.
__attribute__((target("avx512f"))) void transpose_block(extent size, const float* in, std::size_t in_leading,
                                                        target out, std::size_t out_leading) {
  const auto first = [](std::size_t count) { return static_cast<__mmask16>((1U << count) - 1); };
  const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(lanes / 2));
  __m512 rows[lanes] = {};
  for (std::size_t i = 0; i < size.rows; ++i) rows[i] = _mm512_maskz_loadu_ps(first(size.columns), in + i * in_leading);
  // Four perfect shuffles swap the four bits of an element's row with those of its column.
  for (int round = 0; round < 4; ++round) {
    __m512 mixed[lanes];
    for (std::size_t i = 0; i < lanes / 2; ++i) {
      mixed[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + lanes / 2]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + lanes / 2]);
    }
    for (std::size_t i = 0; i < lanes; ++i) rows[i] = mixed[i];
  }
  for (std::size_t i = 0; i < size.columns; ++i) {
    float* const to = out.data + i * out_leading;
    if (out.adds) rows[i] = _mm512_add_ps(rows[i], _mm512_maskz_loadu_ps(first(size.rows), to));
    _mm512_mask_storeu_ps(to, first(size.rows), rows[i]);
  }
}
// NOLINTEND(*-avoid-c-arrays, portability-simd-intrinsics)

template <std::size_t Vectors>
void add_tiles(const thin_operands& in, std::size_t inner, std::size_t columns) {
  // Either way, only a few of the large matrix's rows are read at a time, each from its start to its end.
  const std::size_t block = in.inner_step == 1 ? inner : 32;
  for (std::size_t first = 0; first < inner; first += block) {
    const std::size_t count = std::min(block, inner - first);
    std::size_t column = 0;
    for (; column + tile_columns <= columns; column += tile_columns)
      add_tile<Vectors, tile_columns>(in, column, first, count);
    for (; column < columns; ++column) add_tile<Vectors, 1>(in, column, first, count);
  }
}

void transpose(extent size, const float* in, std::size_t in_leading, target out, std::size_t out_leading) {
  for (std::size_t row = 0; row < size.rows; row += lanes) {
    for (std::size_t column = 0; column < size.columns; column += lanes) {
      transpose_block({std::min(lanes, size.rows - row), std::min(lanes, size.columns - column)},
                      in + row * in_leading + column, in_leading, {out.data + column * out_leading + row, out.adds},
                      out_leading);
    }
  }
}

}  // namespace

bool thin_product::multiply(extent size, const kernels::matrix_product& work) {
  // A smaller matrix stays in the cache, where BLAS copies it quickly.
  constexpr std::size_t large = std::size_t{1} << 20U;
  if (size.rows == 0 || size.rows > most_rows || work.a.transposed || work.inner * size.columns < large) return false;
  if (!__builtin_cpu_supports("avx512f")) return false;

  const std::size_t vectors = (size.rows + lanes - 1) / lanes;
  const std::size_t padded = vectors * lanes;
  const std::size_t needed = (work.inner + size.columns) * padded;
  buffer_.resize(std::max(buffer_.size(), needed + lanes));
  void* start = buffer_.data();
  std::size_t room = buffer_.size() * sizeof(float);
  auto* const a = static_cast<float*>(std::align(lanes * sizeof(float), needed * sizeof(float), start, room));
  float* const sums = a + work.inner * padded;
  std::fill_n(a, needed, 0.0F);

  transpose({size.rows, work.inner}, work.a.data, work.a.leading, {a}, padded);
  const operand& b = work.b;
  constexpr std::array by_vectors{add_tiles<1>, add_tiles<2>, add_tiles<3>, add_tiles<4>};
  by_vectors[vectors - 1]({a, b.data, sums, b.transposed ? 1 : b.leading, b.transposed ? b.leading : 1}, work.inner,
                          size.columns);
  transpose({size.columns, size.rows}, sums, padded, work.out, size.columns);
  return true;
}

#else

bool thin_product::multiply(extent /*size*/, const kernels::matrix_product& /*work*/) { return false; }

#endif

}  // namespace autograd
