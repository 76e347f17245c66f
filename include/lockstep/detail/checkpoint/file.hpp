// Files that are read at any offset, and files that appear whole or not at all.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/crc32.hpp"
#include "lockstep/detail/os/posix.hpp"
#include "lockstep/error.hpp"

namespace lockstep::detail {

/// Large tensors move through buffers of this size.
inline constexpr std::size_t file_chunk_bytes = std::size_t{4} << 20U;

[[noreturn]] inline void throw_file_error(const char* verb, const std::string& path, int code = errno) {
  throw error(error_kind::data, concat("cannot ", verb, " ", path, ": ", std::generic_category().message(code)));
}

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

inline std::string folder_of(const std::filesystem::path& path) {
  return path.has_parent_path() ? path.parent_path().string() : ".";
}

/// Makes a folder's list of names durable. File systems that cannot do so answer EINVAL.
inline void sync_folder(const std::string& folder) {
  const unique_fd descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (descriptor.get() < 0 || (::fsync(descriptor.get()) != 0 && errno != EINVAL)) throw_file_error("flush", folder);
}

/// Creates a folder and its missing parents, durably.
inline void make_folder(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (std::filesystem::is_directory(folder, ignored)) return;
  if (folder.has_parent_path() && folder.parent_path() != folder) make_folder(folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) != 0) {
    const int code = errno;
    if (!std::filesystem::is_directory(folder, ignored)) throw_file_error("create the folder", folder.string(), code);
  }
  sync_folder(folder_of(folder));
}

/// Replaces `path` at `commit`, and otherwise leaves it as it was.
class atomic_file {
 public:
  explicit atomic_file(std::string path) : path_(std::move(path)), target_(path_) {
    struct stat status{};
    const bool exists = ::stat(path_.c_str(), &status) == 0;
    if (exists) {
      if (!S_ISREG(status.st_mode)) throw error(error_kind::data, concat("cannot write ", path_, ": it is not a file"));
      target_ = std::filesystem::canonical(path_).string();  // a symbolic link stays one
    }
    const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
    temporary_ = concat(folder_of(target_), "/.partial-", ::getpid(), "-", ::gettid(), "-", now);
    // A file with no name vanishes with a killed process. NFS has no such files.
    if (::access("/proc/self/fd", X_OK) == 0) {
      descriptor_ = unique_fd(::open(folder_of(target_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
    }
    if (descriptor_.get() < 0) {
      const int named = ::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
      if (named < 0) throw_file_error("write", path_);
      descriptor_ = unique_fd(named);
      has_name_ = true;
    }
    if (exists) ::fchmod(descriptor_.get(), status.st_mode & 0777U);
  }

  atomic_file(const atomic_file&) = delete;
  atomic_file& operator=(const atomic_file&) = delete;

  ~atomic_file() {
    if (has_name_) ::unlink(temporary_.c_str());
  }

  void append(const void* data, std::size_t bytes) {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count = ::write(descriptor_.get(), static_cast<const char*>(data) + done, bytes - done);
      if (count < 0 && errno != EINTR) throw_file_error("write", path_);
      if (count > 0) done += static_cast<std::size_t>(count);
    }
    digest_.add(data, bytes);
  }

  file_digest commit() {
    if (::fsync(descriptor_.get()) != 0) throw_file_error("write", path_);
    if (!has_name_) {
      const std::string open_file = concat("/proc/self/fd/", descriptor_.get());
      if (::linkat(AT_FDCWD, open_file.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
        throw_file_error("write", path_);
      }
      has_name_ = true;
    }
    if (std::rename(temporary_.c_str(), target_.c_str()) != 0) throw_file_error("write", path_);
    has_name_ = false;
    sync_folder(folder_of(target_));
    return digest_;
  }

 private:
  std::string path_;
  std::string target_;
  std::string temporary_;
  unique_fd descriptor_;
  bool has_name_ = false;
  file_digest digest_;
};

}  // namespace lockstep::detail
