// The records of all groups in which one rank has timed steps. They outlive their groups, for the report at the end.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "lockstep/detail/base/data_waits.hpp"
#include "lockstep/detail/trace/group_record.hpp"

namespace lockstep::detail {

using record_list = std::list<std::shared_ptr<group_record>>;

/// Thread-safe. A wait for data counts in every record whose steps the waiting thread makes.
class recorder final : public data_wait_listener {
 public:
  /// Beyond this many, the oldest record whose group is gone makes room.
  static constexpr std::size_t most_records = 64;

  LOCKSTEP_DETAIL_COLD void keep(std::shared_ptr<group_record> record) {
    const std::lock_guard lock(mutex_);
    auto unused = records_.begin();
    while (unused != records_.end() && unused->use_count() > 1) ++unused;
    if (records_.size() >= most_records && unused != records_.end()) records_.erase(unused);
    records_.push_back(std::move(record));
  }

  LOCKSTEP_DETAIL_COLD record_list records() const {
    const std::lock_guard lock(mutex_);
    return records_;
  }

  /// Nothing while a wait for data is being marked, which may block in the driver.
  LOCKSTEP_DETAIL_COLD std::optional<record_list> records_at_a_glance() const {
    const std::unique_lock lock = try_briefly(mutex_);
    if (!lock) return std::nullopt;
    return records_;
  }

  /// The record that is timing a step of the calling thread on this kind of device, or null.
  std::shared_ptr<group_record> timing_this_thread(memory_kind device) const noexcept {
    const std::lock_guard lock(mutex_);
    for (const auto& record : records_) {
      if (record->timer().times_this_thread() && record->device() == device) return record;
    }
    return nullptr;
  }

  void begin(const data_wait& wait) noexcept override {
    const std::lock_guard lock(mutex_);
    for (const auto& record : records_) record->timer().begin_data_wait(wait);
  }

  void end(const data_wait& wait) noexcept override {
    const std::lock_guard lock(mutex_);
    for (const auto& record : records_) record->timer().end_data_wait(wait);
  }

 private:
  mutable std::mutex mutex_;
  record_list records_;
  /// The report's thread may hold the lock at a fork.
  fork_hook on_fork_{[this] { renew(mutex_); }};
};

}  // namespace lockstep::detail
