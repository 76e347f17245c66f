// The bounded record of one rank's calls. Communicators write it; the monitor's thread reads it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "lockstep/detail/control/call.hpp"

namespace lockstep::detail {

struct logged_call {
  call made;
  std::uint64_t serial = 0;        ///< From 1, over all of this rank's calls, send and receive included.
  std::uint64_t running_hash = 0;  ///< Of every collective up to and including this one.
};

/// Thread-safe. It reads no clock: the monitor times a wait by seeing the same call in it twice.
class call_log {
 public:
  static constexpr std::size_t capacity = 1024;

  /// Numbers a collective, records the call, and marks this rank as waiting in it.
  std::uint64_t enter(call& made) {
    const std::lock_guard lock(mutex_);
    if (is_collective(made.signature.kind)) {
      made.signature.sequence = ++collectives_;
      running_hash_ = fold_signature(running_hash_, made.signature);
    }
    waiting_in_ = ++calls_;
    ring_[calls_ % capacity] = {made, calls_, running_hash_};
    return calls_;
  }

  /// The host is no longer in the call that it entered last.
  void leave() {
    const std::lock_guard lock(mutex_);
    waiting_in_ = 0;
  }

  /// For a transport that returns before its work is done: the oldest call that has not completed.
  void set_in_flight(const std::optional<logged_call>& oldest) {
    const std::lock_guard lock(mutex_);
    in_flight_ = oldest;
  }

  /// The call that holds this rank up, on its device or on the host.
  std::optional<logged_call> waiting_in() const {
    const std::lock_guard lock(mutex_);
    if (in_flight_ || waiting_in_ == 0) return in_flight_;
    return ring_[waiting_in_ % capacity];
  }

  /// The latest call, or one with serial 0.
  logged_call last() const {
    const std::lock_guard lock(mutex_);
    return ring_[calls_ % capacity];
  }

  /// How many collectives this rank has entered.
  std::uint64_t collectives() const {
    const std::lock_guard lock(mutex_);
    return collectives_;
  }

  /// Up to `most` of the latest calls whose serial is above `after`, oldest first.
  std::vector<logged_call> recent(std::size_t most, std::uint64_t after = 0) const {
    const std::lock_guard lock(mutex_);
    const auto count = std::min<std::uint64_t>({most, capacity, calls_ - std::min(after, calls_)});
    std::vector<logged_call> calls;
    calls.reserve(count);
    for (std::uint64_t serial = calls_ - count + 1; serial <= calls_; ++serial)
      calls.push_back(ring_[serial % capacity]);
    return calls;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<logged_call> ring_ = std::vector<logged_call>(capacity);
  std::uint64_t calls_ = 0;
  std::uint64_t collectives_ = 0;
  std::uint64_t running_hash_ = 0;
  std::uint64_t waiting_in_ = 0;
  std::optional<logged_call> in_flight_;
};

}  // namespace lockstep::detail
