// Reads a file of user, item, rating rows. A row that cannot be read is an error, unless the user asks to skip it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <new>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "embedding/dialect.hpp"
#include "embedding/other_tables.hpp"
#include "embedding/ratings.hpp"
#include "embedding/text.hpp"
#include "embedding/text_records.hpp"

namespace embedding {

inline constexpr double max_rating = 1e6;
inline constexpr std::size_t max_id_bytes = 1024;
inline constexpr std::uint64_t max_lines_between_rows = 1'000'000;
inline constexpr std::size_t max_bytes_between_rows = std::size_t{64} << 20U;

enum class bad_rows : std::uint8_t { refuse, skip };

class ratings_reader {
 public:
  ratings_reader(const std::string& path, bad_rows policy) : file_(path), policy_(policy) {
    std::error_code no_size;
    const std::uintmax_t bytes = std::filesystem::file_size(path, no_size);
    if (!no_size && bytes > max_file_bytes) file_.fail("is larger than the limit of ", max_file_bytes >> 30U, " GiB");
  }

  ratings read() && {
    file_.read_opening([&](std::uint64_t number, std::string_view line) { check_progress(number, line); });
    bytes_since_row_ = 0;
    try {
      read_rows();
    } catch (const lockstep::error&) {
      const std::string other = file_.has_read_past_opening() ? "" : describe_other_table(file_.opening());
      if (other.empty()) throw;
      file_.fail(other);
    } catch (const std::bad_alloc&) {
      result_ = {};
      file_.fail("does not fit in this process's memory, which ran out at line ", file_.number());
    }
    if (skipped_ != 0) {
      result_.notes.push_back(
          concat("skipped ", counted(skipped_, "row"), " that could not be read; ", first_problem_));
    }
    if (comments_ != 0) result_.notes.push_back("passed over " + counted(comments_, "comment line"));
    result_.users = result_.user_ids.size();
    result_.items = result_.item_ids.size();
    return std::move(result_);
  }

 private:
  void read_rows() {
    dialect_ = dialect_finder(file_.opening(), file_.lines()).find();
    file_.start_at(dialect_.first_row);
    result_.notes = dialect_.notes;
    // Skipping would leave of such a table only the lines that happen to have the commonest length.
    if (policy_ == bad_rows::skip && holds_lists(file_.opening()) && dialect_.counts.empty() && dialect_.header.empty())
      policy_ = bad_rows::refuse;
    for (std::string_view line; file_.next(line);) {
      check_progress(file_.number(), line);
      read_record(line);
    }
    if (result_.rows.empty())
      file_.fail("holds no ratings", skipped_ == 0 ? "" : " that can be read; ", first_problem_);
    pass_over_counts();
  }

  /// Whether a number is that of the users, of the items or of the ratings, or the largest id.
  bool is_a_count(double number) const {
    const auto describes = [&](const id_table& ids) {
      double largest = 0;
      for (std::uint32_t id = 0; id < ids.size(); ++id) largest = std::max(largest, number_in(ids[id]).value_or(0));
      return number == ids.size() || number == largest || number == largest + 1;
    };
    return number == static_cast<double>(result_.rows.size() + skipped_) || describes(result_.user_ids) ||
           describes(result_.item_ids);
  }

  /// Several numbers on a line could also be a row that was cut short, so they must be right.
  void pass_over_counts() {
    const bool declared = starts_with(file_.opening().front().text, "%%MatrixMarket");
    for (const numbered_line& line : dialect_.counts) {
      const std::vector<double> numbers = whole_numbers_in(line.text);
      const bool right = std::all_of(numbers.begin(), numbers.end(), [&](double number) { return is_a_count(number); });
      if (declared || numbers.size() == 1 || (right && result_.rows.size() > 2)) {
        result_.notes.push_back(
            concat("passed over line ", line.number, ", which holds ", numbers.size() == 1 ? "a count" : "counts"));
      } else {
        reject(line.number,
               concat("has ", counted(numbers.size(), "field"), " where ", dialect_.field_count, " are expected"),
               "complete or remove it");
      }
    }
    if (dialect_.counts.empty() && dialect_.header.empty() && first_row_counts_the_rest()) {
      result_.drop_first_row();
      result_.notes.push_back(
          concat("passed over line ", file_.opening()[dialect_.first_row].number, ", which holds counts"));
    }
  }

  /// As "943 1682 100000" does, above that many ratings from 1 to 5.
  bool first_row_counts_the_rest() const {
    const std::vector<rating>& rows = result_.rows;
    const auto far_below = [&](const rating& row) { return 2 * row.value < rows.front().value; };
    return rows.size() > 10 && rows.front().value == static_cast<float>(rows.size() - 1 + skipped_) &&
           whole_numbers_in(file_.opening()[dialect_.first_row].text).size() == 3 &&
           std::all_of(rows.begin() + 1, rows.end(), far_below);
  }

