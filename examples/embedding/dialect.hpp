// Works out from a file's first lines how its ratings are written down.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "embedding/fields.hpp"
#include "embedding/text.hpp"
#include "embedding/text_lines.hpp"

namespace embedding {

struct numbered_line {
  std::uint64_t number;
  std::string text;
};

enum column : std::uint8_t { user_column, item_column, rating_column };
inline constexpr std::array<const char*, 3> column_names{"user", "item", "rating"};

inline constexpr std::size_t max_columns = 1000;

struct dialect {
  std::string_view separator;
  std::array<std::size_t, 3> columns{0, 1, 2};
  std::size_t field_count = 3;
  std::size_t first_row = 0;  ///< Among the lines that were looked at.
  std::string header;
  bool first_field_is_number = false;
  std::vector<numbered_line> counts;  ///< Short lines of whole numbers above the rows, which may count what follows.
  std::vector<std::string> notes;     ///< What was assumed, for the user to see.
};

inline bool is_one_of(std::string_view text, std::initializer_list<std::string_view> words) noexcept {
  return std::find(words.begin(), words.end(), text) != words.end();
}

/// Only letters and digits, in lower case, without a unit in brackets.
inline std::string letters_of(std::string_view field) {
  std::string name;
  for (const char letter : field.substr(0, field.find_first_of("([:"))) {
    const char lower = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
    if (is_digit(lower) || (lower >= 'a' && lower <= 'z')) name += lower;
  }
  return name;
}

/// Without a plural s or an ending such as "id". A rating keeps the latter, as "rating_id" is no rating.
inline std::string plain_name(std::string_view field, column wanted) {
  std::string name = letters_of(field);
  for (const std::string_view ending : {"ids", "id", "idx", "index", "key", "s"}) {
    if (wanted == rating_column && ending != "s") continue;
    if (name.size() > ending.size() && name.compare(name.size() - ending.size(), ending.size(), ending) == 0) {
      return name.substr(0, name.size() - ending.size());
    }
  }
  return name;
}

/// The field with the earliest of these names, spelled as those of `like` may be. Several, if they tie.
inline std::vector<std::size_t> fields_named(const fields& header, const std::vector<std::string_view>& names,
                                             column like) {
  std::vector<std::size_t> found;
  auto best = names.end();
  for (std::size_t i = 0; i < header.size(); ++i) {
    if (is_whole_number(header[i])) continue;
    const auto name = std::find(names.begin(), names.end(), plain_name(header[i], like));
    if (name == names.end() || name > best) continue;
    if (std::exchange(best, name) != name) found.clear();
    found.push_back(i);
  }
  return found;
}

/// The field that holds a column: the one with the most telling name.
inline std::vector<std::size_t> fields_named(const fields& header, column wanted) {
  static const std::array<std::vector<std::string_view>, 3> known{{
      {"user", "u", "customer", "cust", "reviewer", "member", "client", "person", "username"},
      {"item", "movie", "i", "m", "product", "film", "book", "isbn", "asin", "anime", "song", "track", "game",
       "busines", "business", "article", "joke", "title", "movietitle"},
      {"rating", "bookrating", "userrating", "ratingvalue", "star", "overall", "score", "rate", "grade", "vote",
       "value"},
  }};
  return fields_named(header, known[wanted], wanted);
}

/// What a spreadsheet leaves of a formula that failed. Only the start of `text` counts.
inline bool is_spreadsheet_error(std::string_view text) noexcept {
  return starts_with(text, "#") && is_one_of(text.substr(0, text.find_first_of(",;|: \t")),
                                             {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"});
}

inline bool is_missing_value(std::string_view field) {
  return is_one_of(field, {"", "-", "?"}) || is_one_of(letters_of(field), {"na", "nan", "null", "none"});
}

inline bool is_comment(std::string_view line) noexcept {
  line = trimmed(line);
  return (starts_with(line, "#") && !is_spreadsheet_error(line)) || starts_with(line, "%") || starts_with(line, "//") ||
         starts_with(line, "```");
}

/// A header may be a comment.
inline std::string_view without_comment_mark(std::string_view line) noexcept {
  if (!is_comment(line)) return line;
  line = trimmed(line);
  return line.substr(std::min(line.size(), line.find_first_not_of("#%/")));
}

inline constexpr std::array<std::string_view, 6> separators{"::", "\t", ";", "|", ",", " "};

/// Empty unless the line holds nothing else but separators.
inline std::vector<double> whole_numbers_in(std::string_view line) {
  std::vector<double> numbers;
  while (!line.empty()) {
    const std::string_view word = line.substr(0, line.find_first_of(":\t;|, "));
    if (!word.empty() && !is_whole_number(word)) return {};
    if (!word.empty()) numbers.push_back(number_in(word).value_or(-1));
    line.remove_prefix(std::min(line.size(), word.size() + 1));
  }
  return numbers;
}

class dialect_finder {
 public:
  dialect_finder(const std::vector<numbered_line>& lines, const text_lines& file) : lines_(lines), file_(file) {}

  dialect find() {
    choose_separator();
    std::size_t first_row = 0;
    for (; first_row < lines_.size(); ++first_row) {
      if (holds_counts(first_row)) {
        result_.counts.push_back(lines_[first_row]);
      } else if (looks_like_row(first_row)) {
        break;
      }
    }
    std::size_t whole_row = first_row;
    while (whole_row < lines_.size() && !(looks_like_row(whole_row) && fits_rows())) ++whole_row;
    used_in_rows_ = whole_row < lines_.size() ? fields_.used() : result_.field_count;

    std::optional<std::size_t> header;
    claim best = claim::none;
    for (std::size_t i = 0; i < whole_row; ++i) {
      const claim own = claim_of(i);
      // Without a header that names all three columns, only what cannot be a row may be passed over.
      const bool names_all = own == claim::full || own == claim::commented;
      if (own == claim::none || own < best || (i >= first_row && !names_all)) continue;
      best = own;
      header = i;
    }
    if (best == claim::unknown_names) {
      file_.fail("line ", lines_[*header].number, " names ", used_in_rows_, " columns, and none is known; ",
                 "call three of them \"user\", \"item\" and \"rating\", or start a title with #");
    }
    if (header) {
      read_header(*header);
    } else {
      do_without_header(first_row);
    }
    return std::move(result_);
  }

 private:
  /// How well a line would do as the header, from worst to best. A loose one is a comment, or has only blanks in it.
  enum class claim : std::uint8_t { none, unknown_names, loose_partial, commented, partial, full };

  claim claim_of(std::size_t line) {
    const std::size_t known = known_columns(line);
    const bool comment = is_comment(lines_[line].text);
    const bool spaces = result_.separator == " ";
    const bool loose = comment || spaces;
    const bool fits = fits_rows() || (fields_.used() >= 3 && fields_.used() == used_in_rows_);
    if (loose && (!fits || has_prose())) return claim::none;
    if (known == 3) return comment ? claim::commented : claim::full;
    if (!fits || numbers() != 0) return claim::none;
    if (known == 0) return !comment && fields_.used() > 3 ? claim::unknown_names : claim::none;
    if (comment && spaces && !in_usual_order()) return claim::none;
    return loose ? claim::loose_partial : claim::partial;
  }

  bool has_prose() const {
    for (std::size_t i = 0; i < fields_.size(); ++i) {
      if (is_one_of(letters_of(fields_[i]), {"of", "by", "for", "that", "each", "the", "a", "and", "from", "per"}))
        return true;
    }
    return false;
  }

  bool in_usual_order() const {
    for (const column each : {user_column, item_column, rating_column}) {
      const std::vector<std::size_t> found = fields_named(fields_, each);
      if (!found.empty() && found[0] != each) return false;
    }
    return true;
  }

  const fields& split(std::size_t line) {
    fields_.split(lines_[line].text, result_.separator);
    return fields_;
  }

  /// The best separator cuts most lines into one number of fields, three or more, with a whole number among them.
  void choose_separator() {
    std::size_t best_score = 0;
    std::string_view best;
    std::uint64_t too_wide = 0;
    for (const std::string_view separator : separators) {
      result_.separator = separator;
      std::map<std::size_t, std::size_t> scores;
      for (std::size_t i = 0; i < lines_.size(); ++i) {
        if (is_comment(lines_[i].text)) continue;
        if (split(i).size() > max_columns) {
          too_wide = lines_[i].number;
          break;
        }
        if (known_columns(i) == 3) {
          if (separator != " " || !has_prose()) scores[fields_.size()] += 4;
        } else if (fields_.used() >= 3) {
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
    if (best_score == 0 && too_wide != 0) {
      file_.fail("line ", too_wide, " has more than the limit of ", max_columns,
                 " columns; write one row for each user, item and rating");
    }
    if (best_score == 0) {
      file_.fail("line ", lines_.front().number, " and those after it are not rows of a user, an item and a rating, ",
                 "separated by commas, semicolons, tabs, bars, spaces or ::");
    }
    result_.separator = best;
    result_.first_field_is_number = is_mostly_numbers(0);
  }

  bool is_mostly_numbers(std::size_t field) const {
    fields row;
    std::ptrdiff_t lead = 0;
    for (const numbered_line& line : lines_) {
      if (is_comment(line.text)) continue;
      row.split(line.text, result_.separator);
      lead += number_in(row[field]) ? 1 : -1;
    }
    return lead >= 0;
  }

  std::size_t numbers() const {
    std::size_t count = 0;
    for (std::size_t i = 0; i < fields_.size(); ++i) count += number_in(fields_[i]) ? 1 : 0;
    return count;
  }

  std::size_t known_columns(std::size_t line) {
    fields_.split(without_comment_mark(lines_[line].text), result_.separator);
    if (fields_.size() > max_columns) return 0;
    std::size_t count = 0;
    for (const column each : {user_column, item_column, rating_column})
      count += fields_named(fields_, each).empty() ? 0 : 1;
    return count;
  }

  bool fits_rows() const { return fields_.used() >= 3 && fields_.size() == result_.field_count; }

  /// A whole row or a damaged one: either way it must be read, never passed over as a title.
  bool looks_like_row(std::size_t line) {
    if (is_comment(lines_[line].text) || known_columns(line) == 3) return false;
    if (is_row_with_other_separator(line)) return true;
    const std::string_view first = split(line)[0];
    if (is_spreadsheet_error(first)) return true;
    if (number_in(first)) return !is_counting_title();
    const bool right_width = fields_.size() == result_.field_count;
    if (right_width && is_missing_value(first) && numbers() > 0) return true;
    if (result_.first_field_is_number) return fits_rows() && numbers() >= 2;
    if (right_width && fields_.used() >= 2 && !first.empty() && is_missing_value(fields_[2])) return true;
    const bool like_an_id =
        std::any_of(first.begin(), first.end(), is_digit) && first.find(' ') == std::string_view::npos;
    if ((fits_rows() && numbers() > 0) || (fields_.used() >= 2 && like_an_id)) return true;
    return fits_rows() && known_columns(line) == 0 && shares_an_id(line);
  }

  /// Whole numbers, too few for a row; or the line that gives the size of a Matrix Market file.
  bool holds_counts(std::size_t line) {
    if (result_.counts.size() == 4 || is_comment(lines_[line].text)) return false;
    if (starts_with(lines_.front().text, "%%MatrixMarket")) return result_.counts.empty();
    if (split(line)[0].empty()) return false;
    const std::size_t count = whole_numbers_in(lines_[line].text).size();
    return count != 0 && count < result_.field_count && count <= 3 &&
           (count == 1 || fields_.size() != result_.field_count);
  }

  /// Such as "100 ratings", above rows of numbers.
  bool is_counting_title() const {
    return result_.separator == " " && numbers() == 1 && !is_missing_value(fields_[1]) && is_mostly_numbers(1);
  }

  /// If so, the fields are left as the file's own separator cuts them.
  bool is_row_with_other_separator(std::size_t line) {
    for (const std::string_view other : separators) {
      if (other == result_.separator) continue;
      fields_.split(lines_[line].text, other);
      const bool needs_number = result_.first_field_is_number || other == " ";
      if (fits_rows() && number_in(fields_[2]) && (!needs_number || number_in(fields_[0]))) {
        split(line);
        return true;
      }
    }
    return false;
  }

  /// Whether a later row has this line's user or item.
  bool shares_an_id(std::size_t line) const {
    fields row;
    for (std::size_t i = line + 1; i < lines_.size(); ++i) {
      row.split(lines_[i].text, result_.separator);
      if (number_in(row[2]) && (row[0] == fields_[0] || row[1] == fields_[1])) return true;
    }
    return false;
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
    // Between blanks, the former may as well be a title.
    const bool usual_order = in_usual_order();
    for (const column each : missing) {
      if (missing.size() == 1 && taken.size() == 3 && result_.separator != " ") {
        result_.columns[each] = static_cast<std::size_t>(std::find(taken.begin(), taken.end(), false) - taken.begin());
      } else if (!usual_order) {
        file_.fail("line ", number, " names no ", column_names[each], " column; call one \"", column_names[each],
                   "\", or start a title with #");
      }
      const std::string name = plain_name(fields_[result_.columns[each]], item_column);
      if (is_one_of(name, {"timestamp", "time", "date", "tag", "genre", "rating"})) {
        file_.fail("line ", number, " names no ", column_names[each], " column; is this the file of ratings?");
      }
      result_.notes.push_back(
          concat("took the column \"", fields_[result_.columns[each]], "\" for the ", column_names[each]));
    }
    result_.header = lines_[line].text;
    if (fields_.size() != result_.field_count) result_.field_count = fields_.used();
    result_.first_row = line + 1;
    result_.counts.clear();  // Above a header they are titles, and below it they are read as rows.
    note_titles(line, line);
  }

  void do_without_header(std::size_t first_row) {
    if (first_row == lines_.size()) {
      file_.fail("line ", lines_.front().number, " and those after it hold no rating that is a number");
    }
    result_.first_row = first_row;
    note_titles(first_row - result_.counts.size(), first_row);
    if (first_row == 0 && used_in_rows_ <= 3) return;
    std::string note = "took the first three columns for the user, the item and the rating";
    if (used_in_rows_ > 3) {
      note += concat(", and left ", used_in_rows_ == 4 ? "column " : "columns 4 to ", used_in_rows_,
                     "; a header can name others");
    }
    result_.notes.push_back(note);
  }

  void note_titles(std::size_t count, std::size_t above) {
    if (count == 0) return;
    result_.notes.push_back(
        concat("passed over ", counted(count, "line"), " of text above line ", lines_[above].number));
  }

  const std::vector<numbered_line>& lines_;
  const text_lines& file_;
  fields fields_;
  std::size_t used_in_rows_ = 0;
  dialect result_;
};

}  // namespace embedding
