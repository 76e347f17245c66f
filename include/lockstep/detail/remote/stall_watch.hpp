// Names the two waits of a service that no call's deadline covers.
#pragma once

#include <atomic>
#include <cstdint>

#include "lockstep/detail/remote/call_table.hpp"

namespace lockstep::detail::rpc {

/// One thread at a time calls `tick`, at least twice a second.
class stall_watch {
 public:
  stall_watch(const group& members, const mailbox& mail, handler_pool& handlers, call_table& calls) noexcept
      : group_(members), mailbox_(mail), handlers_(handlers), calls_(calls) {}

  LOCKSTEP_DETAIL_COLD void tick(bool is_shutting_down) {
    const double now = clock_.now();
    const double timeout = group_.monitor().timeout_seconds();
    if (idle_.seconds(is_shutting_down ? 1 + mailbox_.sent() + mailbox_.received() : 0, now) > timeout) {
      calls_.warn_once("idle", concat("waits for its remote::service to shut down, and has made or served no call for ",
                                      seconds_text(timeout),
                                      "; another rank has not called `shutdown`, or a handler is still running"));
    }

    const double blocked = blocked_.seconds(handlers_.blocked_turn(), now);
    if (blocked < 1) return;
    const std::string cause = concat("a handler cannot go on from its remote call, since ", handlers_.last_handler(),
                                     " is blocked, perhaps on a lock that the first holds; hold no lock across a call, "
                                     "or set service_options::concurrent_handlers above 1");
    if (group_.monitor().failed()) return handlers_.break_deadlock();
    if (blocked > timeout) return group_.monitor().report(error(error_kind::timeout, group_.job_rank(), cause));
    calls_.warn_once("blocked", concat(cause, "; the job fails after ", seconds_text(timeout)));
  }

 private:
  /// How long a number other than 0 has stayed the same.
  class constancy {
   public:
    double seconds(std::uint64_t number, double now) noexcept {
      if (std::exchange(last_, number) != number || number == 0) since_ = now;
      return now - since_;
    }

   private:
    std::uint64_t last_ = 0;
    double since_ = 0;
  };

  const group& group_;
  const mailbox& mailbox_;
  handler_pool& handlers_;
  call_table& calls_;
  awake_clock clock_;
  constancy idle_;
  constancy blocked_;
};

}  // namespace lockstep::detail::rpc
