// Where the ranks of each kind of job find rank 0.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/detail/rendezvous/handshake.hpp"
#include "lockstep/detail/rendezvous/tcp_store.hpp"

namespace lockstep::detail {

/// Replaces its argument with rank 0's, on every rank.
using outside_broadcast = std::function<void(std::string&)>;

inline error listening_error(const std::string& host, int port, int failure) {
  return {error_kind::launch,
          failure == EADDRINUSE
              ? concat("port ", port, " on ", host, " is taken: choose another with MASTER_PORT or --master-port")
              : concat("rank 0 cannot listen on port ", port, " of ", host, ": ", errno_text(failure),
                       "; MASTER_ADDR must be an address of rank 0's host")};
}

/// Throws if something listens on a port that the user chose. It opens nothing to the network.
inline void require_free_port(const std::string& host, int port) {
  for (const socket_address& address : resolve_host(host, port)) {
    if (bind_to(address).failure == EADDRINUSE) throw listening_error(host, port, EADDRINUSE);
  }
}

class rendezvous {
 public:
  rendezvous(const launch_environment& launch, double timeout)
      : launch_(launch), own_(introduce(launch)), timeout_(timeout) {}

  /// Whether only MPI can tell the ranks where rank 0 is.
  static bool needs_mpi(const launch_environment& launch) {
    return launch.master_address.empty() && launch.local_size != launch.size;
  }

  /// Blocks until every rank is there, or the deadline.
  LOCKSTEP_DETAIL_COLD meeting meet() {
    const bool hosts_known = launch_.local_size > 0;
    if (hosts_known ? launch_.local_size == launch_.size : names_loopback(launch_.master_address)) {
      if (launch_.port_was_chosen && launch_.rank == 0) require_free_port(launch_.master_address, launch_.master_port);
      return meet_on_this_host(launch_.launcher == launcher_kind::hydra ? hydra_job_name() : launch_.job_name);
    }
    return settle(launch_.store_holds_port ? meet_through_store() : meet_at_master());
  }

  /// Rank 0 listens on all of its addresses, for holders of a fresh token that only the broadcast carries.
  LOCKSTEP_DETAIL_COLD meeting meet_through(const outside_broadcast& broadcast) {
    std::vector<unique_fd> listeners;
    std::string card;
    if (launch_.rank == 0) {
      listeners = listen_everywhere(0);
      card = concat(random_word(), random_word(), " ", local_address_of(listeners[0].get()).port());
      for (const std::string& address : own_addresses()) card += " " + address;
    }
    broadcast(card);
    own_.token = card.substr(0, card.find(' '));
    const std::string place = concat("port and addresses ", card.substr(card.find(' ') + 1));
    if (launch_.rank == 0) return settle(receive(std::move(listeners), place));
    return settle(call(place, [&](std::string&) { return addresses_on(card); }));
  }

 private:
  using address_finder = std::function<std::vector<socket_address>(std::string& obstacle)>;

  /// Hydra gives no job id, but its proxy made every local rank's PMI socket, even behind a wrapper script.
  static std::string hydra_job_name() {
    const environment_reader environment;
    const auto proxy = peer_of(static_cast<int>(parse_integer(environment.text("PMI_FD")).value_or(-1)));
    const std::string port = environment.text("PMI_PORT");
    return port.empty() ? concat("hydra ", proxy ? proxy->pid : ::getppid()) : port;
  }

  /// Ranks that turn out to share a host meet again at a Unix socket, which can carry shared memory.
  meeting settle(meeting met) {
    if (launch_.local_size > 0 || met.assignment.hosts > 1) return met;
    return meet_on_this_host(concat(met.assignment.nonce));
  }

  meeting receive(std::vector<unique_fd> listeners, const std::string& place) {
    return reception(std::move(listeners), own_, place).admit_all(timeout_);
  }

  LOCKSTEP_DETAIL_COLD meeting call(const std::string& place, const address_finder& find) {
    std::optional<meeting> met;
    keep_trying(timeout_, concat("rank 0 from rank ", launch_.rank, " at ", place), [&](std::string& obstacle) {
      for (const socket_address& address : find(obstacle)) {
        met = call_on_rank0(address, own_, timeout_, obstacle);
        if (met) break;
      }
      return met.has_value();
    });
    return std::move(*met);
  }

  LOCKSTEP_DETAIL_COLD meeting meet_on_this_host(const std::string& job_name) {
    const std::string name = concat("lockstep-", ::geteuid(), "-", fold_text(0, job_name));
    const socket_address address = unix_address(name);
    const std::string place = "the Unix socket @" + name;
    if (launch_.rank != 0) return call(place, [&](std::string&) { return std::vector{address}; });
    socket_result made = listen_on(address);
    if (made.failure == EADDRINUSE && launch_.port_was_chosen) {
      throw listening_error(launch_.master_address, launch_.master_port, made.failure);
    }
    if (!made.socket)
      throw error(error_kind::launch, concat("cannot listen on ", place, ": ", errno_text(made.failure)));
    std::vector<unique_fd> listeners;
    listeners.push_back(std::move(made.socket));
    return receive(std::move(listeners), place);
  }

