// Which memory holds one rank's part of a model, so that a checkpoint can refuse to take it for the whole.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <utility>

#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail {

/// While it lives, the memory for which `holds` is true is known to differ between the members of a group.
class dealt_memory {
 public:
  /// Borrows `members`.
  LOCKSTEP_DETAIL_COLD dealt_memory(const group& members, std::function<bool(const void*)> holds)
      : members_(members), holds_(std::move(holds)), all_(registry_of(members)) {
    const std::lock_guard lock(all_->mutex);
    all_->entries.push_back(this);
  }
  dealt_memory(const dealt_memory&) = delete;
  dealt_memory& operator=(const dealt_memory&) = delete;

  ~dealt_memory() {
    const std::lock_guard lock(all_->mutex);
    all_->entries.remove(this);
  }

  /// Whether `data` is in a model of which another member of `savers` has another part.
  LOCKSTEP_DETAIL_COLD static bool is_part(const void* data, const group& savers) {
    const std::shared_ptr<registry> all = registry_of(savers);
    const std::lock_guard lock(all->mutex);
    for (const dealt_memory* each : all->entries) {
      const group& members = each->members_;
      const int next = members.job_rank((members.rank() + 1) % members.size()).value();
      if (members.size() > 1 && savers.has_member(next) && each->holds_(data)) return true;
    }
    return false;
  }

 private:
  struct registry {
    std::mutex mutex;
    std::list<const dealt_memory*> entries;
  };

  static std::shared_ptr<registry> registry_of(const group& members) {
    return members.job().shared<registry>("dealt memory");
  }

  const group& members_;
  std::function<bool(const void*)> holds_;
  std::shared_ptr<registry> all_;
};

}  // namespace lockstep::detail
