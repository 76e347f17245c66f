// The sockets on which the first host waits for the others.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/os/socket.hpp"

namespace lockstep::detail {

inline error listening_error(const std::string& host, int port, int failure) {
  return {error_kind::launch,
          failure == EADDRINUSE
              ? concat("port ", port, " on ", host, " is taken: choose another with MASTER_PORT or --master-port")
              : concat("cannot listen on port ", port, " of ", host, ": ", errno_text(failure))};
}

/// Throws if something listens on a port that the user chose. It opens nothing to the network.
inline void require_free_port(const std::string& host, int port) {
  for (const socket_address& address : resolve_host(host, port)) {
    if (bind_to(address).failure == EADDRINUSE) throw listening_error(host, port, EADDRINUSE);
  }
}

/// Whether one of these is an address of this host.
LOCKSTEP_DETAIL_COLD inline bool is_own_address(const std::vector<socket_address>& addresses) {
  return std::any_of(addresses.begin(), addresses.end(), [](const socket_address& address) {
    const int failure = bind_to(address).failure;
    return failure != EADDRNOTAVAIL && failure != EAFNOSUPPORT;
  });
}

LOCKSTEP_DETAIL_COLD inline std::vector<unique_fd> listen_at(const std::vector<socket_address>& addresses,
                                                             const std::string& host, int port) {
  std::vector<unique_fd> listeners;
  std::vector<std::string> tried;
  int failure = EADDRNOTAVAIL;
  for (const socket_address& address : addresses) {
    if (std::find(tried.begin(), tried.end(), address.host()) != tried.end()) continue;
    tried.push_back(address.host());
    socket_result made = listen_on(address);
    if (made.socket) listeners.push_back(std::move(made.socket));
    if (made.failure != 0) failure = made.failure;
    if (failure == EADDRINUSE) break;
  }
  if (listeners.empty() || failure == EADDRINUSE) throw listening_error(host, port, failure);
  return listeners;
}

inline std::vector<unique_fd> listen_everywhere(int port) {
  return listen_at(resolve_host(open_socket(AF_INET6).socket ? "::" : "0.0.0.0", port), "this host", port);
}

/// Whether callers on other hosts would miss a listener at the `addresses` of `host`. They would if those are
/// forwarded here, as by `docker -p`, or if a name leads to loopback, as `localhost` does, and a host's own on Debian.
LOCKSTEP_DETAIL_COLD inline bool must_listen_everywhere(const std::string& host,
                                                        const std::vector<socket_address>& addresses) {
  if (!is_own_address(addresses)) return true;
  return resolve_host(host, 0, AI_NUMERICHOST).empty() &&
         std::all_of(addresses.begin(), addresses.end(), [](const socket_address& each) { return each.loopback(); });
}

/// For a listener that `must_listen_everywhere` because the address is not its own, which may also be a mistake.
inline std::string forwarding_notice(const std::string& host, int port) {
  return concat("warning: ", host, " is not an address of this host, which leads the job; it listens at port ", port,
                " of every interface, in case that address is forwarded to it");
}

}  // namespace lockstep::detail
