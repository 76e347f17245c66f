// A table's lines. The first are kept, so that its dialect can be told from them before they are read as rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "embedding/dialect.hpp"
#include "embedding/fields.hpp"
#include "embedding/text_lines.hpp"

namespace embedding {

inline constexpr std::uint64_t max_record_lines = 1000;
inline constexpr std::size_t max_opening_lines = 10'000;
inline constexpr std::size_t max_opening_bytes = std::size_t{32} << 20U;

class text_records {
 public:
  explicit text_records(std::string path) : file_(std::move(path)) {}

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const {
    file_.fail(pieces...);
  }

  const text_lines& lines() const noexcept { return file_; }
  const std::vector<numbered_line>& opening() const noexcept { return opening_; }
  bool has_read_past_opening() const noexcept { return file_.number() > last_opening_line_; }
  /// Of the line that was given last, from 1.
  std::uint64_t number() const noexcept { return number_; }

  /// Keeps 300 lines, or 1 MiB of long ones, and the comments among them. `see(number, line)` gets blank ones too.
  template <class See>
  void read_opening(const See& see) {
    std::size_t plain = 0;
    std::size_t plain_bytes = 0;
    std::size_t bytes = 0;
    const auto has_room = [&] { return opening_.size() < max_opening_lines && bytes < max_opening_bytes; };
    for (std::string_view line; plain < 300 && plain_bytes < 1U << 20U && has_room() && file_.next(line);) {
      see(file_.number(), line);
      if (trimmed(line).empty()) continue;
      opening_.push_back({file_.number(), std::string(line)});
      plain += is_comment(line) ? 0 : 1;
      plain_bytes += is_comment(line) ? 0 : line.size();
      bytes += line.size();
    }
    last_opening_line_ = file_.number();
    if (opening_.empty()) fail("is empty");
    if (plain == 0 && !has_room()) {
      fail("opens with comments up to the limit of ", max_opening_lines, " lines or ", max_opening_bytes >> 20U,
           " MiB; remove some");
    }
  }

  /// `next` starts at this line of the opening.
  void start_at(std::size_t line) noexcept { replayed_ = line; }

  bool next(std::string_view& line) {
    if (replayed_ < opening_.size()) {
      number_ = opening_[replayed_].number;
      line = opening_[replayed_++].text;
      return true;
    }
    const bool found = file_.next(line);
    number_ = file_.number();
    return found;
  }

  /// A quoted field, such as a review, may hold line ends. Reads on until the quote that `line` leaves open is closed,
  /// and splits the whole record into `row`.
  void close_quote(std::string_view line, std::string_view separator, fields& row) {
    const std::uint64_t first_line = number_;
    record_ = line;
    for (bool closed = false; !closed;) {
      if (record_.size() > max_line_bytes || number_ - first_line >= max_record_lines || !next(line)) {
        fail("line ", first_line, " opens a quote that is not closed within ", max_line_bytes, " bytes or ",
             max_record_lines, " lines");
      }
      record_.append("\n").append(line);
      if (line.find('"') == std::string_view::npos) continue;
      closed = row.split(record_, separator);
      if (row.has_stray_quote()) {
        fail("line ", first_line, " opens a quote that runs on to the middle of a field in line ", number_,
             "; close it or remove it");
      }
    }
  }

 private:
  text_lines file_;
  std::vector<numbered_line> opening_;
  std::size_t replayed_ = 0;
  std::uint64_t number_ = 0;
  std::uint64_t last_opening_line_ = 0;
  std::string record_;
};

}  // namespace embedding
