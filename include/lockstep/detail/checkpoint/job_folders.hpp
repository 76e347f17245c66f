// What all checkpoint objects of a rank share until it leaves the job: its locks, and its saves in the background.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/background_save.hpp"
#include "lockstep/detail/checkpoint/succession.hpp"
#include "lockstep/detail/group/job_runtime.hpp"

namespace lockstep::detail {

/// Thread-safe.
class job_folders {
 public:
  explicit job_folders(succession place) : place_(place) {}

  static succession place_of(const job_runtime& job) noexcept {
    const survivor* const survival = job.survival();
    return survival == nullptr ? succession()
                               : succession{survival->place().facts.launch, survival->place().facts.number};
  }

  static std::shared_ptr<job_folders> of(job_runtime& job) {
    auto found = job.shared<job_folders>("checkpoint folders", place_of(job));
    if (!found->is_kept_.exchange(true)) {
      job.exit_hooks().keep(found);
      // A checkpoint object may outlive the job, and then its destructor would wait too late.
      job.exit_hooks().before_leaving([found, &watcher = job.monitor()] {
        for (const auto& save : found->pending_saves()) save->finish_or_fail(watcher);
      });
    }
    return found;
  }

  /// What this rank writes in its lock files.
  const std::string& own_name() const noexcept { return own_name_; }

  /// Another rank of this job holds a lock under this name.
  void note_holder(const std::string& name) {
    const std::lock_guard guard(mutex_);
    holders_.insert(name);
  }
  bool is_of_this_job(const std::string& holder) const {
    const std::lock_guard guard(mutex_);
    return holder == own_name_ || holders_.count(holder) != 0;
  }

  bool holds(const std::string& folder) {
    const std::lock_guard guard(mutex_);
    for (auto each = locks_.begin(); each != locks_.end(); ++each) {
      if (!each->is_of(folder)) continue;
      locks_.splice(locks_.begin(), locks_, each);
      return true;
    }
    return false;
  }

  void keep(folder_lock lock) {
    const std::lock_guard guard(mutex_);
    locks_.push_front(std::move(lock));
    if (locks_.size() > most_locks) locks_.pop_back();
  }

  /// The save is pending for as long as its checkpoint object owns it.
  void add(const std::shared_ptr<background_save>& save) {
    const std::lock_guard guard(mutex_);
    saves_.remove_if([](const std::weak_ptr<background_save>& old) { return old.expired(); });
    saves_.emplace_back(save);
  }

  /// Waits for this rank's saves to a folder, through whichever object. Each object reports its own failure.
  void finish_saves_to(const std::string& place) const {
    for (const auto& save : pending_saves()) {
      if (save->place() == place) save->finish();
    }
  }

 private:
  std::vector<std::shared_ptr<background_save>> pending_saves() const {
    const std::lock_guard guard(mutex_);
    std::vector<std::shared_ptr<background_save>> pending;
    for (const std::weak_ptr<background_save>& each : saves_) {
      if (auto save = each.lock()) pending.push_back(std::move(save));
    }
    return pending;
  }

  /// Each takes a descriptor, and a program may save to a new folder each time.
  static constexpr std::size_t most_locks = 32;

  const succession place_;
  const std::string own_name_ =
      concat("process ", ::getpid(), " on ", this_host_name(), "\n", random_word(), "\n", place_.line());
  std::atomic<bool> is_kept_{false};
  mutable std::mutex mutex_;
  std::list<folder_lock> locks_;  // the last used first
  std::set<std::string> holders_;
  std::list<std::weak_ptr<background_save>> saves_;
};

}  // namespace lockstep::detail
