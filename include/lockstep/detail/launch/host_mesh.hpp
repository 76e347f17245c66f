// Under --min-ranks every launcher has a connection to every other, so that none depends on host 0.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/detail/rendezvous/host_meeting.hpp"

namespace lockstep::detail {

/// A host that is out stays out: its connection is closed, which is how it learns of it if it wakes.
class host_mesh {
 public:
  struct host {
    std::string name;
    std::string address;  ///< As this host reaches it.
    int launcher_port = 0;
    int master_port = 0;  ///< For rank 0, whenever that is on this host.
    int ranks = 0;        ///< At the start.
    control_link link;
    double heard = 0;
    std::string loss;        ///< Why it is out, or nothing.
    bool may_go_on = false;  ///< Without this host. One that has merely closed its connection has ended.
  };

  /// Blocks until the hosts that have met are connected, and throws if they cannot be.
  LOCKSTEP_DETAIL_COLD host_mesh(met_hosts& met, int ranks, double timeout)
      : hosts_(static_cast<std::size_t>(met.place.hosts)),
        own_(static_cast<std::size_t>(met.place.index)),
        timeout_(timeout) {
    hosts_[own_].name = this_host_name();
    hosts_[own_].address = met.master_address;
    hosts_[own_].ranks = ranks;
    if (hosts_.size() == 1) return;
    make_room_for_descriptors(2 * hosts_.size());
    const auto numeric = resolve_host(met.master_address, 0, AI_NUMERICHOST);
    const bool stays_on_loopback = !numeric.empty() && numeric.front().loopback();
    std::vector<unique_fd> listeners =
        stays_on_loopback ? listen_at(numeric, met.master_address, 0) : listen_everywhere(0);
    socket_address any = local_address_of(listeners[0].get());
    hosts_[own_].launcher_port = any.port();
    // Bound, so that nothing else is given the port. Rank 0 may still listen there.
    kept_port_ = bind_to(resolve_host(any.host(), 0).at(0)).socket;
    if (!kept_port_) checked_fd(-1, "set a port aside for rank 0");
    hosts_[own_].master_port = local_address_of(kept_port_.get()).port();
    const std::string secret = share_cards(met);
    call_lower_hosts(secret);
    admit_higher_hosts(std::move(listeners), secret);
  }

  std::size_t own() const noexcept { return own_; }
  std::size_t size() const noexcept { return hosts_.size(); }
  const host& operator[](std::size_t index) const noexcept { return hosts_[index]; }
  bool is_in(std::size_t index) const noexcept { return hosts_[index].loss.empty(); }
  std::string name_of(std::size_t index) const { return concat("host ", index, " (", hosts_[index].name, ")"); }

  void put_out(std::size_t index, std::string why) {
    if (index == own_ || !is_in(index)) return;
    hosts_[index].loss = std::move(why);
    hosts_[index].link.close();
  }

  /// The same for a host that may be alive, and is told that this one may go on without it.
  void cut_off(std::size_t index, std::string why) {
    if (!is_in(index)) return;
    hosts_[index].link.send(message_kind::refusal);
    hosts_[index].may_go_on = true;
    put_out(index, std::move(why));
  }

  void add_interest(std::vector<pollfd>& watched) const {
    for (const host& each : hosts_) {
      if (each.link.open()) watched.push_back(each.link.interest());
    }
  }

  /// Passes on each status that has come, and puts out the hosts that have gone or are silent.
  LOCKSTEP_DETAIL_COLD void hear(double now, const std::function<void(std::size_t, std::string_view)>& on_status) {
    for (std::size_t index = 0; index < hosts_.size(); ++index) {
      host& each = hosts_[index];
      if (index == own_ || !is_in(index)) continue;
      each.link.flush();
      while (const auto message = each.link.receive()) {
        each.heard = now;
        if (message->kind == message_kind::status) on_status(index, message->body);
        if (message->kind == message_kind::refusal) each.may_go_on = true;
      }
      if (!each.link.open()) put_out(index, each.may_go_on ? "it has given this host up" : "its launcher has gone");
      if (now - each.heard >= timeout_) cut_off(index, concat("it has not answered for ", seconds_text(timeout_)));
    }
  }

  /// Sends the status if it has changed, and otherwise a heartbeat when one is due.
  LOCKSTEP_DETAIL_COLD void tell(double now, const std::string& status) {
    const bool is_news = status != told_;
    if (!is_news && now < next_beat_) return;
    const control_frame frame(is_news ? message_kind::status : message_kind::heartbeat, is_news ? status : "");
    for (host& each : hosts_) each.link.send(frame);
    told_ = status;
    next_beat_ = now + std::min(timeout_ / 10, 1.0);
  }

