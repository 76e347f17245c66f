// Before any rank starts, the hosts of a job meet at host 0, which numbers their ranks. Hosts may have unequal numbers
// of those. Host 0 then stops listening, so that rank 0 can use the same port.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "lockstep/detail/rendezvous/handshake.hpp"
#include "lockstep/detail/rendezvous/host_plan.hpp"
#include "lockstep/detail/rendezvous/listening.hpp"

namespace lockstep::detail {

/// Changes whenever a message between hosts does.
constexpr std::string_view host_greeting = "lockstep hosts 3";

/// Plain data, which travels as it is.
struct host_place {
  int hosts = 1;
  int index = 0;
  int size = 1;
  int first_rank = 0;
  int role_size = 1;  ///< The ranks of the hosts that have this one's role.
  int first_role_rank = 0;
  int may_restart = 0;  ///< Whether every host has a restart left.
};

struct met_hosts {
  host_place place;
  std::string master_address;       ///< For this host's ranks.
  std::vector<control_link> links;  ///< Host 0 has one to each other host, and those have one to host 0.
};

struct host_hello {
  struct numbers {
    std::uint64_t run_id;  ///< A hash, as is `role`.
    std::uint64_t role;
    int least_hosts;
    int most_hosts;
    int assigns;
    int index;
    int ranks;
    int may_restart;
    std::int64_t min_ranks;
  };

  std::string token;
  std::string name;
  numbers facts{};

  std::string encode() const { return wire_writer().put_text(token).put_text(name).put(facts).bytes(); }

  LOCKSTEP_DETAIL_COLD static host_hello decode(std::string_view bytes) {
    wire_reader in(bytes);
    host_hello hello{std::string(in.get_text()), std::string(in.get_text()), in.get<numbers>()};
    const numbers& facts = hello.facts;
    wire_reader::require(facts.ranks >= 1 && facts.ranks <= most_ranks && facts.index >= 0 &&
                         (facts.assigns != 0 || facts.index < facts.most_hosts));
    return hello;
  }

  std::string range() const {
    return facts.least_hosts == facts.most_hosts ? concat(facts.most_hosts)
                                                 : concat(facts.least_hosts, ":", facts.most_hosts);
  }
};

/// Host 0's side.
class host_reception {
 public:
  LOCKSTEP_DETAIL_COLD host_reception(const host_plan& plan, host_hello own, std::vector<unique_fd> listeners)
      : plan_(plan),
        hellos_(static_cast<std::size_t>(plan.most_hosts)),
        lobby_(hellos_.size(), host_greeting),
        master_address_(plan.address) {
    hellos_[0] = std::move(own);
    // The top of a range may be far more than will come.
    if (!make_room_for_descriptors(hellos_.size() + listeners.size()) &&
        !make_room_for_descriptors(static_cast<std::size_t>(needed()) + listeners.size())) {
      throw error(error_kind::system, concat("cannot connect to ", needed(), " hosts: ", errno_text(EMFILE)));
    }
    lobby_.listen(std::move(listeners));
  }

  LOCKSTEP_DETAIL_COLD met_hosts admit_all(double timeout, const wait_check& check) {
    try {
      wait_for_hosts(timeout, check);
      return welcome();
    } catch (const error& failure) {
      lobby_.refuse_all(failure);
      throw;
    }
  }

 private:
  /// How long to wait on 127.0.0.1 alone, in case one machine plays all the hosts.
  static constexpr double loopback_seconds = 3;

  int count() const noexcept { return count_; }
  int needed() const noexcept { return plan_.assigns ? plan_.least_hosts : plan_.most_hosts; }
  std::string place() const { return concat(plan_.address, " port ", plan_.port); }

