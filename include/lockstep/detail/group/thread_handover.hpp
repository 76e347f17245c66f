// How ranks that are threads of one process pass an object to each other.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

namespace lockstep::detail {

/// All the job's ranks own it, so an offer outlives the rank that made it, and what a failure leaves goes with the job.
class thread_handover {
 public:
  void offer(std::uint64_t group_id, std::shared_ptr<void> object, int takers) {
    const std::lock_guard lock(mutex_);
    offers_[group_id] = {std::move(object), takers};
  }

  /// The last taker ends the offer.
  std::shared_ptr<void> take(std::uint64_t group_id) {
    const std::lock_guard lock(mutex_);
    open_offer& found = offers_.at(group_id);
    std::shared_ptr<void> object = found.object;
    if (--found.takers == 0) offers_.erase(group_id);
    return object;
  }

 private:
  struct open_offer {
    std::shared_ptr<void> object;
    int takers = 0;
  };

  std::mutex mutex_;
  std::map<std::uint64_t, open_offer> offers_;
};

}  // namespace lockstep::detail
