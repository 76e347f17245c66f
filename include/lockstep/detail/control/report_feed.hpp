// What the control plane does for the live report. Neither the coordinator nor a monitor ever waits for it.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/control/fault.hpp"
#include "lockstep/detail/control/standstill.hpp"

namespace lockstep::detail {

/// Since 1970. Unlike the monotonic clock, it goes on while the machine is suspended.
inline double wall_seconds() noexcept {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// On rank 0: where the coordinator leaves what it hears for the thread that writes the report. Thread-safe.
class report_feed {
 public:
  report_feed(std::uint64_t run, int ranks) : run_(run), records_(static_cast<std::size_t>(ranks)) {}

  /// Tells this job's report from any other's.
  std::uint64_t run() const noexcept { return run_; }

  void ask_for_news() noexcept { is_asked_ = true; }
  bool take_request() noexcept { return is_asked_.exchange(false); }

  /// At this `wall_seconds` the job had not failed.
  void vouch(double time) noexcept { vouched_at_ = time; }
  double vouched_at() const noexcept { return vouched_at_; }

  void put_records(std::size_t rank, std::string bytes) {
    const std::lock_guard lock(mutex_);
    records_[rank].swap(bytes);
  }

  /// Moves those that have come since the last call into `latest`, which has a place for each rank.
  void take_records(std::vector<std::string>& latest) {
    const std::lock_guard lock(mutex_);
    for (std::size_t rank = 0; rank < records_.size(); ++rank) {
      if (!records_[rank].empty()) latest[rank] = std::exchange(records_[rank], {});
    }
  }

  void put_standstill(standstill found) {
    const std::lock_guard lock(mutex_);
    std::swap(standstill_, found);
  }

  standstill last_standstill() const {
    const std::lock_guard lock(mutex_);
    return standstill_;
  }

 private:
  const std::uint64_t run_;
  std::atomic<bool> is_asked_{false};
  std::atomic<double> vouched_at_{0};
  mutable std::mutex mutex_;
  std::vector<std::string> records_;
  standstill standstill_;
};

/// A rank's part in the report. The monitor calls the first five with its lock held, so they must not block.
class report_agent {
 public:
  virtual ~report_agent() = default;

  /// Null but on a rank 0 that writes a report.
  virtual std::shared_ptr<report_feed> feed() const noexcept = 0;
  /// Rank 0 asks for this rank's records. Nothing while a step is changing them.
  virtual std::optional<std::string> records_for(std::uint64_t run) = 0;
  /// Whether this rank writes in place of a rank 0 that is silent or dead.
  virtual bool stands_in() const noexcept = 0;
  /// Then at every tick while rank 0 is silent, with what this rank knows by itself.
  virtual void note_silent_coordinator(const standstill& own) = 0;
  /// The first stands.
  virtual void note_failure(const fault& cause, bool has_lost_coordinator) noexcept = 0;

  /// What goes to rank 0 with this rank's notice that it is leaving. `status` is what its body returned.
  virtual std::string last_records(int status) = 0;
  /// Once the rank has left, or could not join. It waits for the files, but not for ever.
  virtual void conclude() noexcept = 0;
};

}  // namespace lockstep::detail