  LOCKSTEP_DETAIL_COLD void wait_for_hosts(double timeout, const wait_check& check) {
    awake_clock clock;
    double next_warning = patience_for(timeout);
    double last_call = -1;
    while (count() < plan_.most_hosts) {
      check();
      const double now = clock.now();
      if (count() >= needed()) {
        if (last_call < 0) last_call = begin_last_call(now);
        if (now >= last_call) return;
      } else if (now >= timeout) {
        throw error(error_kind::timeout, concat(absence(now), plan_.join_seconds > 0 ? "" : deadline_hint));
      } else {
        last_call = -1;
        if (now >= next_warning) {
          print_notice(concat("warning: ", absence(now), "; the job fails after ", seconds_text(timeout)));
          next_warning = 2 * now + patience_for(timeout);
        }
      }
      if (now >= loopback_seconds && (master_address_ == "127.0.0.1" || master_address_ == "::1")) leave_loopback();
      attend();
    }
  }

  double begin_last_call(double now) const {
    print_notice(concat(counted(count(), "host"), " of at most ", plan_.most_hosts, "; waiting ",
                        seconds_text(plan_.last_call_seconds), " for more (--rdzv-conf last_call_timeout=SECONDS)"));
    return now + plan_.last_call_seconds;
  }

  /// Scripts often give host 0 this address, or none, and the others its real one.
  void leave_loopback() {
    print_notice(concat("other hosts cannot reach ", place(), ", so this one now listens there on every interface"));
    lobby_.listen({});
    lobby_.listen(listen_everywhere(plan_.port));
    master_address_ = "localhost";
  }

  LOCKSTEP_DETAIL_COLD std::string absence(double now) const {
    std::string who = concat(counted(needed() - count(), "host"), " of ", needed());
    if (!plan_.assigns) {
      std::vector<int> absent;
      for (int index = 1; index < needed(); ++index) {
        if (!lobby_.is_taken(static_cast<std::size_t>(index))) absent.push_back(index);
      }
      who = concat("node ", name_ranks(absent), " of ", needed());
    }
    return concat(who, " did not join at ", place(), " within ", seconds_text(now),
                  last_refusal_.empty() ? "" : "; one was turned away because ", last_refusal_);
  }

  LOCKSTEP_DETAIL_COLD void attend() {
    lobby_.attend(
        0.1,
        [this](control_link& caller, std::string_view hello) { return interview(caller, host_hello::decode(hello)); },
        // A host that has gone may be started again.
        [this](std::size_t slot) {
          --count_;
          if (plan_.assigns) freed_slots_.push_back(slot);
        });
  }

  LOCKSTEP_DETAIL_COLD std::optional<std::size_t> interview(control_link& caller, host_hello hello) {
    if (const std::string reason = objection(hello); !reason.empty()) {
      last_refusal_ = reason;
      const fault refusal{error_kind::launch, -1,
                          concat("this host was turned away at ", place(), " because ", reason)};
      caller.send(message_kind::refusal, encode_fault(refusal));
      return std::nullopt;
    }
    auto slot = static_cast<std::size_t>(plan_.assigns ? count_ : hello.facts.index);
    if (!freed_slots_.empty()) {
      slot = freed_slots_.back();
      freed_slots_.pop_back();
    }
    hellos_[slot] = std::move(hello);
    ++count_;
    return slot;
  }

  LOCKSTEP_DETAIL_COLD std::string objection(const host_hello& hello) const {
    const host_hello& own = hellos_[0];
    if (!same_token(hello.token, own.token)) return "its LOCKSTEP_TOKEN is not host 0's";
    if (hello.facts.run_id != own.facts.run_id) {
      return "it belongs to another job: give all hosts of a job one --rdzv-id, and each job its own port";
    }
    if (hello.range() != own.range())
      return concat("its --nnodes is ", hello.range(), " and host 0's is ", own.range());
    if (hello.facts.assigns != own.facts.assigns) return "its --rdzv-backend is not host 0's";
    if (hello.facts.min_ranks != own.facts.min_ranks) return "its --min-ranks is not host 0's";
    if (count() == plan_.most_hosts) return concat("the job already has ", counted(count(), "host"));
    const auto index = static_cast<std::size_t>(hello.facts.index);
    if (plan_.assigns || !lobby_.is_taken(index)) return {};
    return concat(hellos_[index].name, " already has --node-rank ", index);
  }

