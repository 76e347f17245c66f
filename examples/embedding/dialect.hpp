// Works out from a file's first lines how its ratings are written down.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "embedding/fields.hpp"
#include "embedding/text_lines.hpp"

namespace embedding {

struct numbered_line {
  std::uint64_t number;
  std::string text;
};

enum column : std::uint8_t { user_column, item_column, rating_column };
inline constexpr std::array<const char*, 3> column_names{"user", "item", "rating"};

struct dialect {
  std::string_view separator;
  std::array<std::size_t, 3> columns{0, 1, 2};
  std::size_t field_count = 3;
  std::size_t first_row = 0;  ///< Among the lines that were looked at.
  std::string header;
  bool first_field_is_number = false;
  std::vector<std::string> notes;  ///< What was assumed, for the user to see.
};

/// Only letters and digits, in lower case, without a unit in brackets or an ending such as "id".
inline std::string plain_name(std::string_view field) {
  std::string name;
  for (const char letter : field.substr(0, field.find_first_of("([:"))) {
    const char lower = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
    if (is_digit(lower) || (lower >= 'a' && lower <= 'z')) name += lower;
  }
  for (const std::string_view ending : {"ids", "id", "idx", "index", "key", "s"}) {
    if (name.size() > ending.size() && name.compare(name.size() - ending.size(), ending.size(), ending) == 0) {
      return name.substr(0, name.size() - ending.size());
    }
  }
  return name;
}

/// The field that holds a column: the one with the most telling name. Several, if names tie.
inline std::vector<std::size_t> fields_named(const fields& header, column wanted) {
  static const std::array<std::vector<std::string_view>, 3> known{{
      {"user", "u", "customer", "cust", "reviewer", "member", "client", "person", "username"},
      {"item", "movie", "i", "m", "product", "film", "book", "isbn", "asin", "anime", "song", "track", "game",
       "busines", "business", "article", "joke", "title", "movietitle"},
      {"rating", "bookrating", "userrating", "ratingvalue", "star", "overall", "score", "rate", "grade", "vote",
       "value"},
  }};
  std::vector<std::size_t> found;
  for (const std::string_view name : known[wanted]) {
    for (std::size_t i = 0; i < header.size(); ++i) {
      if (plain_name(header[i]) == name) found.push_back(i);
    }
    if (!found.empty()) break;
  }
  return found;
}

inline bool is_comment(std::string_view line) noexcept {
  line = trimmed(line);
  return starts_with(line, "#") || starts_with(line, "%") || starts_with(line, "//");
}

class dialect_finder {
 public:
  dialect_finder(const std::vector<numbered_line>& lines, const text_lines& file) : lines_(lines), file_(file) {}

  dialect find() {
    choose_separator();
    std::optional<std::size_t> header;
    for (std::size_t i = 0; i < lines_.size() && !(looks_like_row(i) && fits_rows()); ++i) {
      if (known_columns(i) == 3) header = i;
    }
    // Without a header that names all three columns, only what cannot be a row may be passed over.
    std::size_t first_row = 0;
    for (const bool named = header.has_value(); !named && first_row < lines_.size() && !looks_like_row(first_row);
         ++first_row) {
      if (known_columns(first_row) > 0 && fits_rows() && numbers() == 0) header = first_row;
    }
    if (header) {
      read_header(*header);
    } else {
      do_without_header(first_row);
    }
    return std::move(result_);
  }

 private:
  const fields& split(std::size_t line) {
    fields_.split(lines_[line].text, result_.separator);
    return fields_;
  }

  /// The best separator cuts most lines into one number of fields, three or more, with a whole number among them.
  void choose_separator() {
    std::size_t best_score = 0;
    std::string_view best;
    for (const std::string_view separator : {"::", "\t", ";", "|", ",", " "}) {
      result_.separator = separator;
      std::map<std::size_t, std::size_t> scores;
      for (std::size_t i = 0; i < lines_.size(); ++i) {
        if (known_columns(i) == 3) {
          scores[fields_.size()] += 4;
        } else if (fields_.used() >= 3 && !is_comment(lines_[i].text)) {
          scores[fields_.size()] += numbers() > 0 ? 2 : 1;
        }
      }
      for (const auto& [count, score] : scores) {
        // Blanks also stand around other separators and inside names, so they must win clearly.
        if (score <= (separator == " " ? 2 * best_score : best_score)) continue;
        best_score = score;
        best = separator;
        result_.field_count = count;
      }
    }
    if (best_score == 0) {
      file_.fail("line ", lines_.front().number, " and those after it are not rows of a user, an item and a rating, ",
                 "separated by commas, semicolons, tabs, bars, spaces or ::");
    }
    result_.separator = best;
    std::size_t numbered = 0;
    for (std::size_t i = 0; i < lines_.size(); ++i) numbered += number_in(split(i)[0]) ? 2 : 0;
    result_.first_field_is_number = numbered >= lines_.size();
  }

