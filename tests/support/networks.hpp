// Lets a test program run its suites across hosts that its ranks only play. The bodies are compiled once, in
// networks.cpp.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "lockstep/host.hpp"

namespace test {

/// Bytes sent, by the job ranks of the sender and the receiver.
using traffic = std::map<std::pair<int, int>, std::size_t>;

/// Runs a job of threads on a network in memory. `hosts` is as for `play_hosts`. Rethrows the first failure.
traffic on_played_hosts(int ranks, const std::string& hosts,
                        const std::function<void(lockstep::host::communicator&)>& body);

/// The same connection as `ucx::connect` gives, in the type that the suites are compiled for.
lockstep::host::communicator connect_through_ucx(lockstep::job& job, const std::string& hosts);

}  // namespace test
