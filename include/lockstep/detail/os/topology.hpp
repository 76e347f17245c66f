// Which processors this process may use, and how they are arranged.
#pragma once

#include <sched.h>

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/os/cgroup.hpp"

namespace lockstep::detail {

/// An affinity mask large enough for any machine.
class cpu_mask {
 public:
  explicit cpu_mask(const std::vector<int>& cpus = {}) noexcept {
    for (const int cpu : cpus) CPU_SET_S(static_cast<std::size_t>(cpu), sizeof sets_, sets_.data());
  }

  /// Safe between fork and exec.
  bool apply() const noexcept { return ::sched_setaffinity(0, sizeof sets_, sets_.data()) == 0; }

  LOCKSTEP_DETAIL_COLD static std::vector<int> allowed() {
    cpu_mask mask;
    if (::sched_getaffinity(0, sizeof mask.sets_, mask.sets_.data()) != 0) return {0};
    std::vector<int> cpus;
    for (int cpu = 0; cpu < most_cpus; ++cpu) {
      if (CPU_ISSET_S(static_cast<std::size_t>(cpu), sizeof mask.sets_, mask.sets_.data())) cpus.push_back(cpu);
    }
    return cpus;
  }

 private:
  std::array<cpu_set_t, most_cpus / CPU_SETSIZE> sets_{};
};

/// The kernel's "0-3,8". Whatever is not such a list gives nothing.
LOCKSTEP_DETAIL_COLD inline std::vector<int> parse_cpu_list(std::string_view text) {
  std::vector<int> cpus;
  for (const std::string_view range : split_text(text, ',')) {
    const auto ends = split_text(range, '-');
    const auto first = parse_integer(ends.front());
    const auto last = parse_integer(ends.back());
    if (!first || !last || *last >= most_cpus || cpus.size() > most_cpus) return {};
    for (long long cpu = *first; cpu <= *last; ++cpu) cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

struct processor {
  int node = 0;  ///< NUMA.
  int core = 0;  ///< The lowest id among its hyperthreads.
  int id = 0;

  bool operator<(const processor& other) const noexcept {
    return node != other.node ? node < other.node : core != other.core ? core < other.core : id < other.id;
  }
};

LOCKSTEP_DETAIL_COLD inline std::vector<processor> read_topology(const std::vector<int>& cpus,
                                                                 const std::string& root = "") {
  const auto list_in = [&](const std::string& file) {
    return parse_cpu_list(read_system_file(concat(root, "/sys/devices/system/", file)));
  };
  std::vector<processor> found;
  for (const int cpu : cpus) {
    const auto siblings = list_in(concat("cpu/cpu", cpu, "/topology/thread_siblings_list"));
    found.push_back({0, siblings.empty() ? cpu : siblings.front(), cpu});
  }
  for (const int node : list_in("node/online")) {
    const auto members = list_in(concat("node/node", node, "/cpulist"));
    for (processor& p : found) {
      if (std::binary_search(members.begin(), members.end(), p.id)) p.node = node;
    }
  }
  return found;
}

inline int count_cores() { return std::min(static_cast<int>(cpu_mask::allowed().size()), quota_cores()); }

}  // namespace lockstep::detail
