// What the launchers of a job tell each other while its ranks run, so that none waits for ranks that will not come.
// Ranks that have joined learn more, and sooner, from their own connections.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/os/socket.hpp"

namespace lockstep::detail {

/// Host 0 passes on what it hears. A job on one host has no links, and hears nothing.
class other_hosts {
 public:
  other_hosts(std::vector<control_link> links, bool is_first)
      : links_(std::move(links)), has_left_(links_.size()), is_first_(is_first) {
    // The links are silent for as long as the job runs, and firewalls forget such connections.
    for (const control_link& link : links_) {
      set_socket_option(link.interest().fd, SOL_SOCKET, SO_KEEPALIVE, 1);
      set_socket_option(link.interest().fd, IPPROTO_TCP, TCP_KEEPIDLE, 60);
    }
  }

  void add_interest(std::vector<pollfd>& watched) const {
    for (const control_link& link : links_) watched.push_back(link.interest());
  }

  /// `watched` ends with what `add_interest` has added, after a poll.
  LOCKSTEP_DETAIL_COLD void hear(const std::vector<pollfd>& watched) {
    for (std::size_t i = 0; i < links_.size(); ++i) {
      if (watched[watched.size() - links_.size() + i].revents == 0) continue;
      links_[i].flush();
      while (const auto message = links_[i].receive()) {
        if (message->kind == message_kind::leaving) has_left_[i] = 1;
        if (note(*message) && is_first_) send(*message);
      }
      if (links_[i].open() || std::exchange(has_left_[i], 1) != 0) continue;
      tell({message_kind::launcher_lost, concat("the launcher of host ", is_first_ ? i + 1 : 0, " has gone")});
    }
  }

  /// The first failure on any host, or nothing.
  const std::string& failure() const noexcept { return failure_; }
  void tell_failure(const std::string& text) { tell({message_kind::job_failed, text.substr(0, longest_text)}); }

  /// Why another host's ranks are about to die, or nothing. They may yet end well.
  const std::string& interruption() const noexcept { return interruption_; }
  void tell_interruption(const std::string& text) { tell({message_kind::launcher_interrupted, text}); }

  /// Why ranks wait in vain for the job that is their `nth` to join, or nothing. A lost link may be the network's
  /// doing, so it counts only against the first.
  std::string absence_from(int nth) const {
    if (!absence_.empty() && nth == absentee_joins_ + 1) return absence_;
    return nth == 1 ? loss_ : "";
  }
  /// A rank has ended after it joined so many jobs.
  void tell_absence(int joins, const std::string& text) { tell({message_kind::rank_absent, concat(joins, " ", text)}); }

  /// Says that this host has nothing more to tell. Host 0 speaks for all, so it is the last to call this.
  void leave() { send({message_kind::leaving, {}}); }
  bool have_left() const noexcept { return std::find(has_left_.begin(), has_left_.end(), 0) == has_left_.end(); }

 private:
  static constexpr std::size_t longest_text = 4096;

  /// Whether it is news.
  LOCKSTEP_DETAIL_COLD bool note(const control_message& message) {
    const std::string& text = message.body;
    if (message.kind == message_kind::rank_absent) {
      const std::size_t space = text.find(' ');
      const long long joins = parse_integer(std::string_view(text).substr(0, space)).value_or(-1);
      if (joins < 0 || (!absence_.empty() && joins >= absentee_joins_)) return false;
      absentee_joins_ = joins;
      absence_ = text.substr(space + 1);
      return true;
    }
    std::string* const first = message.kind == message_kind::job_failed             ? &failure_
                               : message.kind == message_kind::launcher_lost        ? &loss_
                               : message.kind == message_kind::launcher_interrupted ? &interruption_
                                                                                    : nullptr;
    if (first == nullptr || !first->empty()) return false;
    *first = text;
    return true;
  }

  void tell(const control_message& message) {
    if (!links_.empty() && note(message)) send(message);
  }

  void send(const control_message& message) {
    for (control_link& link : links_) link.send(message.kind, message.body);
  }

  std::vector<control_link> links_;
  std::vector<int> has_left_;
  bool is_first_;
  std::string failure_;
  std::string loss_;
  std::string interruption_;
  std::string absence_;
  long long absentee_joins_ = 0;
};

}  // namespace lockstep::detail
