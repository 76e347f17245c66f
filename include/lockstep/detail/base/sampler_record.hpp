// How many ranks the samplers of one rank deal their batches to, so that a replica can tell if none fits it.
#pragma once

#include <array>
#include <atomic>
#include <memory>

namespace lockstep::detail {

/// Thread-safe.
class sampler_record {
 public:
  void add(int ranks) noexcept {
    for (std::atomic<int>& size : sizes_) {
      int found = size.load(std::memory_order_relaxed);
      if (found == 0 && size.compare_exchange_strong(found, ranks, std::memory_order_relaxed)) return;
      if (found == ranks) return;
    }
  }

  /// The size of the newest sampler if none has `ranks`; else 0. Once the list is full it may lack one, so also then 0.
  int other_than(int ranks) const noexcept {
    int newest = 0;
    for (const std::atomic<int>& size : sizes_) {
      const int found = size.load(std::memory_order_relaxed);
      if (found == 0) return newest;
      if (found == ranks) break;
      newest = found;
    }
    return 0;
  }

 private:
  std::array<std::atomic<int>, 16> sizes_{};  // distinct, then zeros
};

/// `lockstep::job` has an overload, which argument-dependent lookup finds. Other types keep no such record.
template <class Job>
std::shared_ptr<sampler_record> sampler_record_of(const Job& /*job*/) noexcept {
  return nullptr;
}

}  // namespace lockstep::detail
