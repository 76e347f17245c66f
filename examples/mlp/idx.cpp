#include "mlp/idx.hpp"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <string>
#include <system_error>

#include "common/gzip_limit.hpp"
#include "lockstep/lockstep.hpp"

namespace mlp {
namespace {

class idx_stream {
 public:
  explicit idx_stream(const std::string& path) : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) refuse("cannot be read: " + std::generic_category().message(errno));
    gzbuffer(file_.get(), 1U << 18U);
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw lockstep::error(lockstep::error_kind::data, path_ + " " + why);
  }

  /// Returns fewer bytes only at the end of the file.
  std::size_t read(std::uint8_t* to, std::size_t bytes) {
    const int count = gzread(file_.get(), to, static_cast<unsigned>(bytes));
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) refuse("cannot be read: " + std::generic_category().message(errno));
    if (status == Z_BUF_ERROR) refuse("is cut short within its gzip stream; copy it again");
    if (status != Z_OK || count < 0) refuse("is a damaged gzip file; copy it again");
    if (trainer::unpacks_too_far(file_.get())) refuse(trainer::gzip_refusal());
    return static_cast<std::size_t>(count);
  }

  std::array<std::uint8_t, 4> header_word() {
    std::array<std::uint8_t, 4> word{};
    if (read(word.data(), word.size()) != word.size()) refuse("is cut short within its header; copy it again");
    return word;
  }

 private:
  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

idx_array read_idx(const std::string& path) {
  idx_stream in(path);
  const auto magic = in.header_word();
  if (magic[0] != 0 || magic[1] != 0 || magic[3] == 0) in.refuse("is not an IDX file");
  if (magic[2] != 0x08) in.refuse("holds IDX type " + std::to_string(magic[2]) + "; only 8, unsigned bytes, is read");

  idx_array array;
  std::uint64_t size = 1;
  for (int axis = 0; axis < magic[3]; ++axis) {
    std::uint64_t extent = 0;
    for (const std::uint8_t byte : in.header_word()) extent = extent << 8U | byte;
    if (extent != 0 && size > UINT64_MAX / extent) in.refuse("has a header with an impossible size");
    array.shape.push_back(extent);
    size *= extent;
  }

  if (size > max_idx_bytes) {
    in.refuse("has a header that lists " + std::to_string(size) + " bytes, more than the limit of " +
              std::to_string(max_idx_bytes >> 30U) + " GiB");
  }

  // Memory grows with what arrives, so a damaged header cannot claim much of it.
  constexpr std::uint64_t chunk = std::uint64_t{1} << 22U;
  while (array.bytes.size() < size) {
    const std::size_t held = array.bytes.size();
    try {
      array.bytes.resize(held + std::min(chunk, size - held));
    } catch (const std::bad_alloc&) {
      in.refuse("has a header that lists " + std::to_string(size) +
                " bytes, which do not fit in this process's memory");
    }
    if (const std::size_t end = held + in.read(&array.bytes[held], array.bytes.size() - held);
        end < array.bytes.size()) {
      in.refuse("is cut short: it has " + std::to_string(end) + " of the " + std::to_string(size) +
                " bytes that its header lists; copy it again");
    }
  }
  // Reading past the end also makes zlib verify its checksum.
  if (std::uint8_t extra = 0; in.read(&extra, 1) != 0) in.refuse("is longer than its header says");
  return array;
}

}  // namespace mlp
