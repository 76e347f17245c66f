// The objects that a rank owns, and the count of their handles.
//
// The count is generational, as Goldberg described it in 1989. A handle that is sent on is one generation younger than
// the one it was copied from, and the owner hears nothing of that. When a handle goes, the owner takes one from its
// generation, and adds the copies that were made of it to the next. All counts are 0 only once every handle has gone,
// in whatever order that news arrives.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <typeindex>
#include <utility>

#include "lockstep/detail/remote/endpoint.hpp"
#include "lockstep/detail/remote/frame.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe. It destroys no object while it is locked.
class object_table {
 public:
  /// Counts one more handle of generation 0. An object that is here already keeps its number.
  std::uint64_t add(owned_object object) {
    const std::lock_guard lock(mutex_);
    const auto [known, is_new] = numbers_.try_emplace(identity_of(object), last_ + 1);
    if (is_new) entries_.emplace(++last_, entry{std::move(object), {}});
    change(entries_.at(known->second).handles, 0, 1);
    return known->second;
  }

  /// Empty if there is none.
  owned_object find(std::uint64_t object) const {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(object);
    return found == entries_.end() ? owned_object{} : found->second.object;
  }

  /// Gives the object if that was its last handle.
  std::shared_ptr<void> release(const release_record& gone) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(gone.object);
    if (found == entries_.end()) return nullptr;
    counts& ledger = found->second.handles;
    change(ledger, gone.generation, UINT64_MAX);
    change(ledger, gone.generation + 1, gone.copies);
    if (!ledger.empty()) return nullptr;
    numbers_.erase(identity_of(found->second.object));
    std::shared_ptr<void> last = std::move(found->second.object.value);
    entries_.erase(found);
    return last;
  }

  /// The newest goes first, since it may borrow from an older one.
  void clear() noexcept {
    std::unique_lock lock(mutex_);
    std::map<std::uint64_t, entry> all = std::exchange(entries_, {});
    numbers_.clear();
    lock.unlock();
    while (!all.empty()) all.erase(std::prev(all.end()));
  }

 private:
  /// By generation, modulo 2^64, and without the zeros.
  using counts = std::map<std::uint64_t, std::uint64_t>;

  struct entry {
    owned_object object;
    counts handles;
  };

  /// An object and its first member have one address.
  using identity = std::pair<const void*, std::type_index>;

  static identity identity_of(const owned_object& object) noexcept { return {object.value.get(), *object.type}; }

  static void change(counts& ledger, std::uint64_t generation, std::uint64_t by) {
    if (by == 0) return;
    std::uint64_t& count = ledger[generation];
    count += by;
    if (count == 0) ledger.erase(generation);
  }

  mutable std::mutex mutex_;
  std::map<std::uint64_t, entry> entries_;
  std::map<identity, std::uint64_t> numbers_;
  std::uint64_t last_ = 0;
};

}  // namespace lockstep::detail::rpc
