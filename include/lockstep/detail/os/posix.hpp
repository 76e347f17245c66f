// Thin, owning wrappers over the few system calls that several layers share.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "lockstep/detail/os/fork.hpp"
#include "lockstep/error.hpp"

namespace lockstep::detail {

/// A child that the program forks does not get the descriptor, and finds this empty.
class unique_fd {
 public:
  unique_fd() noexcept = default;
  explicit unique_fd(int fd) noexcept { reset(fd); }
  unique_fd(unique_fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), owner_(other.owner_) {}
  unique_fd& operator=(unique_fd&& other) noexcept {
    const int taken = std::exchange(other.fd_, -1);
    reset();
    fd_ = taken;
    owner_ = other.owner_;
    return *this;
  }
  ~unique_fd() { reset(); }

  int get() const noexcept { return owner_.is_inherited() ? -1 : fd_; }
  explicit operator bool() const noexcept { return get() >= 0; }
  void reset(int fd = -1) noexcept {
    if (get() >= 0) {
      fork_registry::set_owned(fd_, false);
      ::close(fd_);
    }
    if (fd >= 0) fork_registry::set_owned(fd, true);
    fd_ = fd;
    owner_ = {};
  }

 private:
  int fd_ = -1;
  process_mark owner_;
};

inline std::string errno_text(int code) {
  return concat(std::generic_category().message(code), code == EMFILE ? "; raise the limit with ulimit -n" : "");
}

/// Owns what a call that makes a descriptor returned, or throws with `errno`.
inline unique_fd checked_fd(int fd, const char* action) {
  if (fd >= 0) return unique_fd(fd);
  const int code = errno;
  throw error(error_kind::system, concat("cannot ", action, ": ", errno_text(code)));
}

struct fd_pair {
  unique_fd first;   ///< A pipe's reading end.
  unique_fd second;  ///< A pipe's writing end.
};

inline fd_pair make_pipe(int flags = 0) {
  std::array<int, 2> ends{-1, -1};
  const int result = ::pipe2(ends.data(), O_CLOEXEC | flags);
  return {checked_fd(result < 0 ? result : ends[0], "make a pipe"), unique_fd(ends[1])};
}

inline double monotonic_seconds() noexcept {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

/// Seconds that this process was awake for. A job that is suspended as a whole (Ctrl-Z, a scheduler's
/// preemption) must not find its deadlines passed when it resumes. Read it at least twice a second.
class awake_clock {
 public:
  double now() noexcept {
    const double real = monotonic_seconds();
    awake_ += std::min(real - std::exchange(last_, real), 1.0);
    return awake_;
  }

 private:
  double last_ = monotonic_seconds();
  double awake_ = 0;
};

/// For `poll` and `epoll_wait`: rounded up, so that a short wait does not spin.
inline int timeout_milliseconds(double seconds) noexcept {
  return static_cast<int>(std::clamp(seconds, 0.0, 3600.0) * 1000) + (seconds > 0 ? 1 : 0);
}

/// Returns when a descriptor is ready, a signal arrives, or `seconds` have passed.
inline void poll_for(pollfd* watched, std::size_t count, double seconds) noexcept {
  ::poll(watched, count, timeout_milliseconds(seconds));
}

inline void pause_for(double seconds) noexcept { poll_for(nullptr, 0, seconds); }

inline bool write_fully(int fd, std::string_view bytes) noexcept {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {
      pollfd writable{fd, POLLOUT, 0};
      poll_for(&writable, 1, 1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

inline std::string notice_line(std::string_view text) { return concat("lockstep: ", text, "\n"); }

/// One write to stderr, so that the lines of different ranks do not tear.
inline void print_notice(std::string_view text) noexcept { write_fully(STDERR_FILENO, notice_line(text)); }

/// A daemon may be started with these closed. Our sockets would take their numbers, and receive what is printed.
inline void fill_standard_descriptors() noexcept {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0 && ::open("/dev/null", O_RDWR) < 0) return;
  }
}

/// A file of /proc or /sys without its last newline; empty if it cannot be read.
inline std::string read_system_file(const std::string& path) {
  const unique_fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t got = 0; file && (got = ::read(file.get(), block.data(), block.size())) > 0;) {
    text.append(block.data(), static_cast<std::size_t>(got));
  }
  if (!text.empty() && text.back() == '\n') text.pop_back();
  return text;
}

inline std::uint64_t random_word() {
  std::uint64_t word = 0;
  while (::getrandom(&word, sizeof word, 0) != sizeof word) {
    if (errno != EINTR) throw error(error_kind::system, concat("cannot get random bytes: ", errno_text(errno)));
  }
  return word;
}

inline std::string this_host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// The whole of `text` as a decimal number.
inline std::optional<long long> parse_integer(std::string_view text) noexcept {
  long long value = 0;
  const char* const begin = text.data();
  const auto [stop, failure] = std::from_chars(begin, begin + text.size(), value);
  if (failure != std::errc() || stop != begin + text.size()) return std::nullopt;
  return value;
}

inline std::vector<std::string_view> split_text(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; (end = text.find(separator)) != std::string_view::npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

}  // namespace lockstep::detail
