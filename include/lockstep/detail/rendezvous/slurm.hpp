// Slurm's compressed lists.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// The first host of a list such as "rack[1-2]n[07-09,12],login".
LOCKSTEP_DETAIL_COLD inline std::optional<std::string> first_slurm_node(std::string_view list) {
  std::string name;
  while (!list.empty() && list.front() != ',') {
    if (list.front() == ']') return std::nullopt;
    if (list.front() != '[') {
      name += list.front();
      list.remove_prefix(1);
      continue;
    }
    const std::size_t close = list.find(']');
    if (close == std::string_view::npos) return std::nullopt;
    const std::string_view number = list.substr(1, list.find_first_of("-,]") - 1);
    if (!parse_integer(number)) return std::nullopt;
    name += number;
    list.remove_prefix(close + 1);
  }
  if (name.empty()) return std::nullopt;
  return name;
}

/// Entry `node` of a list of task counts such as "2(x3),1".
LOCKSTEP_DETAIL_COLD inline std::optional<long long> slurm_tasks_on(std::string_view counts, long long node) {
  for (const std::string_view entry : split_text(counts, ',')) {
    const std::size_t open = entry.find("(x");
    std::optional<long long> repeats = 1;
    if (open != std::string_view::npos) {
      if (entry.back() != ')') return std::nullopt;
      repeats = parse_integer(entry.substr(open + 2, entry.size() - open - 3));
    }
    if (!repeats || *repeats < 1) return std::nullopt;
    if (node < *repeats) return parse_integer(entry.substr(0, open));
    node -= *repeats;
  }
  return std::nullopt;
}

}  // namespace lockstep::detail
