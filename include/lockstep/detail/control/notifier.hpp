// Decides who tells the user that the job failed, so that each terminal or log hears it once.
#pragma once

#include <sys/socket.h>
#include <sys/stat.h>

#include <string>

#include "lockstep/detail/control/survival_messages.hpp"
#include "lockstep/detail/os/sigterm.hpp"
#include "lockstep/detail/os/socket.hpp"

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

/// What a rank returns that has stopped in good order after SIGTERM. It is not a failure.
constexpr int stopped_status = 128 + SIGTERM;

/// Besides causes, which are text, a rank sends its launcher these.
struct rank_notice {
  enum class kind : std::uint8_t {
    joining,          ///< It begins or ends its wait for the others. `value` is 1 if the launcher is its parent.
    catches_sigterm,  ///< So the signal alone does not explain a failure.
    calls_run,        ///< `value` is the status of its last call.
  };

  std::uint8_t mark = 0;  ///< No text begins with a zero byte.
  kind what = kind::joining;
  std::int16_t value = 0;
  int rank = 0;
  int waiting = 0;
};

struct notifier {
  bool silent = false;
  int launcher_socket = -1;
  int survival_socket = -1;    ///< Only in a job that the launcher may replace with one of its survivors.
  const char* loss_hint = "";  ///< Follows the first line of a cause that is a lost rank.
  pid_t launcher_process = 0;  ///< This rank's parent, if a launcher without such a socket started it.
  const sigterm_catcher* sigterm = nullptr;
  /// The two lowest ranks that share this rank's stderr. The first prints, and the second only when the first is gone.
  int printing_rank = 0;
  int backup_printing_rank = 1;

  bool prints(int rank, const fault& about) const noexcept {
    return rank == (about.gone && about.rank == printing_rank ? backup_printing_rank : printing_rank);
  }

  /// SIGTERM ends a wrapper script at once, and the rank behind it goes on to save its work.
  bool has_lost_parent() const noexcept {
    return launcher_process != 0 && ::getppid() != launcher_process && (sigterm == nullptr || !sigterm->received());
  }

  /// Ends the warning of a stall.
  std::string outlook(double timeout) const {
    return concat(survival_socket >= 0 ? "; --min-ranks puts a stalled rank out after " : "; the job fails after ",
                  seconds_text(timeout));
  }

  void warn(std::string_view text) const noexcept {
    if (!silent) print_notice(text);
  }

  bool is_child_of_launcher() const noexcept {
    const auto launcher = launcher_socket < 0 ? std::nullopt : peer_of(launcher_socket);
    return launcher && launcher->pid == ::getppid();
  }

  void tell_joining(int rank, bool waiting) const noexcept {
    notify(rank, rank_notice::kind::joining, is_child_of_launcher() ? 1 : 0, waiting);
  }

  void notify(int rank, rank_notice::kind what, int value = 0, bool waiting = false) const noexcept {
    const rank_notice notice{0, what, static_cast<std::int16_t>(value), rank, waiting ? 1 : 0};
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

  /// A launcher that can go on without a rank speaks for itself, once it knows whether it will.
  LOCKSTEP_DETAIL_COLD void tell(const fault& cause, bool print_here) const {
    if (survival_socket >= 0) return survival_message::of(cause).send(survival_socket);
    std::string text = cause.as_error().what();
    tell(cause.gone ? text.insert(std::min(text.find('\n'), text.size()), loss_hint) : text, print_here);
  }
};

}  // namespace lockstep::detail