  /// So that the same hosts get the same ranks in every run, in whatever order they come.
  LOCKSTEP_DETAIL_COLD std::vector<std::size_t> slots_in_order() const {
    std::vector<std::size_t> slots;
    for (std::size_t slot = 0; slot < hellos_.size(); ++slot) {
      if (lobby_.is_taken(slot)) slots.push_back(slot);
    }
    std::sort(slots.begin() + 1, slots.end(), [this](std::size_t first, std::size_t second) {
      const host_hello& a = hellos_[first];
      const host_hello& b = hellos_[second];
      if (a.facts.index != b.facts.index) return a.facts.index < b.facts.index;
      return a.name.size() != b.name.size() ? a.name.size() < b.name.size() : a.name < b.name;
    });
    return slots;
  }

  LOCKSTEP_DETAIL_COLD met_hosts welcome() {
    lobby_.listen({});
    const std::vector<std::size_t> slots = slots_in_order();
    host_place place{count(), 0, 0, 0, 0, 0, 1};
    std::map<std::uint64_t, std::size_t> role_sizes;
    std::map<std::uint64_t, std::size_t> role_ranks;
    for (const std::size_t slot : slots) {
      const host_hello::numbers& facts = hellos_[slot].facts;
      place.size += facts.ranks;
      if (place.size > most_ranks)
        throw error(error_kind::launch, concat("a job has from 1 to ", most_ranks, " ranks"));
      if (facts.may_restart == 0) place.may_restart = 0;
      role_sizes[facts.role] += static_cast<std::size_t>(facts.ranks);
    }
    if (plan_.least_hosts != plan_.most_hosts) {
      print_notice(concat("the job starts on ", counted(count(), "host"), "; no further host joins while it runs"));
    }
    met_hosts met{{}, master_address_, {}};
    for (const std::size_t slot : slots) {
      const host_hello::numbers& facts = hellos_[slot].facts;
      place.role_size = static_cast<int>(role_sizes[facts.role]);
      place.first_role_rank = static_cast<int>(role_ranks[facts.role]);
      if (place.index == 0) {
        met.place = place;
      } else {
        met.links.push_back(std::move(lobby_.links()[slot]));
        met.links.back().send(message_kind::welcome, wire_writer().put(place).bytes());
      }
      ++place.index;
      place.first_rank += facts.ranks;
      role_ranks[facts.role] += static_cast<std::size_t>(facts.ranks);
    }
    return met;
  }

  const host_plan& plan_;
  std::vector<host_hello> hellos_;  ///< By slot, which is the host's number unless the meeting assigns those.
  lobby lobby_;
  int count_ = 1;
  std::vector<std::size_t> freed_slots_;
  std::string master_address_;
  std::string last_refusal_;
};

class host_meeting {
 public:
  /// `timeout` is the job's.
  host_meeting(const host_plan& plan, int ranks, bool may_restart, double timeout, wait_check check)
      : plan_(plan),
        own_{plan.token,
             this_host_name(),
             {fold_text(0, plan.run_id.empty() ? "none" : plan.run_id), fold_text(0, plan.role), plan.least_hosts,
              plan.most_hosts, plan.assigns ? 1 : 0, plan.index, ranks, may_restart ? 1 : 0, plan.min_ranks}},
        timeout_(plan.join_seconds > 0 ? plan.join_seconds : timeout),
        check_(std::move(check)) {}

  /// Blocks until the hosts have met, and throws at the deadline.
  LOCKSTEP_DETAIL_COLD met_hosts meet() {
    const host_hello::numbers& facts = own_.facts;
    if (plan_.most_hosts == 1) return {{1, 0, facts.ranks, 0, facts.ranks, 0, facts.may_restart}, plan_.address, {}};
    std::vector<unique_fd> listeners;
    std::optional<met_hosts> met;
    keep_trying(timeout_, concat("host 0 at ", plan_.address, " port ", plan_.port), [&](std::string& obstacle) {
      check_();
      obstacle = "that name does not resolve";
      const auto addresses = resolve_host(plan_.address, plan_.port);
      if (!addresses.empty()) listeners = listen_if_first(addresses);
      for (std::size_t i = 0; i < addresses.size() && listeners.empty() && !met; ++i)
        met = call(addresses[i], obstacle);
      return met || !listeners.empty();
    });
    return met ? std::move(*met) : host_reception(plan_, own_, std::move(listeners)).admit_all(timeout_, check_);
  }