  /// Throws, or counts the row as skipped.
  void reject(std::uint64_t line, const std::string& problem, const char* fix) {
    if (policy_ == bad_rows::refuse) file_.fail("line ", line, " ", problem, "; ", fix, ", or pass --skip-bad-rows");
    if (skipped_++ == 0) first_problem_ = concat("line ", line, " ", problem);
  }

  void check_progress(std::uint64_t number, std::string_view line) {
    bytes_since_row_ += line.size();
    if (number - last_row_line_ <= max_lines_between_rows && bytes_since_row_ <= max_bytes_between_rows) return;
    file_.fail("no rating comes within the limit of ", max_lines_between_rows, " lines or ",
               max_bytes_between_rows >> 20U, " MiB after line ", last_row_line_);
  }

  void read_record(std::string_view line) {
    const std::uint64_t first_line = file_.number();
    const bool closed = fields_.split(line, dialect_.separator);
    if (is_comment(line) && !(closed && is_row_with_marked_id())) {
      ++comments_;
      return;
    }
    if (!closed) {
      file_.close_quote(line, dialect_.separator, fields_);
    } else if (fields_.used() == 0 || line == dialect_.header) {
      return;
    }
    read_row(first_line);
  }

  /// Where ids are text, "#fan" or "%20" may be one.
  bool is_row_with_marked_id() const {
    return !dialect_.first_field_is_number && fields_[0].size() > 1 && fields_[0][1] != ' ' && has_right_width() &&
           number_in(fields_[dialect_.columns[rating_column]]);
  }

  bool has_right_width() const {
    return fields_.size() >= dialect_.field_count && fields_.used() <= dialect_.field_count;
  }

  void read_row(std::uint64_t line) {
    if (!has_right_width()) {
      const bool too_many = fields_.used() > dialect_.field_count;
      return reject(line,
                    concat("has ", counted(fields_.size(), "field"), " where ", dialect_.field_count, " are expected"),
                    too_many ? "put quotes round a field that holds the separator" : "complete or remove it");
    }
    const std::string_view text = fields_[dialect_.columns[rating_column]];
    const std::optional<double> value = number_in(text);
    if (!value || std::abs(*value) > max_rating) {
      return reject(line,
                    concat("has the rating \"", printable(text.substr(0, 40)), "\", which is not a number within +-",
                           static_cast<int>(max_rating)),
                    value ? "name the columns in a header" : "correct or remove the line");
    }
    if (!accepts_id(user_column, line) || !accepts_id(item_column, line)) return;
    if (result_.rows.size() == max_ratings) file_.fail("has more than the limit of ", max_ratings, " ratings");
    result_.rows.push_back({result_.user_ids.number_of(id(user_column)), result_.item_ids.number_of(id(item_column)),
                            static_cast<float>(*value)});
    last_row_line_ = line;
    bytes_since_row_ = 0;
  }

  bool accepts_id(column which, std::uint64_t line) {
    const std::string_view text = fields_[dialect_.columns[which]];
    if (text.empty()) {
      reject(line, concat("has no ", column_names[which]), "correct or remove the line");
    } else if (is_spreadsheet_error(text)) {
      reject(line, concat("has a spreadsheet's error value for its ", column_names[which]),
             "correct or remove the line");
    } else if (text.size() > max_id_bytes) {
      reject(line, concat("has an id longer than the limit of ", max_id_bytes, " bytes"), "shorten it");
    } else if (text.size() > 4 && text.substr(text.size() - 4, 2) == "E+" && number_in(text)) {
      reject(line,
             concat("has the ", column_names[which], " ", text,
                    ", which a spreadsheet has rounded, so that different ids look alike"),
             "export the column as text");
    } else {
      return true;
    }
    return false;
  }

  std::string_view id(column which) { return with_plain_spaces(fields_[dialect_.columns[which]], spaced_); }

  text_records file_;
  bad_rows policy_;
  std::uint64_t last_row_line_ = 0;
  std::size_t bytes_since_row_ = 0;
  std::uint64_t comments_ = 0;
  std::uint64_t skipped_ = 0;
  std::string first_problem_;
  dialect dialect_;
  fields fields_;
  std::string spaced_;
  ratings result_;
};

/// `path` is a file, or a MovieLens folder.
inline ratings read_ratings(const std::string& path, bad_rows policy = bad_rows::refuse) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return ratings_reader(path, policy).read();
  for (const char* name : {"ratings.csv", "ratings.dat", "u.data"}) {
    const std::filesystem::path file = std::filesystem::path(path) / name;
    if (std::filesystem::exists(file, ignored)) return ratings_reader(file.string(), policy).read();
  }
  throw lockstep::error(lockstep::error_kind::data,
                        path + ": is a folder with no ratings.csv, ratings.dat or u.data; name the file of ratings");
}

}  // namespace embedding
