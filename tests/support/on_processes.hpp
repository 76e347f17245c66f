// Runs a test's body in a job of its own, on the first few of the processes that a launcher has started.
#pragma once

#include <stdexcept>

#include "support/internals.hpp"
#include "support/ranks.hpp"

namespace test {

/// Of all the processes. It only keeps them in step, so it outlives the tests that fail their own job.
inline lockstep::job& launched_job() {
  static lockstep::job job([] {
    lockstep::job_options options;
    options.quiet = true;
    return options;
  }());
  return job;
}

/// Every process calls it. Those that take no part wait asleep, and all throw the first cause of a failure.
inline void on_processes(int ranks, const std::function<void(lockstep::job&)>& body) {
  namespace detail = lockstep::detail;
  static const side_channel everyone(launched_job());
  static int jobs = 0;
  detail::rank_origin origin{detail::access::state(launched_job())->membership().launch(), {120, true, {}}, {}, {}};
  origin.launch.job_name += detail::concat("-", ++jobs);
  origin.launch.size = origin.launch.local_size = ranks;
  origin.out.silent = true;
  std::string cause;
  if (origin.launch.rank < ranks) {
    auto job =
        detail::access::make<lockstep::job>(std::in_place, std::make_unique<detail::job_runtime>(std::move(origin)));
    try {
      body(job);
    } catch (const std::exception& failure) {
      job.fail(failure);
    }
    detail::access::state(job)->leave();
    cause = message_of([&] { monitor_of(job).throw_if_failed(); });
  }
  // Rank 0 stays to the end, so it knows of every failure.
  cause = everyone.broadcast(cause);
  if (!cause.empty()) throw std::runtime_error(cause);
}

}  // namespace test
