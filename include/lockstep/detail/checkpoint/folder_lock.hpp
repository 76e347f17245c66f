// The lock by which one job at a time saves to a folder. The kernel drops it when its process ends in any way.
#pragma once

#include <sys/file.h>
#include <sys/stat.h>

#include <string>
#include <utility>

#include "lockstep/detail/os/atomic_file.hpp"

namespace lockstep::detail {

/// The file stays when the lock goes: removing it would let two jobs lock two files of one name.
class folder_lock {
 public:
  enum class outcome : std::uint8_t { taken, busy, unsupported };

  explicit folder_lock(const std::string& folder) {
    const std::string path = path_in(folder);
    file_.reset(::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    const int code = errno;
    // In a folder that several users write, the file may be another's.
    if (!file_ && code == EACCES) file_.reset(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!file_) throw_file_error("write in the folder", folder, code);
  }

  /// `holder` says who has the lock to those that find it busy.
  outcome try_to_take(const std::string& holder) const {
    const bool is_taken = ::flock(file_.get(), LOCK_EX | LOCK_NB) == 0;
    if (!is_taken && errno == EWOULDBLOCK) return outcome::busy;
    if (::ftruncate(file_.get(), 0) == 0 && holder.size() <= largest_file_allowed()) write_fully(file_.get(), holder);
    return is_taken ? outcome::taken : outcome::unsupported;
  }

  /// For a holder that has been put out of its job, and may never wake to let go. See `succession`.
  static void take_away(const std::string& folder) noexcept { ::unlink(path_in(folder).c_str()); }

  static std::string holder_of(const std::string& folder) { return read_system_file(path_in(folder)); }

  std::string holder() const {
    std::string text(400, '\0');
    const ssize_t size = ::pread(file_.get(), text.data(), text.size(), 0);
    text.resize(size < 0 ? 0 : static_cast<std::size_t>(size));
    return text;
  }

  /// By its file, so the folder may have been renamed, or removed and made again.
  bool is_of(const std::string& folder) const {
    struct stat own{};
    struct stat found{};
    return ::fstat(file_.get(), &own) == 0 && ::stat(path_in(folder).c_str(), &found) == 0 &&
           own.st_dev == found.st_dev && own.st_ino == found.st_ino;
  }

 private:
  static std::string path_in(const std::string& folder) { return folder + "/.lock"; }

  unique_fd file_;
};

}  // namespace lockstep::detail
