// Files that are read at any offset, and files that are written with their checksum.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/crc32.hpp"
#include "lockstep/detail/os/atomic_file.hpp"
#include "lockstep/error.hpp"

namespace lockstep::detail {

/// Large tensors move through buffers of this size.
inline constexpr std::size_t file_chunk_bytes = std::size_t{4} << 20U;

struct file_digest {
  std::uint64_t bytes = 0;
  std::uint32_t crc = 0;

  void add(const void* data, std::size_t size) noexcept {
    bytes += size;
    crc = extend_crc32(crc, data, size);
  }
};

class input_file {
 public:
  // O_NONBLOCK, so that a named pipe is refused rather than waited for.
  explicit input_file(std::string path)
      : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status{};
    if (descriptor_.get() < 0 || ::fstat(descriptor_.get(), &status) != 0) throw_file_error("read", path_);
    if (!S_ISREG(status.st_mode)) throw error(error_kind::data, concat("cannot read ", path_, ": it is not a file"));
    size_ = static_cast<std::uint64_t>(status.st_size);
  }

  const std::string& path() const noexcept { return path_; }
  std::uint64_t size() const noexcept { return size_; }

  void read(void* to, std::size_t bytes, std::uint64_t offset) const {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count =
          ::pread(descriptor_.get(), static_cast<char*>(to) + done, bytes - done, static_cast<off_t>(offset + done));
      if (count < 0 && errno != EINTR) throw_file_error("read", path_);
      if (count == 0) throw error(error_kind::data, concat(path_, " was cut short while it was being read"));
      if (count > 0) done += static_cast<std::size_t>(count);
    }
  }

  std::string text(std::uint64_t offset, std::size_t bytes) const {
    std::string result(bytes, '\0');
    read(result.data(), bytes, offset);
    return result;
  }

  file_digest digest() const {
    file_digest result;
    std::vector<char> chunk(std::min<std::uint64_t>(size_, file_chunk_bytes));
    while (result.bytes < size_) {
      const std::size_t bytes = std::min<std::uint64_t>(size_ - result.bytes, chunk.size());
      read(chunk.data(), bytes, result.bytes);
      result.add(chunk.data(), bytes);
    }
    return result;
  }

 private:
  std::string path_;
  unique_fd descriptor_;
  std::uint64_t size_ = 0;
};

/// An `atomic_file` that takes the digest of what it is given.
class output_file {
 public:
  explicit output_file(std::string path) : file_(std::move(path)) {}

  void append(const void* data, std::size_t bytes) {
    file_.append({static_cast<const char*>(data), bytes});
    digest_.add(data, bytes);
  }

  file_digest commit(const std::function<void()>& last_check = {}) {
    file_.commit(last_check);
    return digest_;
  }

 private:
  atomic_file file_;
  file_digest digest_;
};

}  // namespace lockstep::detail
