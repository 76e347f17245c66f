// A connection that carries whole control messages and never blocks.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <list>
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
};

struct control_message {
  message_kind kind{};
  std::string body;
  unique_fd descriptor;
};

/// The most that a stranger may send, and the most that a member of the job may.
constexpr std::size_t largest_hello = std::size_t{16} << 10U;
constexpr std::size_t largest_control_message = std::size_t{64} << 20U;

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
  pollfd interest() const noexcept {
    return {socket_.get(), static_cast<short>(backlogged() ? POLLIN | POLLOUT : POLLIN), 0};
  }

  /// What the socket does not take now waits for `flush`. A descriptor is copied, over a Unix socket only.
  void send(message_kind kind, std::string_view body = {}, int descriptor = -1) {
    if (!open()) return;
    wire_writer head;
    head.put(frame_head{kind, static_cast<std::uint32_t>(body.size())});
    outbox_.push_back({concat(head.bytes(), body), 0, descriptor < 0 ? unique_fd() : duplicate_fd(descriptor)});
    flush();
  }

  LOCKSTEP_DETAIL_COLD void flush() noexcept {
    while (backlogged()) {
      outgoing& next = outbox_.front();
      const ssize_t sent = send_some(next);
      if (sent < 0) {
        // A broken socket stays open, since the other end's last message may still be unread.
        if (errno != EAGAIN && errno != EINTR) outbox_.clear();
        return;
      }
      next.descriptor.reset();
      next.sent += static_cast<std::size_t>(sent);
      if (next.sent == next.bytes.size()) outbox_.pop_front();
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
  struct frame_head {
    message_kind kind;
    std::uint32_t size;
  };

  struct outgoing {
    std::string bytes;
    std::size_t sent;
    unique_fd descriptor;
  };

  /// One run of bytes, with room for one descriptor.
  struct packet {
    iovec bytes;
    msghdr header{};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> room{};

    packet(char* data, std::size_t size, bool with_descriptor) noexcept : bytes{data, size} {
      header.msg_iov = &bytes;
      header.msg_iovlen = 1;
      if (!with_descriptor) return;
      header.msg_control = room.data();
      header.msg_controllen = CMSG_LEN(sizeof(int));
    }
  };

  LOCKSTEP_DETAIL_COLD ssize_t send_some(outgoing& next) noexcept {
    packet out(next.bytes.data() + next.sent, next.bytes.size() - next.sent, static_cast<bool>(next.descriptor));
    if (cmsghdr* rights = CMSG_FIRSTHDR(&out.header)) {
      const int fd = next.descriptor.get();
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      rights->cmsg_len = CMSG_LEN(sizeof fd);
      std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }
    return ::sendmsg(socket_.get(), &out.header, MSG_DONTWAIT | MSG_NOSIGNAL);
  }

  LOCKSTEP_DETAIL_COLD bool fill(char* data, std::size_t size, std::size_t& filled) noexcept {
    while (open() && filled < size) {
      packet in(data + filled, size - filled, true);
      const ssize_t got = ::recvmsg(socket_.get(), &in.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
      if (got <= 0) {
        if (got == 0 || (errno != EAGAIN && errno != EINTR)) close();
        return false;
      }
      filled += static_cast<std::size_t>(got);
      cmsghdr* rights = CMSG_FIRSTHDR(&in.header);
      if (rights != nullptr && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS) {
        int fd = -1;
        std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
        incoming_.descriptor.reset(fd);
      }
    }
    return open();
  }

  unique_fd socket_;
  std::size_t limit_ = 0;
  std::list<outgoing> outbox_;
  frame_head head_{};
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
