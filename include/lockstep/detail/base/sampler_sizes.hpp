// How many ranks the samplers of one rank deal their batches to, so that a replica can tell if none fits it.
#pragma once

#include <atomic>
#include <cstdint>

namespace lockstep::detail {

/// Thread-safe. Sizes that differ by a multiple of 64 pass for each other.
class sampler_sizes {
 public:
  void add(int ranks) noexcept {
    if (last_.load(std::memory_order_relaxed) == ranks) return;
    last_.store(ranks, std::memory_order_relaxed);
    seen_.fetch_or(bit_of(ranks), std::memory_order_relaxed);
  }

  /// The size of a sampler if there is one and none has `ranks`; else 0.
  int other_than(int ranks) const noexcept {
    return (seen_.load(std::memory_order_relaxed) & bit_of(ranks)) != 0 ? 0 : last_.load(std::memory_order_relaxed);
  }

 private:
  static std::uint64_t bit_of(int ranks) noexcept { return std::uint64_t{1} << static_cast<unsigned>(ranks) % 64U; }

  std::atomic<std::uint64_t> seen_{0};
  std::atomic<int> last_{0};
};

/// `lockstep::job` has an overload, which argument-dependent lookup finds. Other types keep no such record.
template <class Job>
sampler_sizes* sampler_sizes_of(const Job& /*job*/) noexcept {
  return nullptr;
}

}  // namespace lockstep::detail
