// A connection that carries whole control messages and never blocks.
#pragma once

#include <sys/socket.h>

#include <array>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/detail/control/wire.hpp"
#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

enum class message_kind : std::uint32_t {
  // Start-up, in order.
  greeting,
  hello,
  admitted,
  welcome,
  refusal,
  // From a rank's monitor to the coordinator.
  status,
  last_status,
  own_fault,
  contribution,
  claim,
  leaving,
  // From the coordinator to a monitor.
  heartbeat,
  status_request,
  outcome,
  job_failed,
  released,
  // Between launchers, which also send `job_failed` and `leaving`.
  rank_absent,
  launcher_lost,
  launcher_interrupted,
  // For the live report: from the coordinator, and the answer.
  records_request,
  records,
};

struct control_message {
  message_kind kind{};
  std::string body;
};

/// The most that a stranger may send, and the most that a member of the job may.
constexpr std::size_t largest_hello = std::size_t{16} << 10U;
constexpr std::size_t largest_control_message = std::size_t{64} << 20U;

/// A message as it travels. Copies share the bytes, so one that waits on many links is held once.
class control_frame {
 public:
  struct head {
    message_kind kind;
    std::uint32_t size;
  };

  control_frame(message_kind kind, std::string_view body)
      : bytes_(std::make_shared<std::string>(
            concat(wire_writer().put(head{kind, static_cast<std::uint32_t>(body.size())}).bytes(), body))) {}

  const std::string& bytes() const noexcept { return *bytes_; }

 private:
  std::shared_ptr<std::string> bytes_;
};

/// Whole messages that a link has taken or given, in both directions together.
struct link_traffic {
  // Heartbeats and statuses are left out of these, since their number depends on the time that has passed.
  std::uint64_t messages = 0;
  std::uint64_t bytes = 0;
  std::uint64_t heartbeat_bytes = 0;

  void add(const control_frame::head& message) noexcept {
    const std::uint64_t size = sizeof message + message.size;
    if (message.kind == message_kind::status || message.kind == message_kind::heartbeat) {
      heartbeat_bytes += size;
    } else {
      ++messages;
      bytes += size;
    }
  }
};

class control_link {
 public:
  control_link() = default;
  explicit control_link(unique_fd socket, std::size_t limit = largest_control_message)
      : socket_(std::move(socket)), limit_(limit) {}

  /// False once the other end has gone, or has sent more than the limit, and all before that has been received.
  bool open() const noexcept { return static_cast<bool>(socket_); }
  void close() noexcept {
    socket_.reset();
    outbox_.clear();
  }

  void set_limit(std::size_t limit) noexcept { limit_ = limit; }
  bool backlogged() const noexcept { return !outbox_.empty(); }
  const link_traffic& traffic() const noexcept { return traffic_; }
  pollfd interest() const noexcept {
    return {socket_.get(), static_cast<short>(backlogged() ? POLLIN | POLLOUT : POLLIN), 0};
  }

  /// What the socket does not take now waits for `flush`.
  void send(const control_frame& frame) {
    if (!open()) return;
    traffic_.add(wire_reader(frame.bytes()).get<control_frame::head>());
    outbox_.push_back({frame, 0});
    flush();
  }
  void send(message_kind kind, std::string_view body = {}) { send(control_frame(kind, body)); }

  LOCKSTEP_DETAIL_COLD void flush() noexcept {
    while (backlogged()) {
      outgoing& next = outbox_.front();
      const std::string_view rest = std::string_view(next.frame.bytes()).substr(next.sent);
      const ssize_t sent = ::send(socket_.get(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      if (sent < 0) {
        // A broken socket stays open, since the other end's last message may still be unread.
        if (errno != EAGAIN && errno != EINTR) outbox_.clear();
        return;
      }
      next.sent += static_cast<std::size_t>(sent);
      if (next.sent == next.frame.bytes().size()) outbox_.pop_front();
    }
  }

  /// The next message, if all of it has arrived. It reads no further, so `poll` tells whether there is more.
  LOCKSTEP_DETAIL_COLD std::optional<control_message> receive() {
    if (!fill(reinterpret_cast<char*>(&head_), sizeof head_, head_filled_)) return std::nullopt;
    if (head_.size > limit_) {
      close();
      return std::nullopt;
    }
    incoming_.body.resize(head_.size);
    if (!fill(incoming_.body.data(), head_.size, body_filled_)) return std::nullopt;
    incoming_.kind = head_.kind;
    traffic_.add(head_);
    head_filled_ = body_filled_ = 0;
    return std::exchange(incoming_, {});
  }

  /// Waits up to `seconds` for the next message.
  LOCKSTEP_DETAIL_COLD std::optional<control_message> receive_within(double seconds) {
    for (awake_clock clock;;) {
      flush();
      auto message = receive();
      const double left = seconds - clock.now();
      if (message || !open() || left <= 0) return message;
      pollfd watched = interest();
      poll_for(&watched, 1, std::min(left, 0.25));
    }
  }

 private:
  struct outgoing {
    control_frame frame;
    std::size_t sent;
  };

  LOCKSTEP_DETAIL_COLD bool fill(char* data, std::size_t size, std::size_t& filled) noexcept {
    while (open() && filled < size) {
      const ssize_t got = ::recv(socket_.get(), data + filled, size - filled, MSG_DONTWAIT);
      if (got <= 0) {
        if (got == 0 || (errno != EAGAIN && errno != EINTR)) close();
        return false;
      }
      filled += static_cast<std::size_t>(got);
    }
    return open();
  }

  unique_fd socket_;
  std::size_t limit_ = 0;
  std::list<outgoing> outbox_;
  link_traffic traffic_;
  control_frame::head head_{};
  std::size_t head_filled_ = 0;
  std::size_t body_filled_ = 0;
  control_message incoming_;
};

inline fd_pair make_socket_pair(int type = SOCK_STREAM) {
  std::array<int, 2> ends{-1, -1};
  const int result = ::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data());
  return {checked_fd(result < 0 ? result : ends[0], "make a pair of sockets"), unique_fd(ends[1])};
}

}  // namespace lockstep::detail
