// How a connection becomes a rank of the job: greeting, hello, admitted, and a welcome once all are there.
#pragma once

#include <sys/resource.h>

#include <functional>
#include <string>
#include <vector>

#include "lockstep/detail/control/fault.hpp"
#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/os/socket.hpp"
#include "lockstep/detail/os/threads.hpp"
#include "lockstep/detail/rendezvous/lobby.hpp"
#include "lockstep/detail/rendezvous/roster.hpp"

namespace lockstep::detail {

/// Changes whenever a control message does.
constexpr std::string_view protocol_greeting = "lockstep control 4";

struct meeting {
  std::vector<control_link> links;  ///< As `monitor::start` takes them.
  rank_assignment assignment;
};

/// Called several times a second during a wait, which it may end by throwing.
using wait_check = std::function<void()>;

/// Takes as long wherever two tokens differ.
inline bool same_token(std::string_view given, std::string_view expected) noexcept {
  std::size_t difference = given.size() ^ expected.size();
  for (std::size_t i = 0; i < given.size() && !expected.empty(); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ expected[i % expected.size()]);
  }
  return difference == 0;
}

/// Linux's usual soft limit of 1,024 descriptors is far below its hard one. If `count` more would crowd the program,
/// this raises it by as many. Gives whether they can fit at all.
LOCKSTEP_DETAIL_COLD inline bool make_room_for_descriptors(std::size_t count) noexcept {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur / 2 >= count) return true;
  const rlimit raised{std::min<rlim_t>(files.rlim_cur + count, files.rlim_max), files.rlim_max};
  return (::setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised : files).rlim_cur >= count;
}

/// Rank 0's side.
class reception {
 public:
  reception(std::vector<unique_fd> listeners, const rank_hello& own, std::string place)
      : roster_(static_cast<std::size_t>(own.size)),
        lobby_(roster_.size(), protocol_greeting),
        place_(std::move(place)) {
    roster_[0] = own;
    if (!make_room_for_descriptors(roster_.size() + listeners.size())) {
      throw error(error_kind::system, concat("cannot connect to ", own.size, " ranks: ", errno_text(EMFILE)));
    }
    lobby_.listen(std::move(listeners));
  }

  LOCKSTEP_DETAIL_COLD meeting admit_all(double timeout, const wait_check& check = {}) {
    awake_clock clock;
    double next_warning = patience_for(timeout);
    try {
      while (admitted_ < roster_.size()) {
        if (check) check();
        const double now = clock.now();
        if (now >= timeout) throw error(error_kind::timeout, concat(absence(now), deadline_hint));
        if (now >= next_warning) {
          print_notice(concat("warning: ", absence(now), "; the job fails after ", seconds_text(timeout)));
          next_warning = 2 * now + patience_for(timeout);
        }
        attend(std::min({timeout - now, next_warning - now, check ? 0.02 : 0.25}));
      }
    } catch (const error& failure) {
      lobby_.refuse_all(failure);
      throw;
    }
    lobby_.listen({});
    const auto assignments = assign_ranks(roster_, random_word());
    std::vector<control_link>& links = lobby_.links();
    for (std::size_t rank = 1; rank < links.size(); ++rank) {
      links[rank].send(message_kind::welcome, wire_writer().put(assignments[rank]).bytes());
    }
    return {std::move(links), assignments[0]};
  }

 private:
  LOCKSTEP_DETAIL_COLD std::string absence(double now) const {
    std::vector<int> absent;
    for (std::size_t rank = 1; rank < roster_.size(); ++rank) {
      if (!lobby_.is_taken(rank)) absent.push_back(static_cast<int>(rank));
    }
    return concat(name_ranks(absent), " of ", roster_.size(), " did not join at ", place_, " within ",
                  seconds_text(now), last_refusal_.empty() ? "" : "; a process was turned away because ",
                  last_refusal_);
  }

  LOCKSTEP_DETAIL_COLD void attend(double seconds) {
    lobby_.attend(
        seconds,
        [this](control_link& caller, std::string_view hello) { return interview(caller, decode_hello(hello)); },
        [](std::size_t rank) {
          throw error(error_kind::rank_lost, global_rank(static_cast<int>(rank)), "died while the job was starting");
        });
  }

