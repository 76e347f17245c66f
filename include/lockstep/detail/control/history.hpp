// The last few calls of a rank, over all of its groups, as an error shows them.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/control/status.hpp"

namespace lockstep::detail {

class call_history {
 public:
  static constexpr std::size_t calls_shown = 3;

  /// Takes a group's new calls, oldest first.
  LOCKSTEP_DETAIL_COLD void add(const std::vector<logged_call>& calls, const std::string& label) {
    for (std::size_t i = calls.size() - std::min(calls.size(), calls_shown); i < calls.size(); ++i) {
      entry_for(calls[i], label);
      if (entries_.size() > calls_shown) entries_.erase(entries_.begin());
    }
  }

  /// Marks calls that hold the rank up. A GPU may be held up in one that its host made long before.
  LOCKSTEP_DETAIL_COLD void mark_waiting(const std::vector<logged_call>& calls, const std::string& label) {
    for (std::size_t i = 0; i < std::min(calls.size(), calls_shown); ++i) entry_for(calls[i], label).waiting = true;
  }

  bool empty() const noexcept { return entries_.empty(); }

  /// One indented line for each call.
  LOCKSTEP_DETAIL_COLD std::string text() const {
    std::string lines = empty() ? " none" : "";
    for (const entry& each : entries_) {
      const std::uint64_t number = each.logged.made.signature.sequence;
      lines += concat("\n    ", number == 0 ? "" : concat("#", number, " "), describe(each.logged.made),
                      in_group(each.label), each.waiting ? "  <- in this call" : "");
    }
    return lines;
  }

 private:
  struct entry {
    logged_call logged;
    std::string label;
    bool waiting = false;
  };

  LOCKSTEP_DETAIL_COLD entry& entry_for(const logged_call& logged, const std::string& label) {
    auto place = entries_.begin();
    while (place != entries_.end() && place->logged.serial < logged.serial) ++place;
    if (place != entries_.end() && place->logged.serial == logged.serial) return *place;
    return *entries_.insert(place, entry{logged, label});
  }

  std::vector<entry> entries_;
};

}  // namespace lockstep::detail
