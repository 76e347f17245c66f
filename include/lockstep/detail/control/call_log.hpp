// The bounded record of one rank's calls in one group. The group writes it; the monitor's thread reads it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/span.hpp"
#include "lockstep/detail/control/status.hpp"
#include "lockstep/detail/os/threads.hpp"

namespace lockstep::detail {

/// Thread-safe. It reads no clock: the coordinator times a wait by seeing the same call in it twice.
class call_log {
 public:
  static constexpr std::size_t capacity = 1024;

  /// `serials` counts the rank's calls in all of its groups.
  call_log(const group_identity& identity, std::string label, std::atomic<std::uint64_t>& serials)
      : identity_(identity), label_(std::move(label)), serials_(serials) {}

  const group_identity& identity() const noexcept { return identity_; }
  /// As in `group_status`.
  const std::string& label() const noexcept { return label_; }

  /// While no call is under way. Gives the number of the first of these units. The names are the monitor's.
  LOCKSTEP_DETAIL_COLD std::size_t add_units(const std::vector<const char*>& names) {
    units_.insert(units_.end(), names.begin(), names.end());
    return units_.size() - names.size();
  }

  /// Null unless the call is about a unit.
  const char* unit_name(const call_signature& made) const noexcept {
    return made.is_about_unit() && made.unit() < units_.size() ? units_[made.unit()] : nullptr;
  }

  /// Numbers and records one collective, or sends and receives that are posted together. The calling thread then
  /// counts as waiting in them. Returns false if another thread is still in a call.
  bool enter(span<call> together) {
    const std::lock_guard lock(mutex_);
    // Not one atomic addition, which would show in a small all-reduce: across groups, serials only order a listing.
    const std::uint64_t first = std::max(serials_.load(std::memory_order_relaxed), ring_[calls_ % capacity].serial) + 1;
    serials_.store(first + together.size() - 1, std::memory_order_relaxed);
    for (std::size_t i = 0; i < together.size(); ++i) {
      call& made = together[i];
      std::uint64_t message_number = 0;
      if (is_collective(made.signature.kind)) {
        made.signature.sequence = ++collectives_;
        numbered_ += is_numbered(made.signature.kind) ? 1U : 0U;
        running_hash_ = fold_signature(running_hash_, made.signature);
      } else {
        messages_.resize(2 * static_cast<std::size_t>(identity_.size));
        message_number = ++count_of(made, messages_);
      }
      ring_[++calls_ % capacity] = {made, first + i, first, running_hash_, collectives_, numbered_, message_number};
    }
    has_news_ = true;
    const int earlier = std::exchange(waiting_thread_, this_thread_id());
    return earlier == 0 || earlier == waiting_thread_;
  }

  /// The host is no longer in the calls that it entered last.
  void leave() noexcept {
    const std::lock_guard lock(mutex_);
    waiting_thread_ = 0;
    has_news_ = true;
  }

  /// For a transport that returns before its work is done: the oldest call that `gpu` has not completed.
  /// It is `held_back` while an older call of another group keeps it from starting.
  void set_in_flight(int gpu, const std::optional<logged_call>& oldest, bool held_back = false) noexcept {
    const std::lock_guard lock(mutex_);
    has_news_ = has_news_ || in_flight_ || oldest || gpu != gpu_;
    gpu_ = gpu;
    in_flight_ = oldest;
    held_back_ = held_back;
  }

  /// The group is gone, and will make no further call.
  void close() noexcept {
    const std::lock_guard lock(mutex_);
    closed_ = has_news_ = true;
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

  /// The state now, with the calls since the last report. Nothing if there is no change.
  LOCKSTEP_DETAIL_COLD std::optional<group_status> report() {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(has_news_, false)) return std::nullopt;
    std::vector<std::uint64_t> started = messages_;
    group_status status = status_with_last(calls_ - std::exchange(reported_, calls_), started);
    reported_messages_.resize(started.size());
    for (std::size_t index = 0; index < started.size(); ++index) {
      if (started[index] != reported_messages_[index]) status.messages.push_back({index, started[index]});
    }
    reported_messages_.swap(started);
    if (!std::exchange(has_reported_label_, true)) status.label = label_;
    return status;
  }

  /// The state now, with up to `most` of the latest calls, and without the counts of messages.
  LOCKSTEP_DETAIL_COLD group_status peek(std::size_t most) const {
    const std::lock_guard lock(mutex_);
    std::vector<std::uint64_t> started = messages_;
    return status_with_last(most, started);
  }

 private:
  /// Takes the messages that have not started out of `counts`.
  LOCKSTEP_DETAIL_COLD group_status status_with_last(std::uint64_t most, std::vector<std::uint64_t>& counts) const {
    group_status status;
    status.identity = identity_;
    status.closed = closed_;
    for (std::uint64_t at = calls_ - std::min<std::uint64_t>({most, capacity, calls_}); at < calls_;) {
      status.calls.push_back(ring_[++at % capacity]);
    }
    member_progress& progress = status.progress;
    progress.collectives = progress.started_collectives = collectives_;
    progress.numbered_collectives = numbered_;
    progress.gpu = gpu_;
    if (in_flight_) {
      rewind_to(*in_flight_, held_back_, progress, counts);
    } else if (waiting_thread_ != 0) {
      progress.waiting_thread = waiting_thread_;
      rewind_to(ring_[calls_ % capacity], false, progress, counts);
    }
    return status;
  }

  /// Finds the calls that were posted with `current`, and takes those that have not started out of the counts.
  LOCKSTEP_DETAIL_COLD void rewind_to(const logged_call& current, bool held_back, member_progress& progress,
                                      std::vector<std::uint64_t>& counts) const {
    for (std::uint64_t at = calls_; at > 0 && calls_ - at < capacity; --at) {
      const logged_call& each = ring_[at % capacity];
      if (each.batch < current.batch) break;
      if (each.batch == current.batch && !held_back) {
        progress.waiting.push_back(each);
      } else if (each.message_number != 0) {
        --count_of(each.made, counts);
      }
    }
    if (progress.waiting.empty() && !held_back) progress.waiting.push_back(current);  // It has left the ring.
    std::reverse(progress.waiting.begin(), progress.waiting.end());
    progress.started_collectives = current.collectives - (held_back && current.message_number == 0 ? 1 : 0);
  }

  static std::uint64_t& count_of(const call& message, std::vector<std::uint64_t>& counts) noexcept {
    return counts[message_count_index(static_cast<std::size_t>(message.root),
                                      message.signature.kind == operation::send)];
  }

  const group_identity identity_;
  const std::string label_;
  std::vector<const char*> units_;
  std::atomic<std::uint64_t>& serials_;

  mutable std::mutex mutex_;
  std::vector<logged_call> ring_ = std::vector<logged_call>(capacity);
  std::uint64_t calls_ = 0;
  std::uint64_t collectives_ = 0;
  std::uint64_t numbered_ = 0;
  std::uint64_t running_hash_ = 0;
  std::vector<std::uint64_t> messages_;  // by `message_count_index`; empty before the first
  std::vector<std::uint64_t> reported_messages_;
  int waiting_thread_ = 0;
  int gpu_ = -1;
  std::optional<logged_call> in_flight_;
  bool held_back_ = false;
  bool closed_ = false;
  std::uint64_t reported_ = 0;
  bool has_news_ = true;
  bool has_reported_label_ = false;
};

}  // namespace lockstep::detail
