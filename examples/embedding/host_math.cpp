// Plain loops, which the compiler vectorises twice: for any CPU, and for one with AVX2. Built with -O3 -fno-math-errno.
#include "embedding/host_math.hpp"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#define EMBEDDING_INLINE __attribute__((always_inline))

namespace embedding {
namespace {

constexpr std::size_t rows_ahead = 8;

#ifdef __x86_64__
template <class Loop>
__attribute__((target("avx2,fma"))) void with_avx2(const Loop& loop) {
  loop();
}

/// An untouched row's moments decay into denormals within an epoch, and some CPUs are a hundred times slower on those.
template <class Loop>
void run_fast(const Loop& loop) {
  constexpr unsigned flush_denormals = 0x8040;
  const unsigned before = _mm_getcsr();
  _mm_setcsr(before | flush_denormals);
  __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? with_avx2(loop) : loop();
  _mm_setcsr(before);
}
#else
template <class Loop>
void run_fast(const Loop& loop) {
  loop();
}
#endif

EMBEDDING_INLINE inline void prefetch_row(const float* row, std::size_t width) {
  for (std::size_t column = 0; column < width; column += 16) __builtin_prefetch(row + column);
  __builtin_prefetch(row + width - 1);
}

EMBEDDING_INLINE inline float dot(const float* a, const float* b, std::size_t size) {
  constexpr std::size_t lanes = 16;
  std::array<float, lanes> sums{};
  std::size_t i = 0;
  for (; i + lanes <= size; i += lanes) {
#pragma GCC unroll 1
    for (std::size_t lane = 0; lane < lanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < size; ++i) sums[i % lanes] += a[i] * b[i];
  for (std::size_t half = lanes / 2; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

EMBEDDING_INLINE inline void swap_scaled(float* __restrict a, float* __restrict b, std::size_t size, float scale) {
  for (std::size_t i = 0; i < size; ++i) a[i] = scale * std::exchange(b[i], scale * a[i]);
}

template <bool Touched>
EMBEDDING_INLINE inline void adam_run(float* __restrict weights, float* __restrict means, float* __restrict squares,
                                      const float* __restrict gradients, std::size_t size, const update_rule rule) {
  for (std::size_t i = 0; i < size; ++i) rule.apply_adam(weights[i], means[i], squares[i], Touched ? gradients[i] : 0);
}

/// The rows between two touched ones are one flat run with no gradient, so no dense gradient is ever formed.
EMBEDDING_INLINE inline void adam(const table_state& table, const touched_rows& touched, const update_rule& rule) {
  const std::size_t width = table.width;
  std::size_t done = 0;
  for (std::size_t i = 0; i <= touched.count; ++i) {
    const std::size_t at = (i < touched.count ? touched.indices[i] : table.rows) * width;
    if (rule.every_row) {
      adam_run<false>(table.weights + done, table.means + done, table.squares + done, nullptr, at - done, rule);
    } else if (i + rows_ahead < touched.count) {
      const std::size_t ahead = touched.indices[i + rows_ahead] * width;
      for (const float* base : {table.weights, table.means, table.squares}) prefetch_row(base + ahead, width);
    }
    if (i == touched.count) return;
    adam_run<true>(table.weights + at, table.means + at, table.squares + at, touched.gradients + i * width, width,
                   rule);
    done = at + width;
  }
}

EMBEDDING_INLINE inline void shrink(float* weights, std::size_t size, float kept) {
  for (std::size_t i = 0; i < size; ++i) weights[i] *= kept;
}

EMBEDDING_INLINE inline void sgd(const table_state& table, const touched_rows& touched, const update_rule rule) {
  const std::size_t width = table.width;
  if (rule.every_row) shrink(table.weights, table.rows * width, rule.kept);
  for (std::size_t i = 0; i < touched.count; ++i) {
    if (i + rows_ahead < touched.count) prefetch_row(table.weights + touched.indices[i + rows_ahead] * width, width);
    float* weights = table.weights + touched.indices[i] * width;
    if (!rule.every_row && rule.kept != 1) shrink(weights, width, rule.kept);
    for (std::size_t column = 0; column < width; ++column)
      weights[column] -= rule.rate * touched.gradients[i * width + column];
  }
}

}  // namespace

void host_math::gather(const table_state& table, const std::uint32_t* indices, std::size_t count,
                       float* rows) noexcept {
  for (std::size_t i = 0; i < count; ++i) {
    if (i + rows_ahead < count) prefetch_row(table.weights + indices[i + rows_ahead] * table.width, table.width);
    std::memcpy(rows + i * table.width, table.weights + indices[i] * table.width, table.width * sizeof(float));
  }
}

void host_math::score(float* rows, const float* targets, std::size_t samples, std::size_t width, rating_range range,
                      bool differentiate) noexcept {
  const std::size_t factors = width - 1;
  double sum = 0;
  run_fast([&]() EMBEDDING_INLINE {
    for (std::size_t i = 0; i < samples; ++i) {
      float* user = rows + 2 * i * width;
      float* item = user + width;
      const prediction predicted = range.predict(dot(user, item, factors) + user[factors] + item[factors]);
      const float error = predicted.rating - targets[i];
      sum += static_cast<double>(error) * error;
      if (!differentiate) continue;
      const float slope = 2 * error * predicted.slope;
      swap_scaled(user, item, factors, slope);
      user[factors] = item[factors] = slope;
    }
  });
  squared_error_ += sum;
}

void host_math::update(const table_state& table, const touched_rows& touched, const update_rule& rule) noexcept {
  run_fast([&]() EMBEDDING_INLINE { rule.adam ? adam(table, touched, rule) : sgd(table, touched, rule); });
}

}  // namespace embedding
