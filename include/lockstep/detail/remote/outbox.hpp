// What a rank is sending to each other rank. A frame goes straight from its sender's memory to the link. Only what a
// stopped or starved peer does not take is copied and parked, so that the sender can go on.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "lockstep/detail/remote/links.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe.
class outbox {
 public:
  outbox(links& out, int ranks) : links_(out), routes_(static_cast<std::size_t>(ranks)) {}

  /// Each is counted before it leaves.
  std::uint64_t frames() const noexcept { return frames_.load(); }
  bool has_backlog() const noexcept { return backlogs_.load() != 0; }
  std::size_t parked_bytes(int peer) const noexcept {
    return routes_[static_cast<std::size_t>(peer)].parked_bytes.load();
  }

  /// Returns once the pieces have been read. While there is no room it asks `keeps_waiting(has_moved, bytes_left)`.
  template <class Wait>
  void send(int peer, span<piece> frame, Wait keeps_waiting) {
    route& to = routes_[static_cast<std::size_t>(peer)];
    const std::lock_guard lock(to.sending);
    ++frames_;
    unsent_bytes rest(frame);
    // Only between frames may the notes join the stream.
    for (bool has_moved = to.has_backlog.load(std::memory_order_relaxed) && flush(peer, to);; has_moved = false) {
      has_moved |= write_parked(peer, to);
      if (to.parked.empty()) has_moved |= links_.write(peer, rest);
      if (rest.left() == 0) return;
      if (to.is_stalled || !keeps_waiting(has_moved, rest.left())) return park(to, rest);
    }
  }

  /// A small frame, for the next `flush`. It does not wait.
  void post_note(int peer, std::string_view frame) {
    route& to = routes_[static_cast<std::size_t>(peer)];
    const std::lock_guard lock(to.noting);
    ++frames_;
    to.notes += frame;
    set_backlog(to, true);
  }

  /// Sends what it can of the backlog without waiting. Returns whether that was anything.
  bool flush() {
    bool has_moved = false;
    for (std::size_t peer = 0; has_backlog() && peer < routes_.size(); ++peer) {
      if (!routes_[peer].has_backlog.load()) continue;
      const std::unique_lock lock(routes_[peer].sending, std::try_to_lock);
      if (lock) has_moved |= flush(static_cast<int>(peer), routes_[peer]);
    }
    return has_moved;
  }

 private:
  struct route {
    std::mutex sending;
    std::list<std::string> parked;
    std::size_t parked_done = 0;  ///< Of the first.
    std::atomic<std::size_t> parked_bytes{0};
    bool is_stalled = false;

    std::mutex noting;
    std::string notes;
    std::atomic<bool> has_backlog{false};  ///< In either.
  };

  // These three need the route's `sending`.
  bool write_parked(int peer, route& to) {
    bool has_moved = false;
    for (; !to.parked.empty(); to.parked.pop_front(), to.parked_done = 0) {
      const std::string& first = to.parked.front();
      piece left{first.data() + to.parked_done, first.size() - to.parked_done};
      unsent_bytes rest({&left, 1});
      has_moved |= links_.write(peer, rest);
      to.parked_done = first.size() - rest.left();
      if (rest.left() != 0) break;
      to.parked_bytes -= first.size();
    }
    if (has_moved) to.is_stalled = false;
    return has_moved;
  }

  bool flush(int peer, route& to) {
    bool has_moved = write_parked(peer, to);
    if (!to.parked.empty()) return has_moved;
    std::unique_lock lock(to.noting);
    if (!to.notes.empty()) {
      to.parked_bytes += to.parked.emplace_back(std::exchange(to.notes, {})).size();
      lock.unlock();
      has_moved |= write_parked(peer, to);
      lock.lock();
    }
    set_backlog(to, !to.parked.empty() || !to.notes.empty());
    return has_moved;
  }

  LOCKSTEP_DETAIL_COLD void park(route& to, unsent_bytes& rest) {
    std::string& copy = to.parked.emplace_back(rest.left(), '\0');
    rest.take(copy.data(), copy.size());
    to.parked_bytes += copy.size();
    to.is_stalled = true;
    const std::lock_guard lock(to.noting);
    set_backlog(to, true);
    links_.bell().rings.advance();
  }

  /// With the route's `noting`.
  void set_backlog(route& to, bool has_any) noexcept {
    if (to.has_backlog.exchange(has_any) != has_any) backlogs_ += has_any ? 1 : -1;
  }

  links& links_;
  std::vector<route> routes_;
  std::atomic<int> backlogs_{0};
  std::atomic<std::uint64_t> frames_{0};
};

}  // namespace lockstep::detail::rpc
