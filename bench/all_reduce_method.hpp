// What lockstep's all-reduce benchmark and the MPIs' share beyond the harness.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#include "harness.hpp"

namespace bench {

/// Loads a word of every cache line, which is the least that any use of a result costs.
inline void read_result(const float* data, std::size_t count) {
  std::uint32_t seen = 0;
  for (std::size_t i = 0; i < count; i += 16) {
    std::uint32_t word = 0;
    std::memcpy(&word, data + i, sizeof word);
    seen ^= word;
  }
  __asm__ __volatile__("" : : "r"(seen) : "memory");
}

/// Times how long a cache line takes from one of two ranks to the other. A virtual machine's cores move about, and that
/// time triples when they share no cache, so only results with like latencies can be compared. The ranks meet in the
/// file that LOCKSTEP_BENCH_PROBE names; without it the latency is 0.
class latency_probe {
 public:
  latency_probe(int rank, int ranks) : rank_(static_cast<std::uint64_t>(rank)) {
    const char* const path = std::getenv("LOCKSTEP_BENCH_PROBE");
    if (path == nullptr || ranks != 2) return;
    const int file = ::open(path, O_RDWR | O_CREAT, 0600);
    const bool opened = file >= 0 && ::ftruncate(file, sizeof *turn_) == 0;
    void* const shared =
        opened ? ::mmap(nullptr, sizeof *turn_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    if (file >= 0) ::close(file);
    if (shared == MAP_FAILED) throw std::runtime_error(std::string("cannot map LOCKSTEP_BENCH_PROBE, ") + path);
    turn_ = static_cast<std::atomic<std::uint64_t>*>(shared);
  }
  latency_probe(const latency_probe&) = delete;
  latency_probe& operator=(const latency_probe&) = delete;
  ~latency_probe() {
    if (turn_ != nullptr) ::munmap(turn_, sizeof *turn_);
  }

  /// On both ranks.
  template <class Barrier>
  double nanoseconds(const Barrier& barrier) const {
    if (turn_ == nullptr) return 0;
    barrier();
    std::uint64_t mine = turn_->load() + rank_;
    barrier();
    constexpr int round_trips = 32;
    std::vector<double> times(9);
    for (double& time : times) {
      const auto start = std::chrono::steady_clock::now();
      for (int trip = 0; trip < round_trips; ++trip, mine += 2) {
        while (turn_->load(std::memory_order_acquire) != mine) continue;
        turn_->store(mine + 1, std::memory_order_release);
      }
      time = std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
    }
    return median(times) / (2 * round_trips);
  }

 private:
  std::uint64_t rank_;
  std::atomic<std::uint64_t>* turn_ = nullptr;
};

}  // namespace bench
