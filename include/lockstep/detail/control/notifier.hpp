// Decides who tells the user that the job failed, so that each terminal or log hears it once.
#pragma once

#include <sys/socket.h>
#include <sys/stat.h>

#include <string>

#include "lockstep/detail/control/fault.hpp"
#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// "descriptor:inode" of the socket on which our launcher hears causes. The inode shows whether a wrapper
/// script has closed the descriptor and something else has taken its number.
inline std::string name_launcher_socket(int fd) {
  struct stat facts{};
  return ::fstat(fd, &facts) == 0 && S_ISSOCK(facts.st_mode) ? concat(fd, ":", facts.st_ino) : "";
}

inline int find_launcher_socket(std::string_view name) {
  const auto fd = static_cast<int>(parse_integer(name.substr(0, name.find(':'))).value_or(-1));
  return fd >= 0 && name_launcher_socket(fd) == name ? fd : -1;
}

/// Besides causes, which are text, a rank sends its launcher this as it begins and ends its wait for the others.
struct joining_notice {
  int mark = 0;  ///< No text begins with a zero byte.
  int rank = 0;
  int waiting = 0;
};

struct notifier {
  bool silent = false;
  int launcher_socket = -1;
  pid_t launcher_process = 0;  ///< This rank's parent, if a launcher started it.
  /// The two lowest ranks that share this rank's stderr. The first prints, and the second only when the first is gone.
  int printing_rank = 0;
  int backup_printing_rank = 1;

  bool prints(int rank, const fault& about) const noexcept {
    return rank == (about.gone && about.rank == printing_rank ? backup_printing_rank : printing_rank);
  }

  void warn(std::string_view text) const noexcept {
    if (!silent) print_notice(text);
  }

  void tell_joining(int rank, bool waiting) const noexcept {
    const joining_notice notice{0, rank, waiting ? 1 : 0};
    while (launcher_socket >= 0 && ::send(launcher_socket, &notice, sizeof notice, MSG_NOSIGNAL) < 0) {
      if (errno != EINTR) return;
    }
  }

  /// Our launcher hears every rank and prints the first cause. Without it, print only if `print_here`.
  void tell(std::string_view cause, bool print_here) const noexcept {
    if (launcher_socket >= 0) {
      const bool heard = ::send(launcher_socket, cause.data(), cause.size(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
      if (heard || errno == EAGAIN) return;  // A full socket already holds a cause.
    }
    if (print_here) warn(cause);
  }
};

}  // namespace lockstep::detail