  LOCKSTEP_DETAIL_COLD std::optional<std::size_t> interview(control_link& caller, rank_hello hello) {
    if (const std::string reason = objection(hello); !reason.empty()) {
      last_refusal_ = reason;
      const fault refusal{error_kind::launch, hello.rank, concat("was turned away at ", place_, " because ", reason)};
      caller.send(message_kind::refusal, encode_fault(refusal));
      return std::nullopt;
    }
    const auto rank = static_cast<std::size_t>(hello.rank);
    caller.set_limit(largest_control_message);
    caller.send(message_kind::admitted);
    roster_[rank] = std::move(hello);
    ++admitted_;
    return rank;
  }

  LOCKSTEP_DETAIL_COLD std::string objection(const rank_hello& hello) const {
    const rank_hello& own = roster_[0];
    if (!same_token(hello.token, own.token)) return "its LOCKSTEP_TOKEN is not rank 0's";
    if (hello.job_name != own.job_name) return "it belongs to another job: give each job its own MASTER_PORT";
    if (hello.size != own.size) return concat("its WORLD_SIZE is ", hello.size, " and rank 0's is ", own.size);
    if (lobby_.is_taken(static_cast<std::size_t>(hello.rank))) {
      return concat("another process already has RANK ", hello.rank);
    }
    return {};
  }

  std::vector<rank_hello> roster_;
  lobby lobby_;
  std::size_t admitted_ = 1;
  std::string place_;
  std::string last_refusal_;
};

/// Another rank's side, at one address. Nothing, with the reason in `obstacle`, if it is worth calling again.
LOCKSTEP_DETAIL_COLD inline std::optional<meeting> call_on_rank0(const socket_address& address, const rank_hello& own,
                                                                 double timeout, std::string& obstacle) {
  const double patience = std::min(timeout, 5.0);
  socket_result reached = connect_to(address, patience);
  if (!reached.socket || is_other_user(reached.socket.get())) {
    obstacle = reached.socket ? "another user holds the socket" : errno_text(reached.failure);
    return std::nullopt;
  }
  control_link link(std::move(reached.socket), fault::longest_text + largest_hello);
  // Rank 0 speaks first, so that the token is not sent to some other service that has the port.
  auto message = link.receive_within(patience);
  obstacle = "what listens there does not answer as rank 0 of this version of lockstep";
  if (!message || message->kind != message_kind::greeting || message->body != protocol_greeting) return std::nullopt;
  link.send(message_kind::hello, encode_hello(own));
  message = link.receive_within(timeout);
  if (!message && !link.open()) return std::nullopt;
  // A little longer than rank 0 waits, since it knows who is missing.
  if (message && message->kind == message_kind::admitted) message = link.receive_within(timeout + 1);
  if (!message) {
    if (!link.open()) throw error(error_kind::rank_lost, global_rank(0), "died while the job was starting");
    throw error(error_kind::timeout, global_rank(0),
                concat("stopped answering while the job was starting: ", silence_causes, deadline_hint));
  }
  if (message->kind == message_kind::refusal) throw decode_fault(message->body).as_error();
  wire_reader::require(message->kind == message_kind::welcome);
  meeting met{std::vector<control_link>(1), wire_reader(message->body).get<rank_assignment>()};
  link.set_limit(largest_control_message);
  met.links[0] = std::move(link);
  return met;
}

/// Calls `attempt` at growing intervals until it succeeds. It explains each failure in its argument.
LOCKSTEP_DETAIL_COLD inline void keep_trying(double timeout, const std::string& goal,
                                             const std::function<bool(std::string&)>& attempt) {
  attended_clock clock;
  std::string obstacle;
  bool warned = false;
  for (double pause = 0.001; !attempt(obstacle); pause = std::min(pause * 1.5, 0.1)) {
    const double waited = clock.now();
    const std::string trouble = concat("could not reach ", goal, " within ", seconds_text(waited), ": ", obstacle);
    if (waited >= timeout) throw error(error_kind::timeout, trouble + deadline_hint);
    if (waited >= patience_for(timeout) && !std::exchange(warned, true)) print_notice("warning: " + trouble);
    pause_for(pause);
  }
}

}  // namespace lockstep::detail
