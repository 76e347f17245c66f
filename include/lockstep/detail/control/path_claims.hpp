// Notices two groups that save to one file or folder, and would overwrite each other.
#pragma once

#include <algorithm>
#include <list>
#include <string>
#include <vector>

#include "lockstep/detail/base/sort.hpp"
#include "lockstep/detail/control/wire.hpp"

namespace lockstep::detail {

/// It borrows its texts.
struct path_claim {
  std::string_view path;
  std::string_view host;
  std::string_view group_label;
  std::vector<int> ranks;
  bool is_fatal = false;

  LOCKSTEP_DETAIL_COLD std::string encode() const {
    return wire_writer().put_text(path).put_text(host).put_text(group_label).put_list(ranks).put(is_fatal).bytes();
  }

  LOCKSTEP_DETAIL_COLD static path_claim decode(std::string_view bytes) {
    wire_reader in(bytes);
    return {in.get_text(), in.get_text(), in.get_text(), in.get_list<int>(), in.get<bool>()};
  }
};

class path_claims {
 public:
  /// Returns a warning, or throws if the conflict is fatal. On different hosts one path may well be two folders.
  LOCKSTEP_DETAIL_COLD std::string add(const std::string& bytes) {
    if (std::find(known_.begin(), known_.end(), bytes) != known_.end()) return {};
    const path_claim added = path_claim::decode(bytes);
    if (known_.size() == most_claims) known_.pop_front();
    known_.emplace_back(std::string_view(bytes));
    std::vector<int> ranks = added.ranks;
    sort_for_set_up(ranks);
    const auto is_shared = [&](int rank) { return std::binary_search(ranks.begin(), ranks.end(), rank); };
    for (const std::string& each : known_) {
      if (wire_reader(each).get_text() != added.path) continue;
      const path_claim earlier = path_claim::decode(each);
      if (std::any_of(earlier.ranks.begin(), earlier.ranks.end(), is_shared)) continue;
      const std::string text = concat(earlier.group_label, " and ", added.group_label, " both save to ", added.path,
                                      "; give each group its own, such as with its colour in the name");
      if (added.is_fatal && added.host == earlier.host) throw error(error_kind::usage, text);
      return "warning: " + text;
    }
    return {};
  }

 private:
  static constexpr std::size_t most_claims = 1024;

  std::list<std::string> known_;
};

}  // namespace lockstep::detail
