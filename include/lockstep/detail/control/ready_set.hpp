// Waits for any of many descriptors, at a cost that grows only with those that are ready. With `poll`, each of N ranks'
// messages would cost rank 0 a look at all N connections.
#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

/// It borrows the descriptors. One that is closed leaves the set, though its key may still come up for a moment.
class ready_set {
 public:
  /// One wait gives at most `most` keys.
  explicit ready_set(std::size_t most)
      : set_(checked_fd(::epoll_create1(EPOLL_CLOEXEC), "watch the ranks' connections")), events_(most + 1) {}

  /// Adds a descriptor, or changes its key or what is wanted of it.
  LOCKSTEP_DETAIL_COLD void watch(const pollfd& wanted, std::uint64_t key) {
    if (wanted.fd < 0) return;
    epoll_event event{};
    event.events = (wanted.events & POLLOUT) != 0 ? EPOLLIN | EPOLLOUT : EPOLLIN;
    event.data.u64 = key;
    if (::epoll_ctl(set_.get(), EPOLL_CTL_MOD, wanted.fd, &event) == 0) return;
    if (::epoll_ctl(set_.get(), EPOLL_CTL_ADD, wanted.fd, &event) != 0) checked_fd(-1, "watch a rank's connection");
  }

  /// The keys of those that are ready. None if a signal arrives, or `seconds` pass.
  LOCKSTEP_DETAIL_COLD const std::vector<std::uint64_t>& wait(double seconds) {
    const int milliseconds = timeout_milliseconds(seconds);
    const int count = ::epoll_wait(set_.get(), events_.data(), static_cast<int>(events_.size()), milliseconds);
    keys_.resize(static_cast<std::size_t>(std::max(count, 0)));
    for (std::size_t i = 0; i < keys_.size(); ++i) keys_[i] = events_[i].data.u64;
    return keys_;
  }

 private:
  unique_fd set_;
  std::vector<epoll_event> events_;
  std::vector<std::uint64_t> keys_;
};

}  // namespace lockstep::detail
