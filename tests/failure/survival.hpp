// Starts survivor.cpp under lockstep-run --min-ranks.
#pragma once

#include <doctest/doctest.h>

#include <list>
#include <map>
#include <set>

#include "failure/process.hpp"

namespace test {

inline words surviving(int ranks, int least, const words& flags = {}) {
  return lockstep_run(ranks, words{"--min-ranks", concat(least)} + flags + words{program("SURVIVOR")});
}

/// The different results that ranks have printed.
inline std::set<std::string> results_in(const std::string& output) {
  std::set<std::string> results;
  for (std::size_t at = 0; (at = output.find("result ", at)) != std::string::npos; ++at)
    results.insert(output.substr(at, output.find(" on ", at) - at));
  if (occurrences(output, "WRONG") != 0) results.insert("WRONG");
  return results;
}

/// Of one rank without a launcher, and so without a commit.
inline std::set<std::string> undisturbed_results(const std::string& options = "") {
  process alone({program("SURVIVOR")}, {"SURVIVOR_OPTIONS=" + options});
  REQUIRE(alone.finish() == 0);
  REQUIRE(occurrences(alone.output(), "result ") == 1);
  return results_in(alone.output());
}

/// This machine can play several hosts only with UCX.
inline bool plays_hosts() { return std::getenv("SURVIVOR_HAS_UCX") != nullptr; }

/// A launcher for each entry of `ranks`, on loopback.
class played_hosts {
 public:
  played_hosts(const std::vector<int>& ranks, int least, const words& variables, const words& flags = {},
               std::map<std::size_t, words> own_variables = {})
      : ranks_(ranks) {
    for (std::size_t host = 0; host < ranks.size(); ++host) {
      const words place{concat("--nnodes=", ranks.size()), concat("--node-rank=", host), "--master-addr=127.0.0.2",
                        concat("--master-port=", port_.number)};
      launchers_.emplace_back(surviving(ranks[host], least, ranks.size() == 1 ? flags : place + flags),
                              variables + words{"UCX_TLS=tcp", "UCX_NET_DEVICES=lo"} + own_variables[host]);
    }
  }

  std::size_t size() const noexcept { return ranks_.size(); }
  process& operator[](std::size_t host) { return *std::next(launchers_.begin(), static_cast<std::ptrdiff_t>(host)); }

  /// To the launcher and all its ranks, once it has started those.
  void signal_host(std::size_t host, int number) {
    process& launcher = (*this)[host];
    launcher.prints("joined ", ranks_[host]);
    launcher.signal(number);
    for (const pid_t rank : launcher.rank_pids()) {
      const std::string facts = lockstep::detail::read_system_file(concat("/proc/", rank, "/status"));
      if (occurrences(facts, concat("\nPPid:\t", launcher.pid(), "\n")) != 0) ::kill(rank, number);
    }
  }

 private:
  std::vector<int> ranks_;
  free_port port_;
  std::list<process> launchers_;
};

}  // namespace test
