// How a rank waits for the network, which has to be polled.
#pragma once

#include <sched.h>

#include <ctime>

#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail {

/// Returns once `done()`, and throws if the job fails first. A long wait naps, so that it leaves the core to others.
template <class Done>
void poll_until(const group& members, const Done& done) {
  // A nap costs about 0.1 ms of latency, in which the kernel or the card goes on moving data.
  const double eager_seconds = members.membership().oversubscribed() ? 50e-6 : 2e-3;
  for (double start = -1;;) {
    // In this order, a peer that finished this call and failed afterwards does not fail the call.
    const bool failed = members.monitor().failed();
    if (done()) return;
    if (failed) members.monitor().throw_if_failed();
    const double now = monotonic_seconds();
    if (start < 0) start = now;
    if (now - start < eager_seconds) {
      ::sched_yield();
    } else {
      const timespec nap{0, 50'000};
      ::nanosleep(&nap, nullptr);
    }
  }
}

}  // namespace lockstep::detail
