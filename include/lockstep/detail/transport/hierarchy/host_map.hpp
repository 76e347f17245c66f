// Which members of a group share a host, and which of them talk to which on the other hosts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

#include "lockstep/detail/base/attributes.hpp"

namespace lockstep::detail {

/// Hosts are in the order of their first members. The first member of every host forms a lane, the second another, and
/// so on, for as many as the smallest host has. Data crosses between hosts only within a lane.
class host_map {
 public:
  /// `keys[member]` is equal for the members of one host.
  LOCKSTEP_DETAIL_COLD host_map(const std::vector<std::uint64_t>& keys, int own) : local_ranks_(keys.size(), -1) {
    std::map<std::uint64_t, std::size_t> host_of;
    for (std::size_t member = 0; member < keys.size(); ++member) {
      const std::size_t host = host_of.emplace(keys[member], hosts_.size()).first->second;
      if (host == hosts_.size()) hosts_.emplace_back();
      hosts_[host].push_back(static_cast<int>(member));
    }
    own_host_ = host_of.at(keys[static_cast<std::size_t>(own)]);
    for (std::size_t index = 0; index < local().size(); ++index)
      local_ranks_[static_cast<std::size_t>(local()[index])] = static_cast<int>(index);
    lanes_ = keys.size();
    for (const std::vector<int>& members : hosts_) lanes_ = std::min(lanes_, members.size());
  }

  std::size_t hosts() const noexcept { return hosts_.size(); }
  std::size_t lanes() const noexcept { return lanes_; }
  std::size_t own_host() const noexcept { return own_host_; }

  /// The members of the host that comes `distance` after this one, counting in a circle.
  const std::vector<int>& ahead(std::size_t distance) const noexcept {
    return hosts_[(own_host_ + distance) % hosts()];
  }
  const std::vector<int>& behind(std::size_t distance) const noexcept { return ahead(hosts() - distance); }
  const std::vector<int>& local() const noexcept { return ahead(0); }

  /// A member's index in `local()`, or -1 if it is on another host.
  int local_rank(int member) const noexcept { return local_ranks_[static_cast<std::size_t>(member)]; }

 private:
  std::vector<std::vector<int>> hosts_;
  std::vector<int> local_ranks_;
  std::size_t own_host_ = 0;
  std::size_t lanes_ = 0;
};

}  // namespace lockstep::detail
