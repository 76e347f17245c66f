// Where the ranks of each kind of job find rank 0.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/detail/rendezvous/handshake.hpp"
#include "lockstep/detail/rendezvous/listening.hpp"
#include "lockstep/detail/rendezvous/tcp_store.hpp"

namespace lockstep::detail {

/// Replaces its argument with rank 0's, on every rank.
using outside_broadcast = std::function<void(std::string&)>;

class rendezvous {
 public:
  rendezvous(const launch_environment& launch, double timeout, wait_check check = {})
      : launch_(launch), own_(introduce(launch)), timeout_(timeout), check_(std::move(check)) {}

  /// Whether only MPI can tell the ranks where rank 0 is.
  static bool needs_mpi(const launch_environment& launch) {
    return launch.master_address.empty() && launch.local_size != launch.size;
  }

  /// Blocks until every rank is there, or the deadline.
  LOCKSTEP_DETAIL_COLD meeting meet() {
    const bool hosts_known = launch_.local_size > 0;
    if (hosts_known ? launch_.local_size == launch_.size : names_loopback(launch_.master_address)) {
      if (launch_.port_was_chosen && launch_.rank == 0) require_free_port(launch_.master_address, launch_.master_port);
      if (launch_.launcher == launcher_kind::hydra && !launch_.ranks_are_hand_set)
        return meet_on_this_host(hydra_job_name());
      return meet_on_this_host(concat(launch_.job_name, "/", launch_.has_torch_variables() ? launch_.master_port : 0),
                               hosts_known ? "" : loopback_hint);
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

  static constexpr const char* loopback_hint =
      " (MASTER_ADDR leads only to this host; if there are others, set LOCAL_WORLD_SIZE on each)";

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
    return reception(std::move(listeners), own_, place).admit_all(timeout_, check_);
  }

  LOCKSTEP_DETAIL_COLD meeting call(const std::string& place, const address_finder& find) {
    std::optional<meeting> met;
    keep_trying(timeout_, concat("rank 0 from rank ", launch_.rank, " at ", place), [&](std::string& obstacle) {
      if (check_) check_();
      for (const socket_address& address : find(obstacle)) {
        met = call_on_rank0(address, own_, timeout_, obstacle);
        if (met) break;
      }
      return met.has_value();
    });
    return std::move(*met);
  }

  LOCKSTEP_DETAIL_COLD meeting meet_on_this_host(const std::string& job_name, const char* hint = "") {
    const std::string name = concat("lockstep-", ::geteuid(), "-", fold_text(0, job_name));
    const socket_address address = unix_address(name);
    const std::string place = concat("the Unix socket @", name, hint);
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

  /// Why ranks that have all started may still miss each other there.
  std::string master_hint() const {
    if (launch_.master_is_first_node) return " (the step's first node; if task 0 is on another, export MASTER_ADDR)";
    if (launch_.launcher != launcher_kind::open_mpi && launch_.launcher != launcher_kind::other_mpi) return {};
    return " (mpirun passes MASTER_ADDR, MASTER_PORT and LOCKSTEP_TOKEN to other hosts only with -x for each)";
  }

  /// A name may appear late, as a container's does, so callers try again.
  std::vector<socket_address> resolve_master(std::string& obstacle) const {
    obstacle = concat(launch_.master_is_first_node ? "that name" : "MASTER_ADDR", ", '", launch_.master_address,
                      "', does not resolve");
    return resolve_host(launch_.master_address, launch_.master_port);
  }

  LOCKSTEP_DETAIL_COLD meeting meet_at_master() {
    const std::string place = master() + master_hint();
    if (launch_.rank != 0) {
      return call(place, [&](std::string& obstacle) {
        auto addresses = resolve_master(obstacle);
        // An address that is forwarded to rank 0's host need not lead back there from inside.
        if (launch_.rank == launch_.local_rank && !addresses.empty() && !is_own_address(addresses)) {
          addresses.insert(addresses.begin(), resolve_host("127.0.0.1", launch_.master_port).at(0));
        }
        return addresses;
      });
    }
    std::vector<socket_address> addresses;
    keep_trying(timeout_, place,
                [&](std::string& obstacle) { return !(addresses = resolve_master(obstacle)).empty(); });
    const bool is_own = is_own_address(addresses);
    // Our launcher has said so already.
    if (!is_own && launch_.launcher != launcher_kind::lockstep) {
      print_notice(forwarding_notice(launch_.master_address, launch_.master_port));
    }
    const bool expects_other_hosts = launch_.local_size > 0 || launch_.under_mpirun() || !is_own;
    if (expects_other_hosts && must_listen_everywhere(launch_.master_address, addresses)) {
      return receive(listen_everywhere(launch_.master_port), place);
    }
    return receive(listen_at(addresses, launch_.master_address, launch_.master_port),
                   concat(master(), " (", addresses.front().host(), ")",
                          !expects_other_hosts && addresses.front().loopback() ? loopback_hint : master_hint()));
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

  LOCKSTEP_DETAIL_COLD std::optional<tcp_store_client> connect_to_store(std::string& obstacle) const {
    for (const socket_address& address : resolve_master(obstacle)) {
      if (auto store = tcp_store_client::connect(address, std::min(timeout_, 10.0), obstacle)) return store;
    }
    return std::nullopt;
  }

  /// The store outlives restarts, so the key may hold an earlier attempt's address. Nothing answers there any
  /// more, and a caller reads the key again before each try.
  LOCKSTEP_DETAIL_COLD meeting meet_through_store() {
    const std::string key = "/lockstep/rank0/" + launch_.job_name;
    const std::string place = "the address in torchrun's store at " + master();
    if (launch_.rank != 0) {
      std::optional<tcp_store_client> store;
      return call(place, [&](std::string& obstacle) -> std::vector<socket_address> {
        if (!store) store = connect_to_store(obstacle);
        if (!store) return {};
        const auto card = store->get(key);
        if (!card) store.reset();
        obstacle = card ? "rank 0 has not started" : tcp_store_client::no_answer;
        const bool names_no_host = card && split_text(*card, ' ').size() == 2;
        return addresses_on(names_no_host ? concat(*card, " ", launch_.master_address) : card.value_or(""));
      });
    }
    std::vector<unique_fd> listeners;
    keep_trying(timeout_, "torchrun's store at " + master(), [&](std::string& obstacle) {
      auto store = connect_to_store(obstacle);
      if (!store) return false;
      // The address from which the store is reached is one that the other hosts can reach. If that is loopback, the
      // store is here, and listens on every interface; each host then calls wherever it has found the store.
      const socket_address own = store->own_address();
      listeners = own.loopback() ? listen_everywhere(0) : listen_at(resolve_host(own.host(), 0), own.host(), 0);
      obstacle = tcp_store_client::no_answer;
      const int port = local_address_of(listeners[0].get()).port();
      return store->set(key, concat("port ", port, own.loopback() ? "" : " " + own.host()));
    });
    return receive(std::move(listeners), place);
  }

  launch_environment launch_;
  rank_hello own_;
  double timeout_;
  wait_check check_;
};

}  // namespace lockstep::detail
