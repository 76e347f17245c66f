// Passes a rank's output on in whole lines, each with the rank's tag.
#pragma once

#include <string>

#include "lockstep/job/posix.hpp"

namespace lockstep::detail {

class line_relay {
 public:
  /// A longer line is broken, so that a rank cannot fill the launcher's memory.
  static constexpr std::size_t longest_line = std::size_t{1} << 20U;

  line_relay(unique_fd from, int to, std::string tag) : from_(std::move(from)), to_(to), tag_(std::move(tag)) {
    ::fcntl(from_.get(), F_SETFL, O_NONBLOCK);
  }

  pollfd interest() const noexcept { return {from_.get(), POLLIN, 0}; }

  /// Reads once, and says whether there was anything.
  bool pump() {
    if (!from_) return false;
    std::array<char, 1U << 16U> block;
    const ssize_t got = ::read(from_.get(), block.data(), block.size());
    if (got == 0) close();
    if (got <= 0) return false;
    std::string lines;
    for (std::string_view rest(block.data(), static_cast<std::size_t>(got)); !rest.empty();) {
      const std::size_t length = std::min({rest.find('\n'), rest.size(), longest_line - partial_.size()});
      partial_ += rest.substr(0, length);
      if (length == rest.size()) break;
      lines += concat(tag_, std::exchange(partial_, {}), "\n");
      rest.remove_prefix(rest[length] == '\n' ? length + 1 : length);
    }
    // When our own reader has gone, the rank should learn it as it would without us.
    if (!write_fully(to_, lines)) from_.reset();
    return true;
  }

  /// Passes on what is left, even if something that the rank started keeps the pipe open and busy.
  void finish() {
    for (int blocks = 0; blocks < 64 && pump();) ++blocks;
    close();
  }

 private:
  void close() {
    if (!partial_.empty()) write_fully(to_, concat(tag_, std::exchange(partial_, {}), "\n"));
    from_.reset();
  }

  unique_fd from_;
  int to_;
  std::string tag_;
  std::string partial_;
};

}  // namespace lockstep::detail
