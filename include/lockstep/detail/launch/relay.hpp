// Passes a rank's output on in whole lines, each with the rank's tag.
#pragma once

#include <climits>
#include <list>
#include <string>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// The launcher's stdout and stderr. It never blocks, so a pager or Ctrl-S cannot make the launcher deaf to signals.
/// One queue serves both, as they are often one file, in which lines must stay whole and in order.
class output_queue {
 public:
  bool empty() const noexcept { return texts_.empty(); }
  pollfd interest() const noexcept { return {empty() ? -1 : texts_.front().stream, POLLOUT, 0}; }
  bool has_reader(int stream) const noexcept { return !unread_[stream == STDERR_FILENO ? 1 : 0]; }
  /// Whether a write has failed although the stream has a reader, as on a full disk.
  bool has_lost_output() const noexcept { return has_lost_output_; }

  void push(int stream, std::string lines) {
    if (!lines.empty()) texts_.push_back({stream, std::move(lines)});
    flush();
  }

  void notice(std::string_view text) { push(STDERR_FILENO, notice_line(text)); }

  /// The job goes on, since its work is worth more than its log, and the disk may have room again later.
  void note_loss(std::string_view destination, int code) {
    if (std::exchange(has_lost_output_, true)) return;
    const std::string text = concat("cannot write the ranks' output to ", destination, ": ", errno_text(code),
                                    "; the job goes on, but its exit status will not be 0");
    texts_.push_back({STDERR_FILENO, notice_line(text)});
  }

  LOCKSTEP_DETAIL_COLD void flush() noexcept {
    while (!empty()) {
      pollfd writable = interest();
      poll_for(&writable, 1, 0);
      if (writable.revents == 0) return;
      const queued_text& next = texts_.front();
      // A writable pipe takes this much at once.
      std::string_view piece = std::string_view(next.lines).substr(written_, PIPE_BUF);
      if (const std::size_t end = piece.rfind('\n'); end != std::string_view::npos) piece = piece.substr(0, end + 1);
      const ssize_t taken = ::write(next.stream, piece.data(), piece.size());
      if (taken < 0 && (errno == EAGAIN || errno == EINTR)) return;
      if (taken < 0) note_failure(next.stream, errno);
      written_ = taken < 0 ? next.lines.size() : written_ + static_cast<std::size_t>(taken);
      if (written_ < next.lines.size()) continue;
      texts_.pop_front();
      written_ = 0;
    }
  }

 private:
  struct queued_text {
    int stream;
    std::string lines;
  };

  void note_failure(int stream, int code) {
    if (code == EPIPE || code == ECONNRESET) {
      unread_[stream == STDERR_FILENO ? 1 : 0] = true;
    } else {
      note_loss(stream == STDERR_FILENO ? "stderr" : "stdout", code);
    }
  }

  std::list<queued_text> texts_;
  std::size_t written_ = 0;  ///< Of the first text.
  std::array<bool, 2> unread_{};
  bool has_lost_output_ = false;
};

/// Where one stream of a rank goes.
struct output_route {
  bool is_shown = true;  ///< On the launcher's own stream.
  std::string tag;       ///< Before each line that is shown.
  unique_fd log;         ///< A file that gets it as it is.
};

class line_relay {
 public:
  /// A longer line is broken, so that a rank cannot fill the launcher's memory.
  static constexpr std::size_t longest_line = std::size_t{1} << 20U;

  line_relay(unique_fd from, int to, output_route route) : from_(std::move(from)), to_(to), route_(std::move(route)) {
    ::fcntl(from_.get(), F_SETFL, O_NONBLOCK);
  }

  /// While our own reader is behind, the rank waits as it would without us.
  pollfd interest(const output_queue& out) const noexcept { return {out.empty() ? from_.get() : -1, POLLIN, 0}; }

  /// Reads once, and says whether there was anything.
  LOCKSTEP_DETAIL_COLD bool pump(output_queue& out) {
    if (!from_) return false;
    std::array<char, 1U << 16U> block;
    const ssize_t got = ::read(from_.get(), block.data(), block.size());
    if (got == 0) close(out);
    if (got <= 0) return false;
    std::string_view rest(block.data(), static_cast<std::size_t>(got));
    if (route_.log && !write_fully(route_.log.get(), rest)) out.note_loss("a log file", errno);
    if (!route_.is_shown) return true;
    std::string lines;
    while (!rest.empty()) {
      const std::size_t length = std::min({rest.find('\n'), rest.size(), longest_line - partial_.size()});
      partial_ += rest.substr(0, length);
      if (length == rest.size()) break;
      lines += concat(route_.tag, std::exchange(partial_, {}), "\n");
      rest.remove_prefix(rest[length] == '\n' ? length + 1 : length);
    }
    out.push(to_, std::move(lines));
    // When our own reader has gone, the rank should learn it as it would without us.
    if (!out.has_reader(to_)) from_.reset();
    return true;
  }

  int stream() const noexcept { return to_; }

  /// What the rank has written so far still goes the old way.
  void reroute(output_route route, output_queue& out) {
    drain(out);
    route_ = std::move(route);
  }

  void finish(output_queue& out) {
    drain(out);
    close(out);
  }

 private:
  /// It returns even if something that the rank started keeps the pipe open and busy.
  void drain(output_queue& out) {
    for (int blocks = 0; blocks < 64 && pump(out);) ++blocks;
  }

  void close(output_queue& out) {
    if (!partial_.empty()) out.push(to_, concat(route_.tag, std::exchange(partial_, {}), "\n"));
    from_.reset();
  }

  unique_fd from_;
  int to_;
  output_route route_;
  std::string partial_;
};

}  // namespace lockstep::detail
