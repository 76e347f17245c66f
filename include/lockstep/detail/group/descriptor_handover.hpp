// How the processes of one host pass an open file to each other.
#pragma once

#include <array>
#include <cstring>
#include <string>

#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/os/socket.hpp"

namespace lockstep::detail {

/// Where a member waits for a descriptor. Anyone on the host can send to it, but only the group knows the secret.
class descriptor_box {
 public:
  LOCKSTEP_DETAIL_COLD descriptor_box() : socket_(open()) {
    const socket_address own = address_of(name_);
    if (::bind(socket_.get(), own.raw(), own.length) != 0)
      throw error(error_kind::system, concat("cannot name a Unix socket: ", errno_text(errno)));
  }

  std::string card() const { return wire_writer().put(name_).put(secret_).bytes(); }

  /// It does not block. A sender's buffer holds what has not been read, so each descriptor gets a socket of its own.
  LOCKSTEP_DETAIL_COLD static void post(std::string_view card, int descriptor) {
    wire_reader in(card);
    socket_address to = address_of(in.get<std::uint64_t>());
    packet out;
    out.secret = in.get<std::uint64_t>();
    out.header.msg_name = to.raw();
    out.header.msg_namelen = to.length;
    cmsghdr rights{};
    rights.cmsg_len = CMSG_LEN(sizeof descriptor);
    rights.cmsg_level = SOL_SOCKET;
    rights.cmsg_type = SCM_RIGHTS;
    std::memcpy(out.room.data(), &rights, sizeof rights);
    std::memcpy(out.room.data() + CMSG_LEN(0), &descriptor, sizeof descriptor);
    ::sendmsg(open().get(), &out.header, MSG_NOSIGNAL);
  }

  /// Empty if none has come.
  LOCKSTEP_DETAIL_COLD unique_fd take() const noexcept {
    while (true) {
      packet in;
      if (::recvmsg(socket_.get(), &in.header, MSG_CMSG_CLOEXEC) < 0) return {};
      int descriptor = -1;
      if (in.header.msg_controllen != 0) std::memcpy(&descriptor, in.room.data() + CMSG_LEN(0), sizeof descriptor);
      unique_fd received(descriptor);
      if (in.secret == secret_) return received;
    }
  }

 private:
  struct packet {
    std::uint64_t secret = 0;
    iovec bytes{&secret, sizeof secret};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> room{};
    msghdr header{};

    packet() noexcept {
      header.msg_iov = &bytes;
      header.msg_iovlen = 1;
      header.msg_control = room.data();
      header.msg_controllen = CMSG_LEN(sizeof(int));
    }
  };

  static unique_fd open() {
    return checked_fd(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a Unix socket");
  }
  static socket_address address_of(std::uint64_t name) { return unix_address(concat("lockstep-memory-", name)); }

  unique_fd socket_;
  std::uint64_t name_ = random_word();
  std::uint64_t secret_ = random_word();
};

/// Exchanges, in a group on one host. The first member keeps its descriptor, and every member gets a copy of its own.
LOCKSTEP_DETAIL_COLD inline unique_fd share_descriptor(group& members, int fd_on_first) {
  const descriptor_box own;
  const std::vector<std::string> cards = members.gather(operation::connect, {}, own.card());
  for (const std::string& card : cards) descriptor_box::post(card, fd_on_first);
  members.broadcast(operation::connect, {}, {});
  unique_fd copy = own.take();
  if (!copy) {
    members.monitor().raise(
        error(error_kind::system,
              "did not receive the descriptor of its shared memory: the ranks are on different hosts, or this one has "
              "too many open files (ulimit -n), of which each live group takes one"));
  }
  return copy;
}

}  // namespace lockstep::detail
