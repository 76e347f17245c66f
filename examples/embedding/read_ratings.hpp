// Reads a file of user, item, rating rows. A row that cannot be read is an error, never left out.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "embedding/dialect.hpp"
#include "embedding/ratings.hpp"
#include "embedding/text.hpp"

namespace embedding {

inline constexpr double max_rating = 1e6;
inline constexpr std::size_t max_id_bytes = 1024;
inline constexpr std::uint64_t max_lines_between_rows = 1'000'000;
inline constexpr std::size_t max_opening_lines = 10'000;
inline constexpr std::size_t max_opening_bytes = std::size_t{32} << 20U;

class ratings_reader {
 public:
  explicit ratings_reader(const std::string& path) : file_(path) {
    std::error_code no_size;
    const std::uintmax_t bytes = std::filesystem::file_size(path, no_size);
    if (!no_size && bytes > max_file_bytes) file_.fail("is larger than the limit of ", max_file_bytes >> 30U, " GiB");
  }

  ratings read() && {
    read_opening();
    dialect_ = dialect_finder(opening_, file_).find();
    replayed_ = dialect_.first_row;
    result_.notes = dialect_.notes;

    for (std::string_view line; next_line(line);) {
      check_progress(number_);
      read_record(line);
    }
    if (result_.rows.empty()) file_.fail("holds no ratings");
    if (comments_ != 0) result_.notes.push_back("passed over " + counted(comments_, "comment line"));
    result_.users = result_.user_ids.size();
    result_.items = result_.item_ids.size();
    return std::move(result_);
  }

 private:
  /// Keeps the lines that the dialect is told from: 300, and the comments among them.
  void read_opening() {
    std::size_t plain = 0;
    std::size_t bytes = 0;
    const auto has_room = [&] { return opening_.size() < max_opening_lines && bytes < max_opening_bytes; };
    for (std::string_view line; plain < 300 && has_room() && file_.next(line);) {
      check_progress(file_.number());
      if (trimmed(line).empty()) continue;
      opening_.push_back({file_.number(), std::string(line)});
      plain += is_comment(line) ? 0 : 1;
      bytes += line.size();
    }
    if (opening_.empty()) file_.fail("is empty");
    if (plain == 0 && !has_room()) {
      file_.fail("opens with comments up to the limit of ", max_opening_lines, " lines or ", max_opening_bytes >> 20U,
                 " MiB; remove some");
    }
  }

  bool next_line(std::string_view& line) {
    if (replayed_ < opening_.size()) {
      number_ = opening_[replayed_].number;
      line = opening_[replayed_++].text;
      return true;
    }
    const bool found = file_.next(line);
    number_ = file_.number();
    return found;
  }

  void check_progress(std::uint64_t line) const {
    if (line - last_row_line_ <= max_lines_between_rows) return;
    file_.fail("no rating comes within the limit of ", max_lines_between_rows, " lines after line ", last_row_line_);
  }

  void read_record(std::string_view line) {
    const std::uint64_t first_line = number_;
    bool closed = fields_.split(line, dialect_.separator);
    if (is_comment(line) && !(closed && is_row_with_marked_id())) {
      ++comments_;
      return;
    }
    if (!closed) {
      // A quoted field, such as a review, may hold line ends.
      for (record_ = line; !closed;) {
        if (record_.size() > max_line_bytes || !next_line(line)) {
          file_.fail("line ", first_line, " opens a quote that is not closed within ", max_line_bytes, " bytes");
        }
        record_.append("\n").append(line);
        if (line.find('"') == std::string_view::npos) continue;
        closed = fields_.split(record_, dialect_.separator);
        if (fields_.has_stray_quote()) {
          file_.fail("line ", first_line, " opens a quote that runs on to the middle of a field in line ", number_,
                     "; close it or remove it");
        }
      }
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
      file_.fail("line ", line, " has ", counted(fields_.size(), "field"), " where ", dialect_.field_count,
                 " are expected; ",
                 too_many ? "put quotes round a field that holds the separator" : "complete or remove it");
    }
    const std::string_view text = fields_[dialect_.columns[rating_column]];
    const std::optional<double> value = number_in(text);
    if (!value || std::abs(*value) > max_rating) {
      file_.fail("line ", line, " has the rating \"", as_utf8(text.substr(0, 40)),
                 "\", which is not a number within +-", static_cast<int>(max_rating),
                 value ? "; name the columns in a header" : "; correct or remove the line");
    }
    if (result_.rows.size() == max_ratings) file_.fail("has more than the limit of ", max_ratings, " ratings");
    result_.rows.push_back({result_.user_ids.number_of(id(user_column, line)),
                            result_.item_ids.number_of(id(item_column, line)), static_cast<float>(*value)});
    last_row_line_ = line;
  }

  std::string_view id(column which, std::uint64_t line) {
    const std::string_view text = fields_[dialect_.columns[which]];
    if (text.empty()) file_.fail("line ", line, " has no ", column_names[which], "; correct or remove the line");
    if (is_spreadsheet_error(text)) {
      file_.fail("line ", line, " has a spreadsheet's error value for its ", column_names[which],
                 "; correct or remove the line");
    }
    if (text.size() > max_id_bytes) {
      file_.fail("line ", line, " has an id longer than the limit of ", max_id_bytes, " bytes");
    }
    if (text.size() > 4 && text.substr(text.size() - 4, 2) == "E+" && number_in(text)) {
      file_.fail("line ", line, " has the ", column_names[which], " ", text,
                 ", which a spreadsheet has rounded, so that different ids look alike; export the column as text");
    }
    // Text from a web page may have a no-break space where other rows have a plain one.
    constexpr std::string_view no_break = "\xc2\xa0";
    if (text.find(no_break) == std::string_view::npos) return text;
    spaced_ = text;
    for (std::size_t at = 0; (at = spaced_.find(no_break, at)) != std::string::npos;) spaced_.replace(at, 2, " ");
    return spaced_;
  }

  text_lines file_;
  std::vector<numbered_line> opening_;
  std::size_t replayed_ = 0;
  std::uint64_t number_ = 0;
  std::uint64_t last_row_line_ = 0;
  std::uint64_t comments_ = 0;
  dialect dialect_;
  fields fields_;
  std::string record_;
  std::string spaced_;
  ratings result_;
};

/// `path` is a file, or a MovieLens folder.
inline ratings read_ratings(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return ratings_reader(path).read();
  for (const char* name : {"ratings.csv", "ratings.dat", "u.data"}) {
    const std::filesystem::path file = std::filesystem::path(path) / name;
    if (std::filesystem::exists(file, ignored)) return ratings_reader(file.string()).read();
  }
  throw lockstep::error(lockstep::error_kind::data,
                        path + ": is a folder with no ratings.csv, ratings.dat or u.data; name the file of ratings");
}

}  // namespace embedding