  std::string master() const { return concat(launch_.master_address, " port ", launch_.master_port); }

  /// A name may appear late, as a container's does, so callers try again.
  std::vector<socket_address> resolve_master(std::string& obstacle) const {
    obstacle = concat("MASTER_ADDR, '", launch_.master_address, "', does not resolve");
    return resolve_host(launch_.master_address, launch_.master_port);
  }

  LOCKSTEP_DETAIL_COLD static std::vector<unique_fd> listen_at(const std::vector<socket_address>& addresses,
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

  static std::vector<unique_fd> listen_everywhere(int port) {
    return listen_at(resolve_host(open_socket(AF_INET6).socket ? "::" : "0.0.0.0", port), "this host", port);
  }

  /// Debian maps a host's own name to loopback, where the other hosts that were given that name cannot call.
  bool hidden_by_loopback(const std::vector<socket_address>& addresses) const {
    return launch_.local_size > 0 && !names_loopback(launch_.master_address) &&
           std::all_of(addresses.begin(), addresses.end(), [](const socket_address& a) { return a.loopback(); });
  }

  LOCKSTEP_DETAIL_COLD meeting meet_at_master() {
    if (launch_.rank != 0) return call(master(), [&](std::string& obstacle) { return resolve_master(obstacle); });
    std::vector<socket_address> addresses;
    keep_trying(timeout_, master(),
                [&](std::string& obstacle) { return !(addresses = resolve_master(obstacle)).empty(); });
    if (hidden_by_loopback(addresses)) return receive(listen_everywhere(launch_.master_port), master());
    return receive(listen_at(addresses, launch_.master_address, launch_.master_port),
                   concat(master(), " (", addresses.front().host(), ")"));
  }

  /// A card is a word, a port, and hosts, with spaces between.
  LOCKSTEP_DETAIL_COLD static std::vector<socket_address> addresses_on(std::string_view card) {
    const auto words = split_text(card, ' ');
    std::vector<socket_address> addresses;
    for (std::size_t i = 2; i < words.size(); ++i) {
      const auto found = resolve_host(std::string(words[i]), static_cast<int>(parse_integer(words[1]).value_or(0)));
      for (const socket_address& each : found) addresses.emplace_back() = each;
    }
    return addresses;
  }

  LOCKSTEP_DETAIL_COLD unique_fd connect_to_store(std::string& obstacle) const {
    for (const socket_address& address : resolve_master(obstacle)) {
      socket_result reached = connect_to(address, std::min(timeout_, 5.0));
      if (reached.socket) return std::move(reached.socket);
      obstacle = errno_text(reached.failure);
    }
    return {};
  }

  /// The store outlives restarts, so the key may hold an earlier attempt's address. Nothing answers there any
  /// more, and a caller reads the key again before each try.
  LOCKSTEP_DETAIL_COLD meeting meet_through_store() {
    const std::string key = "/lockstep/rank0/" + launch_.job_name;
    const std::string place = "the address in torchrun's store at " + master();
    const double patience = std::min(timeout_, 10.0);
    constexpr const char* no_store = "what listens there does not answer as a TCPStore";
    if (launch_.rank != 0) {
      std::optional<tcp_store_client> store;
      return call(place, [&](std::string& obstacle) -> std::vector<socket_address> {
        if (!store) {
          unique_fd socket = connect_to_store(obstacle);
          if (!socket) return {};
          store.emplace(std::move(socket), patience);
        }
        const auto card = store->get(key);
        if (!card) store.reset();
        obstacle = card ? "rank 0 has not started" : no_store;
        return addresses_on(card.value_or(""));
      });
    }
    std::vector<unique_fd> listeners;
    keep_trying(timeout_, "torchrun's store at " + master(), [&](std::string& obstacle) {
      unique_fd socket = connect_to_store(obstacle);
      if (!socket) return false;
      // The address from which the store is reached is one that the other hosts can reach.
      const std::string host = local_address_of(socket.get()).host();
      const auto addresses = resolve_host(host, 0);
      const bool hidden = hidden_by_loopback(addresses);
      listeners = hidden ? listen_everywhere(0) : listen_at(addresses, host, 0);
      obstacle = no_store;
      const int port = local_address_of(listeners[0].get()).port();
      return tcp_store_client(std::move(socket), patience)
          .set(key, concat("port ", port, " ", hidden ? launch_.master_address : host));
    });
    return receive(std::move(listeners), place);
  }

  launch_environment launch_;
  rank_hello own_;
  double timeout_;
};

}  // namespace lockstep::detail
