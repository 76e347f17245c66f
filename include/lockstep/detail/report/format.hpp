// Figures and names as text, whatever the program's locale.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/text.hpp"

namespace lockstep::detail::reporting {

/// `part / whole`, or 0 where there is no whole.
inline double ratio(double part, double whole) noexcept { return whole > 0 ? part / whole : 0; }

/// With up to 9 `places`. Every figure of a report is finite and not negative; anything else is written as 0.
LOCKSTEP_DETAIL_COLD inline std::string decimal(double value, std::size_t places = 0) {
  if (!is_finite(value) || value < 0) value = 0;
  for (std::size_t place = 0; place < places; ++place) value *= 10;
  std::string digits = concat(static_cast<unsigned long long>(std::min(value + 0.5, 1e19)));
  if (places == 0) return digits;
  if (digits.size() <= places) digits.insert(0, places + 1 - digits.size(), '0');
  return digits.insert(digits.size() - places, 1, '.');
}

LOCKSTEP_DETAIL_COLD inline std::string three_digits(double value, const char* unit) {
  return concat(decimal(value, value < 10 ? 2 : value < 100 ? 1 : 0), unit);
}

LOCKSTEP_DETAIL_COLD inline std::string percent(double share) { return concat(decimal(100 * share), "%"); }

LOCKSTEP_DETAIL_COLD inline std::string duration(double seconds) {
  if (seconds >= 1) return three_digits(seconds, " s");
  return seconds >= 1e-3 ? three_digits(seconds * 1e3, " ms") : three_digits(seconds * 1e6, " us");
}

LOCKSTEP_DETAIL_COLD inline std::string byte_count(double bytes) {
  if (bytes < 1024) return concat(decimal(bytes), " B");
  if (bytes < 0x1p20) return three_digits(bytes / 0x1p10, " KiB");
  return bytes < 0x1p30 ? three_digits(bytes / 0x1p20, " MiB") : three_digits(bytes / 0x1p30, " GiB");
}

/// The length of the valid UTF-8 character that `text` starts with, or 0.
LOCKSTEP_DETAIL_COLD inline std::size_t character_length(std::string_view text) noexcept {
  const auto byte = [&](std::size_t at) -> unsigned { return static_cast<unsigned char>(text[at]); };
  if (byte(0) < 0x80) return 1;
  const std::size_t length = byte(0) >= 0xF0 ? 4 : byte(0) >= 0xE0 ? 3 : 2;
  if (byte(0) < 0xC2 || byte(0) > 0xF4 || text.size() < length) return 0;
  unsigned code = byte(0) & (0x7FU >> length);
  for (std::size_t at = 1; at < length; ++at) {
    if ((byte(at) & 0xC0U) != 0x80) return 0;
    code = code << 6U | (byte(at) & 0x3FU);
  }
  const bool overlong = code < (length == 4 ? 0x10000U : length == 3 ? 0x800U : 0x80U);
  return overlong || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF) ? 0 : length;
}

enum class markup : unsigned char { json, html };

/// A user's text for a JSON string or a page. A byte that is not UTF-8 becomes the replacement character.
LOCKSTEP_DETAIL_COLD inline std::string escaped(std::string_view text, markup language) {
  constexpr const char* hex = "0123456789abcdef";
  const std::string_view special = language == markup::json ? "\"\\<" : "\"'<>&";
  std::string out;
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    const unsigned first = static_cast<unsigned char>(text[0]);
    if (length == 0) {
      out += "\xEF\xBF\xBD";
    } else if (first < 0x20 || special.find(text[0]) != std::string_view::npos) {
      const bool json = language == markup::json;
      out += concat(json ? "\\u00" : "&#x", hex[first >> 4U], hex[first & 15U], json ? "" : ";");
    } else {
      out += text.substr(0, length);
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return out;
}

/// Appends what `concat` would give.
LOCKSTEP_DETAIL_COLD inline void append(std::string& out, std::initializer_list<text_piece> pieces) {
  for (const text_piece& piece : pieces) piece.append_to(out);
}

}  // namespace lockstep::detail::reporting