  std::size_t numbers() const {
    std::size_t count = 0;
    for (std::size_t i = 0; i < fields_.size(); ++i) count += number_in(fields_[i]) ? 1 : 0;
    return count;
  }

  std::size_t known_columns(std::size_t line) {
    const std::string_view text = trimmed(lines_[line].text);
    fields_.split(text.substr(std::min(text.size(), text.find_first_not_of("#%/"))), result_.separator);
    if (!is_comment(text)) split(line);
    std::size_t count = 0;
    for (const column each : {user_column, item_column, rating_column})
      count += fields_named(fields_, each).empty() ? 0 : 1;
    return count;
  }

  bool fits_rows() const { return fields_.used() >= 3 && fields_.size() == result_.field_count; }

  /// A whole row or a damaged one: either way it must be read, never passed over as a title.
  bool looks_like_row(std::size_t line) {
    if (is_comment(lines_[line].text) || known_columns(line) == 3) return false;
    const std::string_view first = split(line)[0];
    if (number_in(first)) return true;
    if (result_.first_field_is_number) return fits_rows() && numbers() >= 2;
    const bool like_an_id =
        std::any_of(first.begin(), first.end(), is_digit) && first.find(' ') == std::string_view::npos;
    return (fits_rows() && numbers() > 0) || (fields_.used() >= 2 && like_an_id);
  }

  void read_header(std::size_t line) {
    known_columns(line);
    const std::uint64_t number = lines_[line].number;
    std::vector<column> missing;
    std::vector<bool> taken(fields_.used());
    for (const column each : {user_column, item_column, rating_column}) {
      const std::vector<std::size_t> found = fields_named(fields_, each);
      if (found.size() > 1) file_.fail("line ", number, " names two ", column_names[each], " columns; rename one");
      if (found.empty()) {
        missing.push_back(each);
      } else {
        taken[result_.columns[each] = found[0]] = true;
      }
    }
    // Unknown names are safe to place only if one column is left, or the known ones stand in the usual order.
    bool usual_order = true;
    for (std::size_t i = 0; i < 3; ++i) usual_order = usual_order && result_.columns[i] == i;
    for (const column each : missing) {
      if (missing.size() == 1 && taken.size() == 3) {
        result_.columns[each] = static_cast<std::size_t>(std::find(taken.begin(), taken.end(), false) - taken.begin());
      } else if (!usual_order) {
        file_.fail("line ", number, " names no ", column_names[each], " column; call one \"", column_names[each], "\"");
      }
      const std::string name = plain_name(fields_[result_.columns[each]]);
      if (name == "timestamp" || name == "time" || name == "date" || name == "tag" || name == "genre") {
        file_.fail("line ", number, " names no ", column_names[each], " column; is this the file of ratings?");
      }
      result_.notes.push_back(lockstep::detail::concat("took the column \"", as_utf8(fields_[result_.columns[each]]),
                                                       "\" for the ", column_names[each]));
    }
    result_.header = lines_[line].text;
    if (fields_.size() != result_.field_count) result_.field_count = fields_.used();
    result_.first_row = line + 1;
    note_titles(line);
  }

  void do_without_header(std::size_t first_row) {
    if (first_row == lines_.size()) {
      file_.fail("line ", lines_.front().number, " and those after it hold no rating that is a number");
    }
    result_.first_row = first_row;
    note_titles(first_row);
    if (first_row > 0) result_.notes.emplace_back("took the first three columns for the user, the item and the rating");
  }

  void note_titles(std::size_t count) {
    if (count == 0) return;
    result_.notes.push_back(lockstep::detail::concat("passed over ", lockstep::detail::counted(count, "line"),
                                                     " of text above line ", lines_[count].number));
  }

  const std::vector<numbered_line>& lines_;
  const text_lines& file_;
  fields fields_;
  dialect result_;
};

}  // namespace embedding