 private:
  /// All the launchers have only just answered.
  double patience() const noexcept { return std::clamp(timeout_, 5.0, 20.0); }

  [[noreturn]] static void fail(const std::string& what) {
    throw error(error_kind::launch, concat("--min-ranks needs a connection between every two launchers, on ports that "
                                           "the system picks, but ",
                                           what));
  }

  static void write_card(const host& of, wire_writer& out) {
    out.put_text(of.name).put_text(of.address).put(of.launcher_port).put(of.master_port).put(of.ranks);
  }

  static void read_card(wire_reader& in, host& of) {
    of.name = in.get_text();
    of.address = in.get_text();
    in.read(of.launcher_port).read(of.master_port).read(of.ranks);
    wire_reader::require(of.ranks >= 1 && of.ranks <= most_ranks);
  }

  std::string await(control_link& link, std::size_t from) const {
    const auto message = link.receive_within(patience());
    if (!message) fail(concat("that of host ", from, " has stopped answering"));
    return message->body;
  }

  /// Through host 0, which sees each host's address. Gives a word that only these hosts know.
  LOCKSTEP_DETAIL_COLD std::string share_cards(met_hosts& met) {
    wire_writer out;
    std::string table;
    if (own_ == 0) {
      out.put_text(concat(random_word(), random_word()));
      for (std::size_t index = 1; index < hosts_.size(); ++index) {
        const std::string card = await(met.links[index - 1], index);
        wire_reader in(card);
        read_card(in, hosts_[index]);
        hosts_[index].address = remote_peer_of(met.links[index - 1].interest().fd);
      }
      hosts_[0].address.clear();
      for (const host& each : hosts_) write_card(each, out);
      for (control_link& link : met.links) link.send(message_kind::welcome, out.bytes());
      table = out.bytes();
    } else {
      write_card(hosts_[own_], out);
      met.links[0].send(message_kind::hello, out.bytes());
      met.links[0].set_limit(largest_control_message);
      table = await(met.links[0], 0);
    }
    wire_reader in(table);
    std::string secret(in.get_text());
    for (host& each : hosts_) {
      read_card(in, each);
      if (each.address.empty()) each.address = met.master_address;  // It is host 0, or on that machine.
    }
    return secret;
  }

  LOCKSTEP_DETAIL_COLD void call_lower_hosts(const std::string& secret) {
    for (std::size_t index = 0; index < own_; ++index) {
      host& each = hosts_[index];
      socket_result reached{{}, EHOSTUNREACH};
      for (const socket_address& address : resolve_host(each.address, each.launcher_port)) {
        if (!reached.socket) reached = connect_to(address, patience());
      }
      if (!reached.socket) {
        fail(concat(name_of(index), " cannot be reached at ", each.address, " port ", each.launcher_port, ": ",
                    errno_text(reached.failure), "; check the firewall"));
      }
      each.link = control_link(std::move(reached.socket));
      each.link.send(message_kind::hello, wire_writer().put_text(secret).put(own_).bytes());
    }
  }

  LOCKSTEP_DETAIL_COLD void admit_higher_hosts(std::vector<unique_fd> listeners, const std::string& secret) {
    lobby callers(hosts_.size(), host_greeting);
    callers.listen(std::move(listeners));
    const auto interview = [&](control_link& caller, std::string_view hello) -> std::optional<std::size_t> {
      wire_reader in(hello);
      if (!same_token(in.get_text(), secret)) return std::nullopt;
      const auto index = in.get<std::size_t>();
      wire_reader::require(index > own_ && index < hosts_.size());
      caller.set_limit(largest_control_message);
      return index;
    };
    awake_clock clock;
    for (std::size_t awaited = own_ + 1; awaited < hosts_.size();) {
      if (clock.now() >= patience()) fail(name_of(awaited) + " has not called this one; check the firewall");
      callers.attend(0.1, interview, [](std::size_t) {});
      for (std::size_t index = awaited; index < hosts_.size(); ++index) {
        if (callers.is_taken(index)) hosts_[index].link = std::exchange(callers.links()[index], {});
      }
      while (awaited < hosts_.size() && hosts_[awaited].link.open()) ++awaited;
    }
  }

  std::vector<host> hosts_;
  std::size_t own_;
  double timeout_;
  unique_fd kept_port_;
  std::string told_;
  double next_beat_ = 0;
};

}  // namespace lockstep::detail
