// Builds messages without iostreams, which are slow to compile and follow the user's locale.
#pragma once

#include <array>
#include <cstdio>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

#include "lockstep/detail/base/attributes.hpp"

namespace lockstep::detail {

/// One argument of `concat`. It borrows text and defers formatting, so a call site stays small.
class text_piece {
 public:
  text_piece(const char* text) noexcept : text_(text) {}
  text_piece(std::string_view text) noexcept : text_(text) {}
  text_piece(const std::string& text) noexcept : text_(text) {}
  text_piece(const char& letter) noexcept : text_(&letter, 1) {}

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>  // NOLINT(modernize-avoid-c-arrays)
  text_piece(Number number) noexcept {
    if constexpr (std::is_floating_point_v<Number>) {
      form_ = form::real;
      real_ = static_cast<double>(number);
    } else {
      form_ = std::is_signed_v<Number> ? form::signed_whole : form::unsigned_whole;
      whole_ = static_cast<unsigned long long>(static_cast<long long>(number));
    }
  }

  void append_to(std::string& out) const {
    std::array<char, 32> digits{};
    switch (form_) {
      case form::text: out += text_; return;
      case form::real: std::snprintf(digits.data(), digits.size(), "%g", real_); break;
      case form::signed_whole:
        std::snprintf(digits.data(), digits.size(), "%lld", static_cast<long long>(whole_));
        break;
      case form::unsigned_whole: std::snprintf(digits.data(), digits.size(), "%llu", whole_); break;
    }
    out += digits.data();
  }

 private:
  enum class form : unsigned char { text, real, signed_whole, unsigned_whole };
  form form_ = form::text;
  std::string_view text_;
  unsigned long long whole_ = 0;
  double real_ = 0;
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
