// Reads a text file line by line, whatever its encoding and line ends, gzipped or not, in bounded memory.
#pragma once

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "embedding/text.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

inline constexpr std::size_t max_line_bytes = std::size_t{1} << 16U;
inline constexpr std::uint64_t max_file_bytes = std::uint64_t{16} << 30U;

inline void append_utf8(std::uint32_t code, std::string& out) {
  const unsigned trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>(trailing == 0 ? code : (0xff80U >> trailing) | code >> (6 * trailing));
  for (unsigned i = trailing; i-- > 0;) out += static_cast<char>(0x80U | (code >> (6 * i) & 0x3fU));
}

/// The text as it is if it is UTF-8, and otherwise taken as Latin-1.
inline std::string as_utf8(std::string_view text) {
  int owed = 0;
  bool valid = true;
  std::string converted;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool continues = (byte & 0xc0U) == 0x80;
    valid = valid && continues == (owed > 0) && byte < 0xf5;
    owed = continues ? owed - 1 : byte >= 0xf0 ? 3 : byte >= 0xe0 ? 2 : byte >= 0xc0 ? 1 : 0;
    append_utf8(byte, converted);
  }
  return valid && owed == 0 ? std::string(text) : converted;
}

class text_lines {
 public:
  explicit text_lines(std::string path) : path_(std::move(path)), file_(gzopen(path_.c_str(), "rb"), gzclose) {
    if (!file_) fail("cannot be opened: ", std::strerror(errno));
  }

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const {
    throw lockstep::error(lockstep::error_kind::data, concat(path_, ": ", pieces...));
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
        fail("line ", number_ + 1, " is longer than the limit of ", max_line_bytes,
             " bytes; is this a file of ratings?");
      }
      // One more byte tells a lone CR from a CRLF.
      if (length + 1 < rest.size() || ended_) {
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
    constexpr unsigned chunk_bytes = 1U << 18U;
    chunk_.resize(chunk_bytes);
    const int got = gzread(file_.get(), chunk_.data(), chunk_bytes);
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) fail("cannot be read: ", std::strerror(errno));
    if (got < 0 || status != Z_OK) fail("is a gzip file that is damaged or cut short");
    chunk_.resize(static_cast<std::size_t>(got));
    ended_ = chunk_.size() < chunk_bytes;
    if (bytes_ == 0) detect_encoding();
    bytes_ += chunk_.size();
    if (bytes_ > max_file_bytes) fail("is larger than the limit of ", max_file_bytes >> 30U, " GiB");

    const std::size_t old_size = text_.size();
    unit_bytes_ == 1 ? static_cast<void>(text_ += chunk_) : decode();
    if (const std::size_t zero = text_.find('\0', old_size); zero != std::string::npos) {
      const auto lines = std::count(text_.begin(), text_.begin() + static_cast<std::ptrdiff_t>(zero), '\n');
      fail("line ", number_ + 1 + static_cast<std::uint64_t>(lines), " holds a zero byte, so this is not a text file");
    }
  }

  /// UTF-16 and UTF-32 show by their mark, or else by where their zero bytes are.
  void detect_encoding() {
    using namespace std::string_view_literals;
    const std::string_view start = std::string_view(chunk_).substr(0, 4);
    if (start == "PK\3\4" || start == "\xd0\xcf\x11\xe0") {
      fail("is a zip archive or a spreadsheet; unpack it, or save it as CSV");
    }
    if (start.size() < 4) return;
    const auto zero = [&](std::size_t i) { return start[i] == '\0'; };
    if (start == "\xff\xfe\0\0"sv || start == "\0\0\xfe\xff"sv) {
      unit_bytes_ = 4;
    } else if (start.substr(0, 2) == "\xff\xfe" || start.substr(0, 2) == "\xfe\xff" ||
               (zero(0) != zero(1) && zero(0) == zero(2) && zero(1) == zero(3))) {
      unit_bytes_ = 2;
    }
    big_endian_ = zero(0) || start[0] == '\xfe';
  }

  void decode() {
    if (chunk_.size() % unit_bytes_ != 0)
      fail("is UTF-", 8 * unit_bytes_, " text that ends in the middle of a character");
    for (std::size_t i = 0; i < chunk_.size(); i += unit_bytes_) {
      std::uint32_t code = 0;
      for (std::size_t k = 0; k < unit_bytes_; ++k) {
        code = code << 8U | static_cast<unsigned char>(chunk_[i + (big_endian_ ? k : unit_bytes_ - 1 - k)]);
      }
      if ((code & ~0x3ffU) == 0xd800) {
        high_surrogate_ = code & 0x3ffU;
      } else {
        append_utf8((code & ~0x3ffU) == 0xdc00 ? 0x10000 + (high_surrogate_ << 10U | (code & 0x3ffU)) : code, text_);
      }
    }
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  std::string chunk_;
  std::string text_;
  std::size_t at_ = 0;
  std::uint64_t number_ = 0;
  std::uint64_t bytes_ = 0;
  std::size_t unit_bytes_ = 1;
  std::uint32_t high_surrogate_ = 0;
  bool big_endian_ = false;
  bool ended_ = false;
};

}  // namespace embedding
