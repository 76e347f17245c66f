// Reads the file of --items: a table with each item's id and title.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "embedding/dialect.hpp"
#include "embedding/fields.hpp"
#include "embedding/ratings.hpp"
#include "embedding/text.hpp"
#include "embedding/text_records.hpp"

namespace embedding {

class titles_reader {
 public:
  titles_reader(const std::string& path, const ratings& rated) : file_(path), rated_(rated), titles_(rated.items) {}

  /// A title for each of the ratings' items, empty where the file has none.
  std::vector<std::string> read() && {
    file_.read_opening([](std::uint64_t, std::string_view) {});
    choose_separator();
    find_header();
    for (std::string_view line; file_.next(line);) read_record(line);
    if (!first_id_) file_.fail("has a header or comments, and no rows");
    if (!has_rated_item_) {
      file_.fail("has none of the rated items: its ids are like \"", printable(*first_id_),
                 "\", and the ratings' like \"", printable(rated_.item_id(0)), "\"; write them alike. ",
                 how_to_name_columns);
    }
    if (found_ == 0) file_.fail("has no titles in column ", title_column_ + 1, ". ", how_to_name_columns);
    if (numbers_ == found_ || (header_.empty() && 2 * numbers_ > found_)) {
      file_.fail("has numbers in column ", title_column_ + 1,
                 ", where titles are expected; is this the file of items? ", how_to_name_columns);
    }
    return std::move(titles_);
  }

 private:
  static constexpr const char* how_to_name_columns =
      R"(Put the id first and the title second, or name them "item" and "title" in a header)";

  /// In a header, the column of titles and that of ids. Several, if names tie.
  std::vector<std::size_t> title_columns() const {
    return fields_named(row_, {"title", "movietitle", "booktitle", "name", "itemname", "moviename", "productname"},
                        rating_column);
  }
  std::vector<std::size_t> id_columns() const {
    const std::vector<std::size_t> named = fields_named(row_, item_column);
    return named.empty() || named == title_columns() ? fields_named(row_, {"id"}, item_column) : named;
  }

  /// Titles and genres hold separators too. The right one cuts most lines alike, and sets a rated item's id apart.
  void choose_separator() {
    std::size_t best_score = 0;
    for (const std::string_view separator : separators) {
      if (separator == " ") continue;
      std::map<std::size_t, std::size_t> scores;
      for (const numbered_line& line : file_.opening()) {
        if (is_comment(line.text) || !row_.split(line.text, separator)) continue;
        if (row_.used() < 2 || row_.size() > max_columns) continue;
        const bool is_header = !title_columns().empty() && !id_columns().empty();
        scores[row_.size()] += is_header ? file_.opening().size() : rated_.find_item(row_[0]) ? 3 : 1;
      }
      for (const auto& [count, score] : scores) {
        if (score <= best_score) continue;
        best_score = score;
        separator_ = separator;
        field_count_ = count;
      }
    }
    if (best_score == 0) {
      file_.fail("line ", file_.opening().front().number, " and those after it are not rows of an id and a title, ",
                 "separated by commas, semicolons, tabs, bars or ::");
    }
  }

  /// It stands above the first row of a rated item, and may be a comment.
  void find_header() {
    for (std::size_t i = 0; i < file_.opening().size(); ++i) {
      const numbered_line& line = file_.opening()[i];
      row_.split(without_comment_mark(line.text), separator_);
      if (row_.used() < 2 || row_.size() > max_columns) continue;
      const bool fits = row_.size() == field_count_ && !is_comment(line.text);
      if (fits && (is_whole_number(row_[0]) || rated_.find_item(row_[0]))) return;
      const std::vector<std::size_t> titles = title_columns();
      const std::vector<std::size_t> ids = id_columns();
      const bool names_both = !titles.empty() && !ids.empty();
      if (!names_both && (!fits || (titles.empty() && ids.empty()))) continue;
      if (titles.size() > 1 || ids.size() > 1) {
        file_.fail("line ", line.number, " names two ", ids.size() > 1 ? "item" : "title", " columns; rename one");
      }
      if (titles.empty()) {
        file_.fail("line ", line.number, R"( names no title column; call one "title". Is this the file of items?)");
      }
      id_column_ = !ids.empty() ? ids[0] : titles[0] == 0 ? 1 : 0;
      title_column_ = titles[0];
      field_count_ = row_.size();
      header_ = line.text;
      return file_.start_at(i + 1);
    }
  }

  void read_record(std::string_view line) {
    const std::uint64_t number = file_.number();
    const bool closed = row_.split(line, separator_);
    if ((is_comment(line) && !rated_.find_item(row_[id_column_])) || line == header_) return;
    if (!closed) file_.close_quote(line, separator_, row_);
    if (row_.used() == 0) return;
    if (!first_id_) first_id_ = row_[id_column_].substr(0, 40);
    const std::optional<std::uint32_t> item = rated_.find_item(with_plain_spaces(row_[id_column_], spaced_));
    has_rated_item_ = has_rated_item_ || item;
    if (!has_rated_item_ && header_.empty()) return;  // it may be text above the rows
    // Fields that are missing at the end cannot have moved the first two.
    const std::size_t least = std::max(id_column_, title_column_) == 1 ? 2 : field_count_;
    if (row_.size() < least || row_.used() > field_count_) {
      file_.fail("line ", number, " has ", counted(row_.size(), "field"), " where ", field_count_, " are expected; ",
                 row_.size() < least ? "complete or remove it" : "put quotes round a title that holds the separator");
    }
    if (item && !row_[title_column_].empty()) keep(*item, row_[title_column_], number);
  }

  void keep(std::uint32_t item, std::string_view title, std::uint64_t line) {
    if (titles_[item] == title) return;
    const bool is_number = number_in(title).has_value();
    // A file of ratings repeats its ids too, and is better refused for its numbers.
    if (!titles_[item].empty() && !is_number) {
      file_.fail("line ", line, " gives the item \"", printable(rated_.item_id(item)), "\" a second title; keep one");
    }
    titles_[item] = title;
    ++found_;
    numbers_ += is_number ? 1 : 0;
  }

  text_records file_;
  const ratings& rated_;
  std::string_view separator_;
  std::size_t field_count_ = 0;
  std::size_t id_column_ = 0;
  std::size_t title_column_ = 1;
  std::string header_;
  std::optional<std::string> first_id_;
  bool has_rated_item_ = false;
  fields row_;
  std::string spaced_;
  std::vector<std::string> titles_;
  std::size_t found_ = 0;
  std::size_t numbers_ = 0;
};

}  // namespace embedding
