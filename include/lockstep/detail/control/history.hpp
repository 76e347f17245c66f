// The last few calls of a rank, over all of its groups, as an error shows them.
#pragma once

#include <algorithm>
#include <array>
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
      keep({calls[i], label}, calls_shown);
    }
  }

  /// Marks calls that hold the rank up. A GPU may be held up in one that its host made long before.
  LOCKSTEP_DETAIL_COLD void mark_waiting(const std::vector<logged_call>& calls, const std::string& label) {
    for (std::size_t i = 0; i < std::min(calls.size(), calls_shown); ++i)
      keep({calls[i], label, true}, entries_.size());
  }

  bool empty() const noexcept { return entries_[0].logged.serial == 0; }

  /// One indented line for each call.
  LOCKSTEP_DETAIL_COLD std::string text() const {
    std::string lines = empty() ? " none" : "";
    for (std::size_t i = entries_.size(); i-- > 0;) {
      const entry& each = entries_[i];
      if (each.logged.serial == 0) continue;
      const std::uint64_t number = is_numbered(each.logged.made.signature.kind) ? each.logged.number : 0;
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

  /// Sorts it into the first `room` entries, from which the oldest may drop out.
  LOCKSTEP_DETAIL_COLD void keep(entry added, std::size_t room) {
    for (std::size_t i = 0; i < room; ++i) {
      const bool replaces = entries_[i].logged.serial == added.logged.serial;
      if (entries_[i].logged.serial <= added.logged.serial) std::swap(entries_[i], added);
      if (replaces) return;
    }
  }

  std::array<entry, 2 * calls_shown> entries_;  // the latest first
};

}  // namespace lockstep::detail
