// Where rank 0 greets the other ranks, and host 0 the other hosts, and holds them until all have come.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/fault.hpp"
#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/control/ready_set.hpp"
#include "lockstep/detail/os/socket.hpp"

namespace lockstep::detail {

/// Nothing that a stranger sends, or fails to send, holds it up. A caller costs the same however many have come.
class lobby {
 public:
  /// Reads a caller's hello, and gives the free slot that it takes. If it gives none or throws, the caller is dropped.
  using interviewer = std::function<std::optional<std::size_t>(control_link& caller, std::string_view hello)>;
  using loss_handler = std::function<void(std::size_t slot)>;

  /// Slot 0 is the owner's, and has no link.
  lobby(std::size_t slots, std::string_view greeting) : links_(slots), ready_(slots), greeting_(greeting) {}

  /// In place of the earlier listeners.
  LOCKSTEP_DETAIL_COLD void listen(std::vector<unique_fd> listeners) {
    listeners_ = std::move(listeners);
    for (std::size_t i = 0; i < listeners_.size(); ++i)
      ready_.watch({listeners_[i].get(), POLLIN, 0}, links_.size() + i);
  }

  /// By slot. That of a free slot is closed.
  std::vector<control_link>& links() noexcept { return links_; }
  bool is_taken(std::size_t slot) const noexcept { return slot == 0 || links_[slot].open(); }

  /// Waits up to `seconds`, and deals with what has happened.
  LOCKSTEP_DETAIL_COLD void attend(double seconds, const interviewer& interview, const loss_handler& on_loss) {
    for (const std::uint64_t key : ready_.wait(seconds)) {
      if (key < links_.size()) {
        // A member says nothing until it is welcomed.
        control_link& member = links_[key];
        if (!member.open() || (!member.receive() && member.open())) continue;
        on_loss(key);
        member = {};
      } else if (key < links_.size() + listeners_.size()) {
        greet(listeners_[key - links_.size()].get());
      } else if (const auto caller = callers_.find(key); caller != callers_.end()) {
        hear(caller->second, interview);
        if (!caller->second.open()) callers_.erase(caller);
      }
    }
  }

  /// Tells the members why the job will not start.
  LOCKSTEP_DETAIL_COLD void refuse_all(const error& failure) {
    const control_frame refusal(message_kind::refusal, encode_fault(fault_of(failure, -1)));
    for (control_link& link : links_) link.send(refusal);
  }

 private:
  static constexpr std::size_t most_strangers = 64;

  /// One at a time, so that callers are heard between newcomers. One that is pushed out calls again.
  LOCKSTEP_DETAIL_COLD void greet(int listener) {
    unique_fd socket(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    const bool exhausted = !socket && (errno == EMFILE || errno == ENFILE);
    if (exhausted && callers_.empty()) checked_fd(-1, "accept another rank or host");
    if (exhausted || (socket && callers_.size() >= links_.size() + most_strangers)) callers_.erase(callers_.begin());
    if (!socket || is_other_user(socket.get())) return;
    set_socket_option(socket.get(), IPPROTO_TCP, TCP_NODELAY, 1);
    control_link& caller = callers_[next_key_] = control_link(std::move(socket), largest_hello);
    ready_.watch(caller.interest(), next_key_++);
    caller.send(message_kind::greeting, greeting_);
  }

  LOCKSTEP_DETAIL_COLD void hear(control_link& caller, const interviewer& interview) {
    const auto message = caller.receive();
    if (!message) return;
    std::optional<std::size_t> slot;
    try {
      if (message->kind == message_kind::hello) slot = interview(caller, message->body);
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): a stranger is only dropped
    }
    if (!slot) return caller.close();
    ready_.watch(caller.interest(), *slot);
    links_[*slot] = std::exchange(caller, {});
  }

  std::vector<unique_fd> listeners_;
  std::vector<control_link> links_;
  ready_set ready_;  // its keys count through the slots and the listeners; the callers' lie far above
  std::uint64_t next_key_ = std::uint64_t{1} << 32U;
  std::map<std::uint64_t, control_link> callers_;
  std::string_view greeting_;
};

}  // namespace lockstep::detail
