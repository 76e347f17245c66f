// Has the ranks of one machine play several hosts.
#pragma once

#include <string>

#include "support/internals.hpp"

namespace test {

/// Before `connect`. Rank r is on the host of letter r, counting round again at the end: "aab" gives a host of ranks
/// 0 and 1, and one of rank 2.
inline void play_hosts(lockstep::job& job, const std::string& letters) {
  namespace detail = lockstep::detail;
  detail::membership& own = detail::access::state(job)->membership();
  const auto host_of = [&](int rank) { return letters[static_cast<std::size_t>(rank) % letters.size()]; };
  detail::rank_assignment given;
  given.host = static_cast<unsigned char>(host_of(own.rank()));
  given.host_cores = own.host_cores();
  given.cores = own.oversubscribed() ? 0 : own.cores();
  given.local_size = 0;
  std::string seen;
  for (int rank = 0; rank < own.size(); ++rank) {
    if (seen.find(host_of(rank)) == std::string::npos) seen += host_of(rank);
    if (host_of(rank) != host_of(own.rank())) continue;
    ++given.local_size;
    given.local_rank += rank < own.rank() ? 1 : 0;
  }
  given.hosts = static_cast<int>(seen.size());
  detail::launch_environment launch = own.launch();
  launch.local_rank = given.local_rank;
  launch.local_size = given.local_size;
  own = detail::membership(launch, own.ranks_are_threads());
  own.assign(given);
}

}  // namespace test
