// Builds messages.
#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

namespace embedding {

template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

/// "1 line", "2 lines".
inline std::string counted(std::uint64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

/// The fewest digits that read back as this number.
inline std::string digits_of(float number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

/// UTF-8 with its control characters as escapes such as \x1B, so that a user's text cannot steer a terminal.
inline std::string printable(std::string_view text) {
  constexpr std::string_view hex = "0123456789ABCDEF";
  std::string shown;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool upper_control = text[i] == '\xc2' && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80;
    const auto code = static_cast<unsigned char>(text[upper_control ? ++i : i]);
    if (upper_control || code < ' ' || code == 0x7f) {
      shown += {'\\', 'x', hex[code / 16], hex[code % 16]};
    } else {
      shown += text[i];
    }
  }
  return shown;
}

}  // namespace embedding
