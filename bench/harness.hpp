// The method of every benchmark, ours and the peers': inputs are rewritten before each run, outside the
// timing; the slowest rank's time counts; the median is reported.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <stdexcept>
#include <vector>

namespace bench {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::array<std::size_t, 6> all_reduce_bytes{4 * kib, 64 * kib, mib, 25 * mib, 100 * mib, 418 * mib};

/// About half a gigabyte of traffic, within bounds.
inline std::size_t runs_for(std::size_t bytes) { return std::clamp<std::size_t>(512 * mib / bytes, 7, 5000); }

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// In seconds. `slowest(times)` replaces each time with the largest over the ranks.
template <class Prepare, class Barrier, class Work, class Slowest>
double median_seconds(std::size_t runs, const Prepare& prepare, const Barrier& barrier, const Work& work,
                      const Slowest& slowest) {
  const std::size_t warm_up = std::max<std::size_t>(runs / 10, 1);
  std::vector<double> times(warm_up + runs);
  for (double& time : times) {
    prepare();
    // The second finds every rank already awake and waiting, so that they start together.
    barrier();
    barrier();
    const auto start = std::chrono::steady_clock::now();
    work();
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  slowest(times);
  return median({times.begin() + static_cast<std::ptrdiff_t>(warm_up), times.end()});
}

/// Rank r's element i is i % 1024 + r, so the mean is known, and differs from place to place.
inline void write_input(float* data, std::size_t count, int rank) {
  std::array<float, 1024> pattern{};
  for (std::size_t i = 0; i < pattern.size(); ++i) pattern[i] = static_cast<float>(static_cast<int>(i) + rank);
  for (std::size_t at = 0; at < count; at += pattern.size()) {
    std::copy_n(pattern.begin(), std::min(pattern.size(), count - at), data + at);
  }
}

inline void require_mean(const float* data, std::size_t count, int ranks) {
  for (std::size_t i = 0; i < count; ++i) {
    const float error = data[i] - static_cast<float>(i % 1024) - static_cast<float>(ranks - 1) / 2;
    if (error < 1e-3F && error > -1e-3F) continue;
    throw std::runtime_error("the benchmark computed a wrong mean");
  }
}

}  // namespace bench
