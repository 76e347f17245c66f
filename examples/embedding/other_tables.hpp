// Names the tables of recommender data that hold no ratings. It is asked only about a file that could not be read.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "embedding/dialect.hpp"

namespace embedding {

inline bool holds_pairs(const std::vector<numbered_line>& lines) {
  fields row;
  for (const std::string_view separator : separators) {
    std::size_t pairs = 0;
    std::size_t others = 0;
    for (const numbered_line& line : lines) {
      if (is_comment(line.text)) continue;
      row.split(line.text, separator);
      ++(row.used() == 2 ? pairs : others);
    }
    if (row.used() > 2 && pairs == 0) return false;  // the separators after this one may stand inside its fields
    if (pairs >= 2 && pairs >= 4 * others) return true;
  }
  return false;
}

/// Lines of whole numbers, whose count differs from line to line.
inline bool holds_lists(const std::vector<numbered_line>& lines) {
  std::map<std::size_t, std::size_t> lines_of_length;
  std::set<std::string_view> users;
  std::size_t lists = 0;
  for (const numbered_line& line : lines) {
    const std::string_view text = trimmed(line.text);
    if (is_comment(text)) continue;
    if (text.find_first_not_of("0123456789 \t,;:|[]\"") != std::string_view::npos) {
      if (lists == 0) continue;  // a title or a header
      return false;
    }
    std::size_t numbers = 0;
    for (std::size_t i = 0; i < text.size(); ++i)
      numbers += is_digit(text[i]) && (i == 0 || !is_digit(text[i - 1])) ? 1 : 0;
    ++lines_of_length[numbers];
    users.insert(text.substr(0, text.find_first_of(" \t,;:|")));
    ++lists;
  }
  std::size_t commonest = 0;
  for (const auto& length : lines_of_length) commonest = std::max(commonest, length.second);
  // Ratings have two lengths too, if only some have a decimal comma; but then users come more than once.
  return 3 * commonest <= 2 * lists && (lines_of_length.size() >= 3 || (lists >= 4 && users.size() == lists));
}

/// What the lines are, and what to do about it. Empty if they are nothing known.
inline std::string describe_other_table(const std::vector<numbered_line>& lines) {
  const bool lists = holds_lists(lines);
  if (!lists && holds_pairs(lines)) {
    return "has only two columns, like pairs of a user and an item with no rating (implicit feedback); this model "
           "predicts ratings, so add a third column that holds them";
  }
  if (lists) {
    return "holds lists of differing length, like a list of items for each user, with no ratings (implicit feedback); "
           "this model predicts ratings, so write one row for each user, item and rating";
  }
  return {};
}

}  // namespace embedding
