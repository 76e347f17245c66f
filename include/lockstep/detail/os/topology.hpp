// Which processors this process may use, and how they are arranged.
#pragma once

#include <sched.h>

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// Linux supports no more.
constexpr int most_cpus = 8192;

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

/// The whole cores that the tightest cgroup above this process grants: at least 1, and `most_cpus` without a quota.
/// `root` stands before /proc and /sys.
LOCKSTEP_DETAIL_COLD inline int quota_cores(const std::string& root = "") {
  long long cores = most_cpus;
  const auto limit = [&](std::string_view quota, std::string_view period) {
    const long long granted = parse_integer(quota).value_or(-1);
    const long long each = parse_integer(period).value_or(0);
    if (granted > 0 && each > 0) cores = std::min(cores, std::max(1LL, granted / each));
  };
  const std::string groups = read_system_file(root + "/proc/self/cgroup");
  for (const std::string_view line : split_text(groups, '\n')) {
    const auto fields = split_text(line, ':');
    if (fields.size() < 3) continue;
    const auto controllers = split_text(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && std::find(controllers.begin(), controllers.end(), "cpu") == controllers.end()) continue;
    // A container may see its own group mounted as the root, so folders on the way can be missing.
    for (std::string path(line.substr(fields[0].size() + fields[1].size() + 2));; path.resize(path.rfind('/'))) {
      const std::string folder = concat(root, "/sys/fs/cgroup", unified ? "" : "/cpu", path);
      if (unified) {
        const std::string setting = read_system_file(folder + "/cpu.max");
        const auto words = split_text(setting, ' ');
        limit(words.front(), words.back());
      } else {
        limit(read_system_file(folder + "/cpu.cfs_quota_us"), read_system_file(folder + "/cpu.cfs_period_us"));
      }
      if (path.find('/') == std::string::npos) break;
    }
  }
  return static_cast<int>(cores);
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
