// What a rank's samplers have been asked for, so that a step can tell if they do not fit it or differ between ranks.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace lockstep::detail {

/// All that decides which samples an epoch deals out, besides the number of ranks.
enum class epoch_fact : std::uint8_t { samples, batch, seed, settings, table, epoch, consumed };
inline constexpr std::size_t epoch_facts = 7;

struct epoch_description {
  std::array<std::uint64_t, epoch_facts> facts{};

  std::uint64_t& operator[](epoch_fact which) noexcept { return facts[static_cast<std::size_t>(which)]; }
};

/// The latest epoch of its kind that was begun, and how many were.
struct begun_epochs {
  std::uint64_t count = 0;
  epoch_description latest;
};

/// A job has one, and so has each smaller group. Thread-safe.
class sampler_record {
 public:
  /// A sampler was made that deals to this many ranks.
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

  /// The size of the first sampler that deals to more than one rank, and not to `ranks`; else 0.
  int first_other_than(int ranks) const noexcept {
    for (const std::atomic<int>& size : sizes_) {
      if (const int found = size.load(std::memory_order_relaxed); found > 1 && found != ranks) return found;
    }
    return 0;
  }

  /// Shuffled epochs are kept apart from the others, so that one for validation does not hide the one for training.
  void begin_epoch(bool is_shuffled, const epoch_description& begun) noexcept {
    lock();
    begun_epochs& kind = epochs_[is_shuffled ? 0 : 1];
    kind = {kind.count + 1, begun};
    unlock();
  }

  std::array<begun_epochs, 2> epochs() noexcept {
    lock();
    const std::array<begun_epochs, 2> copy = epochs_;
    unlock();
    return copy;
  }

 private:
  // It is held for one short copy, and <mutex> would slow the compilation of every file that has a sampler.
  void lock() noexcept {
    while (is_locked_.exchange(true, std::memory_order_acquire)) continue;
  }
  void unlock() noexcept { is_locked_.store(false, std::memory_order_release); }

  std::array<std::atomic<int>, 16> sizes_{};  // distinct, then zeros
  std::atomic<bool> is_locked_{false};
  std::array<begun_epochs, 2> epochs_{};
};

/// A job and a communicator have overloads, which argument-dependent lookup finds. Other types keep no such record.
template <class World>
std::shared_ptr<sampler_record> sampler_record_of(const World& /*world*/) noexcept {
  return nullptr;
}

}  // namespace lockstep::detail
