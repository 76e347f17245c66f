// Files that appear whole or not at all, and folders that survive a power cut.
#pragma once

#include <sys/resource.h>
#include <sys/stat.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

[[noreturn]] LOCKSTEP_DETAIL_COLD inline void throw_file_error(const char* verb, const std::string& path,
                                                               int code = errno) {
  throw error(error_kind::data, concat("cannot ", verb, " ", path, ": ", errno_text(code)));
}

LOCKSTEP_DETAIL_COLD inline std::string folder_of(const std::string& path) {
  const std::size_t slash = path.rfind('/', path.find_last_not_of('/'));
  return slash == std::string::npos ? "." : path.substr(0, std::max<std::size_t>(slash, 1));
}

inline bool is_folder(const std::string& path) noexcept {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode);
}

/// Makes a folder's list of names durable. File systems that cannot do so answer EINVAL.
LOCKSTEP_DETAIL_COLD inline void sync_folder(const std::string& folder) {
  const unique_fd descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!descriptor || (::fsync(descriptor.get()) != 0 && errno != EINVAL)) throw_file_error("flush", folder);
}

/// Creates a folder and its missing parents, durably.
LOCKSTEP_DETAIL_COLD inline void make_folder(const std::string& folder) {
  if (is_folder(folder)) return;
  const std::string parent = folder_of(folder);
  if (parent != folder) make_folder(parent);
  if (::mkdir(folder.c_str(), 0777) != 0) {
    const int code = errno;
    if (!is_folder(folder)) throw_file_error("create the folder", folder, code == EEXIST ? ENOTDIR : code);
  }
  sync_folder(parent);
}

/// A write past this many bytes would end the process with SIGXFSZ.
inline std::uint64_t largest_file_allowed() noexcept {
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY ? UINT64_MAX : limit.rlim_cur;
}

inline void require_file_size_allowed(const std::string& path, std::uint64_t bytes, std::uint64_t allowed) {
  if (bytes <= allowed) return;
  throw error(error_kind::data,
              concat("cannot write ", path, ": ", errno_text(EFBIG), "; this process's files may have ",
                     counted(allowed, "byte"), ", so raise the limit with ulimit -f"));
}

/// The start of the name that a file has until it is whole.
inline constexpr const char* partial_prefix = ".partial-";

/// Replaces `path` at `commit`, and otherwise leaves it as it was.
class atomic_file {
 public:
  LOCKSTEP_DETAIL_COLD explicit atomic_file(std::string path, std::string_view prefix = partial_prefix)
      : path_(std::move(path)), target_(path_) {
    struct stat status{};
    const bool exists = ::stat(path_.c_str(), &status) == 0;
    if (exists) {
      if (!S_ISREG(status.st_mode)) throw error(error_kind::data, concat("cannot write ", path_, ": it is not a file"));
      std::array<char, PATH_MAX> resolved{};  // A symbolic link stays one.
      if (::realpath(path_.c_str(), resolved.data()) == nullptr) throw_file_error("write", path_);
      target_ = resolved.data();
    }
    temporary_ = concat(folder_of(target_), "/", prefix, random_word());
    // A file with no name vanishes with a killed process. NFS has no such files.
    if (::access("/proc/self/fd", X_OK) == 0) {
      descriptor_ = unique_fd(::open(folder_of(target_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
    }
    if (!descriptor_) {
      descriptor_ = unique_fd(::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
      if (!descriptor_) throw_file_error("write", path_);
      has_name_ = true;
    }
    if (exists) ::fchmod(descriptor_.get(), status.st_mode & 0777U);
  }

  atomic_file(const atomic_file&) = delete;
  atomic_file& operator=(const atomic_file&) = delete;

  ~atomic_file() {
    if (has_name_) ::unlink(temporary_.c_str());
  }

  void append(std::string_view bytes) {
    require_file_size_allowed(path_, size_ += bytes.size(), allowed_);
    if (!write_fully(descriptor_.get(), bytes)) throw_file_error("write", path_);
  }

  /// `last_check` runs once the file is whole under its temporary name, and may throw.
  LOCKSTEP_DETAIL_COLD void commit(const std::function<void()>& last_check = {}) {
    if (::fsync(descriptor_.get()) != 0) throw_file_error("write", path_);
    if (!has_name_) {
      const std::string open_file = concat("/proc/self/fd/", descriptor_.get());
      if (::linkat(AT_FDCWD, open_file.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
        throw_file_error("write", path_);
      }
      has_name_ = true;
    }
    if (last_check) last_check();
    if (std::rename(temporary_.c_str(), target_.c_str()) != 0) throw_file_error("write", path_);
    has_name_ = false;
    sync_folder(folder_of(target_));
  }

  /// After a `commit` that has thrown: whether another process had removed the file under its temporary name.
  bool was_removed() const noexcept { return has_name_ && ::access(temporary_.c_str(), F_OK) != 0 && errno == ENOENT; }

 private:
  std::string path_;
  std::string target_;
  std::string temporary_;
  unique_fd descriptor_;
  std::uint64_t size_ = 0;
  std::uint64_t allowed_ = largest_file_allowed();
  bool has_name_ = false;
};

LOCKSTEP_DETAIL_COLD inline void replace_file(const std::string& path, std::string_view contents,
                                              const std::function<void()>& last_check = {}) {
  atomic_file file(path);
  file.append(contents);
  file.commit(last_check);
}

}  // namespace lockstep::detail
