// How a group's first member works out a split, and tells each member who is in its new group.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/detail/base/sort.hpp"
#include "lockstep/detail/control/exchange.hpp"

namespace lockstep::detail {

/// Members at equal steps. A row or a column of a grid is one run, so its members' answers do not grow with it.
struct member_run {
  std::int32_t first = 0;
  std::int32_t step = 0;
  std::int32_t count = 0;
};

/// A word that sorts by colour, and then by key.
inline std::string encode_choice(int colour, int key) {
  const auto ordered = [](int value) { return static_cast<std::uint64_t>(std::int64_t{value} - INT32_MIN); };
  return wire_writer().put(ordered(colour) << 32U | ordered(key)).bytes();
}

/// Takes every member's choice, and deals to each the runs of its colour.
LOCKSTEP_DETAIL_COLD inline dealt_texts plan_split(const std::vector<std::string>& choices) {
  std::vector<keyed_index> order(choices.size());
  for (std::size_t index = 0; index < choices.size(); ++index) {
    order[index] = {wire_reader(choices[index]).get<std::uint64_t>(), index};
  }
  sort_for_set_up(order);
  dealt_texts plan{{}, std::vector<std::size_t>(order.size())};
  const auto colour_at = [&](std::size_t at) { return order[at].key >> 32U; };
  const auto member_at = [&](std::size_t at) { return static_cast<std::int32_t>(order[at].index); };
  for (std::size_t begin = 0, end = 0; begin < order.size(); begin = end) {
    if (begin == 0 || colour_at(begin) != colour_at(begin - 1)) plan.texts.emplace_back();
    member_run run{member_at(begin), 0, 0};
    for (; end < order.size() && colour_at(end) == colour_at(begin); ++end, ++run.count) {
      if (run.count == 1) run.step = member_at(end) - run.first;
      if (member_at(end) != run.first + run.count * run.step) break;
      plan.of_member[order[end].index] = plan.texts.size() - 1;
    }
    plan.texts.back() += wire_writer().put(run).bytes();
  }
  return plan;
}

/// The new group's members in order, by their places in the old one.
LOCKSTEP_DETAIL_COLD inline std::vector<std::size_t> decode_members(std::string_view runs) {
  std::vector<std::size_t> members;
  for (wire_reader in(runs); !in.done();) {
    const auto run = in.get<member_run>();
    for (std::int64_t i = 0; i < run.count; ++i) members.push_back(static_cast<std::size_t>(run.first + i * run.step));
  }
  return members;
}

}  // namespace lockstep::detail
