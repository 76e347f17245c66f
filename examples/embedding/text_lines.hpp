// Reads a text file line by line, whatever its line ends, in bounded memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "embedding/text_file.hpp"

namespace embedding {

inline constexpr std::size_t max_line_bytes = std::size_t{1} << 16U;

class text_lines {
 public:
  explicit text_lines(std::string path) : file_(std::move(path)) {}

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const {
    file_.fail(pieces...);
  }

  /// Of the line that `next` gave last, from 1.
  std::uint64_t number() const noexcept { return number_; }

  /// The next line without its end, valid until the next call. False at the end of the file.
  bool next(std::string_view& line) {
    std::size_t length = 0;
    for (;;) {
      const std::string_view rest = std::string_view(text_).substr(at_);
      while (length < rest.size() && (rest[length] > '\r' || (rest[length] != '\n' && rest[length] != '\r'))) ++length;
      if (length > max_line_bytes) {
        fail("line ", number_ + 1, " is longer than the limit of ", max_line_bytes, " bytes; is this the right file?");
      }
      // One more byte tells a lone CR from a CRLF.
      if (length + 1 < rest.size() || file_.ended()) {
        if (rest.empty()) return false;
        line = rest.substr(0, length);
        at_ += std::min(rest.size(), length + (rest.substr(length, 2) == "\r\n" ? 2 : 1));
        ++number_;
        if (line.substr(0, 3) == "\xef\xbb\xbf") line.remove_prefix(3);  // on any line, as files get joined
        return true;
      }
      refill();
    }
  }

 private:
  void refill() {
    text_.erase(0, at_);
    at_ = 0;
    const std::size_t old_size = text_.size();
    file_.append_chunk(text_);
    if (const std::size_t zero = text_.find('\0', old_size); zero != std::string::npos) {
      const auto lines = std::count(text_.begin(), text_.begin() + static_cast<std::ptrdiff_t>(zero), '\n');
      fail("line ", number_ + 1 + static_cast<std::uint64_t>(lines),
           " holds a zero byte, so this is not text, or is UTF-16 with no byte order mark; save it as UTF-8");
    }
  }

  text_file file_;
  std::string text_;
  std::size_t at_ = 0;
  std::uint64_t number_ = 0;
};

}  // namespace embedding
