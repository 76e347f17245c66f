// Builds messages without iostreams, which are slow to compile and follow the user's locale.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

#include "lockstep/detail/base/attributes.hpp"

namespace lockstep::detail {

/// One argument of `concat`. It borrows text and defers formatting. Messages have thousands, so it is two words.
class text_piece {
 public:
  text_piece(const char* text) noexcept : text_(text), size_(terminated) {}
  text_piece(std::string_view text) noexcept : text_(text.data()), size_(text.size()) {}
  text_piece(const std::string& text) noexcept : string_(&text), size_(in_string) {}
  text_piece(const char& letter) noexcept : text_(&letter), size_(1) {}
  text_piece(double number) noexcept : real_(number), size_(real) {}

  template <class Whole, class = std::enable_if_t<std::is_integral_v<Whole>>>  // NOLINT(modernize-avoid-c-arrays)
  text_piece(Whole number) noexcept
      : whole_(static_cast<long long>(number)), size_(std::is_signed_v<Whole> ? signed_whole : unsigned_whole) {}

  // NOLINTBEGIN(cppcoreguidelines-pro-type-union-access)
  // Set-up describes every tensor, so this is kept out of its cold caller.
  LOCKSTEP_DETAIL_OPAQUE void append_to(std::string& out) const {
    std::array<char, 32> digits{};
    switch (size_) {
      case terminated: out += text_; return;
      case in_string: out += *string_; return;
      case real: std::snprintf(digits.data(), digits.size(), "%g", real_); break;
      case signed_whole: out += std::to_string(whole_); return;
      case unsigned_whole: out += std::to_string(static_cast<unsigned long long>(whole_)); return;
      default: out += std::string_view(text_, size_); return;
    }
    out += digits.data();
  }
  // NOLINTEND(cppcoreguidelines-pro-type-union-access)

 private:
  /// Sizes that no text has, which say what else the piece holds.
  enum : std::size_t { terminated = SIZE_MAX - 4, in_string, real, signed_whole, unsigned_whole };

  union {
    const char* text_;
    const std::string* string_;
    long long whole_;
    double real_;
  };
  std::size_t size_;
};

LOCKSTEP_DETAIL_COLD inline std::string join_pieces(std::initializer_list<text_piece> pieces) {
  std::string out;
  for (const text_piece& piece : pieces) piece.append_to(out);
  return out;
}

/// Joins strings, characters and numbers.
template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  return join_pieces({text_piece(pieces)...});  // NOLINT(*-avoid-c-arrays): string literals
}

/// "1 rank", "2 ranks".
template <class Number>
std::string counted(Number count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace lockstep::detail
