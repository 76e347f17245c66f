// A file's text as UTF-8, a chunk at a time. zlib unpacks it if it is gzipped, and ICU decodes it.
#pragma once

#include <unicode/ucnv.h>
#include <unicode/ucnv_cb.h>
#include <zlib.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "common/gzip_limit.hpp"
#include "embedding/text.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

inline constexpr std::uint64_t max_file_bytes = std::uint64_t{16} << 30U;

class text_file {
 public:
  explicit text_file(std::string path) : path_(std::move(path)), file_(gzopen(path_.c_str(), "rb"), gzclose) {
    if (!file_) fail("cannot be opened: ", std::strerror(errno));
  }

  text_file(const text_file&) = delete;
  text_file& operator=(const text_file&) = delete;
  ~text_file() = default;

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const {
    throw lockstep::error(lockstep::error_kind::data, concat(path_, ": ", pieces...));
  }

  bool ended() const noexcept { return ended_; }

  void append_chunk(std::string& text) {
    const bool first = bytes_ == 0;
    read_chunk();
    UErrorCode status = U_ZERO_ERROR;
    if (first) {
      const char* declared =
          ucnv_detectUnicodeSignature(chunk_.data(), static_cast<std::int32_t>(chunk_.size()), nullptr, &status);
      from_.reset(ucnv_open(declared, &status));
      to_.reset(ucnv_open("UTF-8", &status));
      western_.reset(ucnv_open("windows-1252", &status));
      // Either way, ids which differ in bytes that are no character stay different.
      if (declared == nullptr) {
        ucnv_setToUCallBack(from_.get(), read_as_western, this, nullptr, nullptr, &status);
      } else {
        ucnv_setToUCallBack(from_.get(), UCNV_TO_U_CALLBACK_ESCAPE, UCNV_ESCAPE_C, nullptr, nullptr, &status);
      }
    }
    const char* source = chunk_.data();
    char* target = decoded_.data();
    ucnv_convertEx(to_.get(), from_.get(), &target, target + decoded_.size(), &source, source + chunk_.size(),
                   pivot_.data(), &pivot_source_, &pivot_target_, pivot_.data() + pivot_.size(),
                   static_cast<UBool>(first), static_cast<UBool>(ended_), &status);
    if (U_FAILURE(status) != 0) fail("cannot be decoded: ", u_errorName(status));
    text.append(decoded_.data(), target);
  }

 private:
  static constexpr unsigned chunk_bytes = 1U << 18U;
  using converter = std::unique_ptr<UConverter, void (*)(UConverter*)>;

  /// Reads bytes that are not UTF-8 as Windows-1252, which has Latin-1's letters and a character for every byte.
  static void read_as_western(const void* file, UConverterToUnicodeArgs* to, const char* bytes, std::int32_t size,
                              UConverterCallbackReason reason, UErrorCode* status) {
    if (reason > UCNV_IRREGULAR) return;  // the converter is being reset or closed
    *status = U_ZERO_ERROR;
    std::array<UChar, 8> letters{};
    UConverter* western = static_cast<const text_file*>(file)->western_.get();
    const std::int32_t count = ucnv_toUChars(western, letters.data(), letters.size(), bytes, size, status);
    ucnv_cbToUWriteUChars(to, letters.data(), count, 0, status);
  }

  void read_chunk() {
    chunk_.resize(chunk_bytes);
    const int got = gzread(file_.get(), chunk_.data(), chunk_bytes);
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) fail("cannot be read: ", std::strerror(errno));
    if (got < 0 || status != Z_OK) fail("is a gzip file that is damaged or cut short");
    chunk_.resize(static_cast<std::size_t>(got));
    ended_ = chunk_.size() < chunk_bytes;
    const std::string_view start = std::string_view(chunk_).substr(0, bytes_ == 0 ? 4 : 0);
    if (start == "PK\3\4" || start == "\xd0\xcf\x11\xe0") {
      fail("is a zip archive or a spreadsheet; unpack it, or save it as CSV");
    }
    bytes_ += chunk_.size();
    if (bytes_ > max_file_bytes) fail("is larger than the limit of ", max_file_bytes >> 30U, " GiB");
    if (trainer::unpacks_too_far(file_.get())) fail(trainer::gzip_refusal());
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  std::string chunk_;
  std::uint64_t bytes_ = 0;
  bool ended_ = false;

  converter from_{nullptr, ucnv_close};
  converter to_{nullptr, ucnv_close};
  converter western_{nullptr, ucnv_close};
  std::string decoded_ = std::string(std::size_t{5} * chunk_bytes, '\0');  // an escape takes four bytes
  std::array<UChar, 4096> pivot_{};
  UChar* pivot_source_ = pivot_.data();
  UChar* pivot_target_ = pivot_.data();
};

}  // namespace embedding
