// Addresses, listening and connecting, for Unix sockets, IPv4 and IPv6 alike.
#pragma once

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstring>
#include <string>
#include <vector>

#include "lockstep/detail/os/posix.hpp"

namespace lockstep::detail {

struct socket_address {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  sockaddr* raw() noexcept { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* raw() const noexcept { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const noexcept { return storage.ss_family; }

  std::string host() const {
    std::array<char, NI_MAXHOST> name{};
    ::getnameinfo(raw(), length, name.data(), name.size(), nullptr, 0, NI_NUMERICHOST);
    return name.data();
  }

  int port() const noexcept {
    static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
    sockaddr_in internet{};
    std::memcpy(&internet, &storage, sizeof internet);
    return ntohs(internet.sin_port);
  }

  bool loopback() const {
    const std::string name = host();
    return name == "::1" || name.rfind("127.", 0) == 0 || name.rfind("::ffff:127.", 0) == 0;
  }
};

/// A name in the abstract namespace, which leaves no file behind.
LOCKSTEP_DETAIL_COLD inline socket_address unix_address(const std::string& name) {
  sockaddr_un local{};
  local.sun_family = AF_UNIX;
  const std::size_t size = name.copy(&local.sun_path[1], sizeof local.sun_path - 1);
  socket_address address;
  address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + size);
  std::memcpy(&address.storage, &local, sizeof local);
  return address;
}

/// Nothing if the name is unknown.
LOCKSTEP_DETAIL_COLD inline std::vector<socket_address> resolve_host(const std::string& host, int port, int flags = 0) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  wanted.ai_flags = AI_NUMERICSERV | flags;
  addrinfo* list = nullptr;
  std::vector<socket_address> found;
  if (::getaddrinfo(host.c_str(), concat(port).c_str(), &wanted, &list) != 0) return found;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    socket_address& address = found.emplace_back();
    address.length = entry->ai_addrlen;
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
  }
  ::freeaddrinfo(list);
  return found;
}

/// Whether `host` means "this host" wherever it is read. A host's own name often resolves to loopback too, but
/// only on that host.
inline bool names_loopback(const std::string& host) {
  const auto numeric = resolve_host(host, 0, AI_NUMERICHOST);
  return host == "localhost" || (!numeric.empty() && numeric.front().loopback());
}

struct device_address {
  std::string device;
  std::string address;
};

/// This host's addresses that another could reach.
LOCKSTEP_DETAIL_COLD inline std::vector<device_address> device_addresses() {
  std::vector<device_address> found;
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) return found;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    socket_address address;
    address.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(&address.storage, entry->ifa_addr, address.length);
    if (!address.loopback() && address.host().rfind("fe80:", 0) != 0)
      found.push_back({entry->ifa_name, address.host()});
  }
  ::freeifaddrs(list);
  return found;
}

/// The same without the devices, or loopback if it has none.
LOCKSTEP_DETAIL_COLD inline std::vector<std::string> own_addresses() {
  std::vector<std::string> found;
  for (const device_address& each : device_addresses()) found.push_back(each.address);
  if (found.empty()) found.emplace_back("127.0.0.1");
  return found;
}

inline socket_address local_address_of(int socket) noexcept {
  socket_address address;
  ::getsockname(socket, address.raw(), &address.length);
  return address;
}

/// An IPv4 address that came through an IPv6 socket, as it is usually written.
inline std::string without_ipv4_prefix(const std::string& host) {
  constexpr std::string_view prefix = "::ffff:";
  return host.rfind(prefix, 0) == 0 ? host.substr(prefix.size()) : host;
}

/// The address of the other end of a connection. Empty if that is loopback.
LOCKSTEP_DETAIL_COLD inline std::string remote_peer_of(int socket) {
  socket_address peer;
  if (::getpeername(socket, peer.raw(), &peer.length) != 0 || peer.family() == AF_UNIX || peer.loopback()) return {};
  return without_ipv4_prefix(peer.host());
}

/// The address of this end of a connection, as `device_addresses` gives it. Empty unless it leads to another host.
LOCKSTEP_DETAIL_COLD inline std::string outward_address_of(int socket) {
  const std::string peer = remote_peer_of(socket);
  if (peer.empty()) return {};
  const std::string own = without_ipv4_prefix(local_address_of(socket).host());
  return own == peer ? "" : own;
}

inline void set_socket_option(int socket, int level, int option, int value) noexcept {
  ::setsockopt(socket, level, option, &value, sizeof value);
}

/// A socket, or the `errno` that explains why there is none.
struct socket_result {
  unique_fd socket;
  int failure = 0;
};

inline socket_result open_socket(int family) noexcept {
  unique_fd socket(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) return {{}, errno};
  if (family != AF_UNIX) set_socket_option(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  return {std::move(socket), 0};
}

/// Binding alone accepts no connection, but shows whether the address is free.
LOCKSTEP_DETAIL_COLD inline socket_result bind_to(const socket_address& address) noexcept {
  socket_result made = open_socket(address.family());
  if (!made.socket) return made;
  // A restarted job must not wait for the last one's connections to age.
  if (address.family() != AF_UNIX) set_socket_option(made.socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) set_socket_option(made.socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(made.socket.get(), address.raw(), address.length) != 0) return {{}, errno};
  return made;
}

inline socket_result listen_on(const socket_address& address) noexcept {
  socket_result made = bind_to(address);
  if (made.socket && ::listen(made.socket.get(), SOMAXCONN) != 0) return {{}, errno};
  return made;
}

LOCKSTEP_DETAIL_COLD inline socket_result connect_to(const socket_address& address, double seconds) noexcept {
  socket_result made = open_socket(address.family());
  if (!made.socket || ::connect(made.socket.get(), address.raw(), address.length) == 0) return made;
  if (errno != EINPROGRESS) return {{}, errno};
  pollfd writable{made.socket.get(), POLLOUT, 0};
  poll_for(&writable, 1, seconds);
  int failure = ETIMEDOUT;
  socklen_t size = sizeof failure;
  if (writable.revents != 0) ::getsockopt(made.socket.get(), SOL_SOCKET, SO_ERROR, &failure, &size);
  if (failure != 0) return {{}, failure};
  return made;
}

/// Who is at the other end of a Unix socket.
inline std::optional<ucred> peer_of(int socket) noexcept {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer;
}

/// Abstract sockets have no permissions, so both ends check. TCP has no user to check.
inline bool is_other_user(int socket) noexcept {
  if (local_address_of(socket).family() != AF_UNIX) return false;
  const auto peer = peer_of(socket);
  return !peer || peer->uid != ::geteuid();
}

}  // namespace lockstep::detail
