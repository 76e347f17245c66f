// The processors and the memory that this process's cgroups grant, in either version. `root` stands before /proc and
// /sys.
#pragma once

#include <algorithm>
#include <climits>
#include <string>
#include <vector>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// Linux supports no more.
constexpr int most_cpus = 8192;

/// Of the groups above this process. A container may see its own group mounted as the root, so some can be missing.
LOCKSTEP_DETAIL_COLD inline std::vector<std::string> cgroup_folders(std::string_view controller,
                                                                    const std::string& root) {
  std::vector<std::string> folders;
  const std::string groups = read_system_file(root + "/proc/self/cgroup");
  for (const std::string_view line : split_text(groups, '\n')) {
    const auto fields = split_text(line, ':');
    if (fields.size() < 3) continue;
    const auto controllers = split_text(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && std::find(controllers.begin(), controllers.end(), controller) == controllers.end()) continue;
    for (std::string path(line.substr(fields[0].size() + fields[1].size() + 2));; path.resize(path.rfind('/'))) {
      folders.push_back(concat(root, "/sys/fs/cgroup", unified ? "" : concat("/", controller), path));
      if (path.find('/') == std::string::npos) break;
    }
  }
  return folders;
}

/// The whole cores that the tightest cgroup above this process grants: at least 1, and `most_cpus` without a quota.
LOCKSTEP_DETAIL_COLD inline int quota_cores(const std::string& root = "") {
  long long cores = most_cpus;
  const auto limit = [&](std::string_view quota, std::string_view period) {
    const long long granted = parse_integer(quota).value_or(-1);
    const long long each = parse_integer(period).value_or(0);
    if (granted > 0 && each > 0) cores = std::min(cores, std::max(1LL, granted / each));
  };
  for (const std::string& folder : cgroup_folders("cpu", root)) {
    const std::string setting = read_system_file(folder + "/cpu.max");
    const auto words = split_text(setting, ' ');
    limit(words.front(), words.back());
    limit(read_system_file(folder + "/cpu.cfs_quota_us"), read_system_file(folder + "/cpu.cfs_period_us"));
  }
  return static_cast<int>(cores);
}

/// The number on the line "key   number ..." of a table such as /proc/meminfo, or 0.
LOCKSTEP_DETAIL_COLD inline long long number_in_table(std::string_view table, std::string_view key) {
  for (std::string_view line : split_text(table, '\n')) {
    if (line.substr(0, line.find(' ')) != key) continue;
    line.remove_prefix(std::min(line.find_first_not_of(' ', key.size()), line.size()));
    return parse_integer(line.substr(0, line.find(' '))).value_or(0);
  }
  return 0;
}

/// The most bytes that this process could still be given by the host and its cgroups, if every cache made way.
LOCKSTEP_DETAIL_COLD inline std::size_t memory_left(const std::string& root = "") {
  const std::string host = read_system_file(root + "/proc/meminfo");
  const auto on_host = [&](std::string_view key) { return number_in_table(host, key) * 1024; };
  constexpr long long unlimited = LLONG_MAX / 4;
  const long long swap = on_host("SwapFree:");
  long long left = on_host("MemTotal:") - on_host("AnonPages:") - on_host("Shmem:") + swap;
  if (on_host("MemTotal:") == 0) left = unlimited;
  for (const std::string& folder : cgroup_folders("memory", root)) {
    const auto setting = [&](const char* file) {
      return std::min(parse_integer(read_system_file(folder + file)).value_or(unlimited), unlimited);
    };
    const long long limit = std::min(setting("/memory.max"), setting("/memory.limit_in_bytes"));
    if (limit == unlimited) continue;
    const std::string usage = read_system_file(folder + "/memory.stat");
    const auto used = [&](const char* key, const char* key_in_version_1) {
      return std::max(number_in_table(usage, key), number_in_table(usage, key_in_version_1));
    };
    const long long swappable =
        std::min({swap, setting("/memory.swap.max"), setting("/memory.memsw.limit_in_bytes") - limit});
    left = std::min(left, limit + swappable - used("anon", "total_rss") - used("shmem", "total_shmem"));
  }
  return static_cast<std::size_t>(std::max(left, 0LL));
}

}  // namespace lockstep::detail