 private:
  /// Nothing, if another is host 0. Where one machine plays several hosts, the first to take the port is.
  LOCKSTEP_DETAIL_COLD std::vector<unique_fd> listen_if_first(const std::vector<socket_address>& addresses) const {
    const bool is_own = is_own_address(addresses);
    const bool is_guess = plan_.assigns && !plan_.leads;
    if (is_guess ? !is_own && plan_.address != own_.name : !(plan_.assigns ? *plan_.leads : plan_.index == 0))
      return {};
    try {
      auto listeners = must_listen_everywhere(plan_.address, addresses)
                           ? listen_everywhere(plan_.port)
                           : listen_at(addresses, plan_.address, plan_.port);
      if (!is_own) {
        print_notice(concat(forwarding_notice(plan_.address, plan_.port),
                            plan_.assigns ? "" : "; if this is not host 0, give it its --node-rank"));
      }
      return listeners;
    } catch (const error&) {
      if (!is_guess) throw;
      return {};
    }
  }

  LOCKSTEP_DETAIL_COLD std::optional<control_message> await(control_link& link, double seconds) const {
    for (awake_clock clock;; check_()) {
      auto message = link.receive_within(std::min(seconds, 0.1));
      if (message || !link.open() || clock.now() >= seconds) return message;
    }
  }

  LOCKSTEP_DETAIL_COLD std::optional<control_message> await_welcome(control_link& link) {
    const double last_call = plan_.least_hosts < plan_.most_hosts ? plan_.last_call_seconds : 0;
    const double patience = patience_for(timeout_) + last_call;
    auto message = await(link, patience);
    if (message || !link.open()) return message;
    if (!std::exchange(has_warned_, true)) {
      print_notice(concat("warning: host 0 at ", plan_.address, " port ", plan_.port,
                          " has not started the job within ", seconds_text(patience),
                          ": it waits for other hosts, and names them, or ", silence_causes));
    }
    // A little longer than host 0 waits, since it knows who is missing.
    return await(link, timeout_ + last_call + 1 - patience);
  }

  /// Nothing, with the reason in `obstacle`, if it is worth calling again.
  LOCKSTEP_DETAIL_COLD std::optional<met_hosts> call(const socket_address& address, std::string& obstacle) {
    const double patience = std::min(timeout_, 5.0);
    socket_result reached = connect_to(address, patience);
    const char* const mistake =
        plan_.assigns               ? ", or it does not know that address as its own and needs --rdzv-conf is_host=1"
        : is_own_address({address}) ? "; that address is this host's own, so check --master-addr and --node-rank"
                                    : "";
    obstacle = concat(errno_text(reached.failure),
                      "; that host has not started, or its job has started without this one", mistake);
    if (!reached.socket) return std::nullopt;
    control_link link(std::move(reached.socket), fault::longest_text + largest_hello);
    // Host 0 speaks first, so that the token is not sent to some other service that has the port.
    auto message = await(link, patience);
    obstacle = "what listens there is not a launcher of this version of lockstep that waits for hosts";
    if (!message || message->kind != message_kind::greeting || message->body != host_greeting) return std::nullopt;
    link.send(message_kind::hello, own_.encode());
    message = await_welcome(link);
    obstacle = "it stopped answering while it waited for the other hosts";
    if (!message) return std::nullopt;
    if (message->kind == message_kind::refusal) throw decode_fault(message->body).as_error();
    wire_reader::require(message->kind == message_kind::welcome);
    met_hosts met{wire_reader(message->body).get<host_place>(), plan_.address, {}};
    const host_place& place = met.place;
    wire_reader::require(place.first_rank > 0 && place.size <= most_ranks && place.first_rank < place.size &&
                         own_.facts.ranks <= place.size - place.first_rank);
    met.links.push_back(std::move(link));
    return met;
  }

  const host_plan& plan_;
  host_hello own_;
  double timeout_;
  wait_check check_;
  bool has_warned_ = false;
};

}  // namespace lockstep::detail
