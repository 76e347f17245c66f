// Splits a line into fields, and reads a field as a number.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace embedding {

inline bool is_digit(char letter) noexcept { return letter >= '0' && letter <= '9'; }
inline bool is_blank(char letter) noexcept { return letter == ' ' || letter == '\t' || letter == '\x1a'; }
inline bool starts_with(std::string_view text, std::string_view start) noexcept {
  return text.substr(0, start.size()) == start;
}

/// Without blanks at either end: no-break and zero-width spaces too.
inline std::string_view trimmed(std::string_view text) noexcept {
  for (std::size_t before = 0; before != text.size();) {
    while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
    while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
    before = text.size();
    if (text.empty() || ((text.front() | text.back()) & 0x80) == 0) break;
    for (const std::string_view space : {"\xc2\xa0", "\xe2\x80\x8b", "\xe2\x80\xaf"}) {
      if (starts_with(text, space)) text.remove_prefix(space.size());
      if (text.size() >= space.size() && text.substr(text.size() - space.size()) == space)
        text.remove_suffix(space.size());
    }
  }
  return text;
}

/// Text from a web page may have a no-break space where other rows have a plain one. The result may borrow `scratch`.
inline std::string_view with_plain_spaces(std::string_view text, std::string& scratch) {
  constexpr std::string_view no_break = "\xc2\xa0";
  if (text.find(no_break) == std::string_view::npos) return text;
  scratch = text;
  for (std::size_t at = 0; (at = scratch.find(no_break, at)) != std::string::npos;) scratch.replace(at, 2, " ");
  return scratch;
}

/// A finite number, with a decimal point or a decimal comma.
inline std::optional<double> number_in(std::string_view field) noexcept {
  std::array<char, 64> digits;  // NOLINT(*-member-init)
  std::size_t size = 0;
  if (starts_with(field, "\xe2\x88\x92")) {  // the typographic minus
    digits[size++] = '-';
    field.remove_prefix(3);
  } else if (starts_with(field, "+")) {
    field.remove_prefix(1);
  }
  if (field.empty() || field.size() >= digits.size()) return std::nullopt;
  for (const char letter : field) digits[size++] = letter == ',' ? '.' : letter;
  double value = 0;
  const auto [end, status] = std::from_chars(digits.data(), digits.data() + size, value);
  if (status != std::errc() || end != digits.data() + size || !std::isfinite(value)) return std::nullopt;
  return value;
}

inline bool is_whole_number(std::string_view field) noexcept {
  return !field.empty() && std::all_of(field.begin(), field.end(), is_digit);
}

/// The fields of one record. A separator of " " stands for any run of blanks.
class fields {
 public:
  /// False if a quote is still open at the end. The fields borrow from `record` and from this object.
  bool split(std::string_view record, std::string_view separator) {
    fields_.clear();
    unquoted_.clear();
    stray_quote_ = false;
    unquoted_.reserve(record.size());  // so that it never moves under the views
    const bool spaces = separator == " ";
    const auto separates = [&](std::size_t at) {
      if (spaces) return is_blank(record[at]);
      return record[at] == separator[0] && (separator.size() == 1 || starts_with(record.substr(at), separator));
    };
    for (std::size_t at = 0; at <= record.size(); at += separator.size()) {
      while (at < record.size() && is_blank(record[at]) && (spaces || !separates(at))) ++at;
      const std::size_t begin = at;
      const std::size_t unquoted_begin = unquoted_.size();
      if (at < record.size() && record[at] == '"' && !unquote(record, at)) return false;
      const std::size_t after_quotes = at;
      while (at < record.size() && !separates(at)) ++at;
      const bool quoted = after_quotes != begin && trimmed(record.substr(after_quotes, at - after_quotes)).empty();
      if (!quoted && unquoted_.find('\n', unquoted_begin) != std::string::npos) stray_quote_ = true;
      fields_.push_back(
          trimmed(quoted ? std::string_view(unquoted_).substr(unquoted_begin) : record.substr(begin, at - begin)));
    }
    if (spaces && fields_.back().empty()) fields_.pop_back();
    return true;
  }

  /// Whether a quote ran over a line end, to one that has text after it and so was not meant to close it.
  bool has_stray_quote() const noexcept { return stray_quote_; }
  std::size_t size() const noexcept { return fields_.size(); }
  /// The number of fields up to the last that holds something.
  std::size_t used() const noexcept {
    std::size_t count = fields_.size();
    while (count > 0 && fields_[count - 1].empty()) --count;
    return count;
  }
  std::string_view operator[](std::size_t i) const noexcept {
    return i < fields_.size() ? fields_[i] : std::string_view();
  }

 private:
  bool unquote(std::string_view record, std::size_t& at) {
    for (++at; at < record.size(); ++at) {
      if (record[at] == '"') {
        ++at;
        if (at == record.size() || record[at] != '"') return true;
      }
      unquoted_ += record[at];
    }
    return false;
  }

  std::vector<std::string_view> fields_;
  std::string unquoted_;
  bool stray_quote_ = false;
};

}  // namespace embedding
