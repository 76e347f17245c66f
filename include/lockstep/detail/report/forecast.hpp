// What a step would take at other world sizes, on the same kind of devices and links.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "lockstep/detail/report/breakdown.hpp"

namespace lockstep::detail::reporting {

struct forecast {
  int ranks = 1;
  double step_seconds = 0;       ///< With the global batch as it is.
  double efficiency = 0;         ///< Then the speed-up over one rank, divided by `ranks`.
  double scaled_efficiency = 0;  ///< With each rank's batch as it is: the share of the step that is a rank's own work.
};

/// What each of `ranks` ranks does by itself in a step, with `load` times its present samples.
inline double own_work(const breakdown& job, int ranks, double load) noexcept {
  const auto& seconds = job.mean.seconds;
  const double update = seconds[optimizer] * (job.facts().shards_optimizer ? ratio(job.size(), ranks) : 1);
  return load * (seconds[data] + seconds[compute]) + update + seconds[between];
}

/// The whole step. A call's latency grows with the depth of a tree, and its traffic as a ring's does, with (N - 1) / N.
LOCKSTEP_DETAIL_COLD inline double forecast_step(const breakdown& job, int ranks, double load) {
  const double now = job.size();
  const double then = ranks;
  const double alone = own_work(job, ranks, load);
  if (ranks == 1) return alone;
  const double communication = (job.communication() - job.transfer()) * std::log2(then) / std::log2(now) +
                               job.transfer() * (1 - 1 / then) / (1 - 1 / now);
  // No more hides than does now, as a share of compute or of communication.
  const double hides = job.hidden_on_slowest * std::min(load, ratio(communication, job.communication()));
  return alone + communication - hides + load * job.mean.seconds[waiting];
}

/// Then the times are those of taking turns on a core. In under a second, a few lost turns say nothing yet.
LOCKSTEP_DETAIL_COLD inline bool is_crowded(const breakdown& job) noexcept {
  const bool is_long = job.mean.total * static_cast<double>(job.facts().steps) >= 1;
  for (const rank_record& each : job.records) {
    if (lacks_cores(each.facts) || (is_long && each.facts.queued_share >= queued_limit)) return true;
  }
  return false;
}

/// Empty where no communication was measured, on a crowded host, and where ranks have different roles or links: in a
/// pipeline, or with replicas.
LOCKSTEP_DETAIL_COLD inline std::vector<forecast> forecasts(const breakdown& job) {
  const int now = job.size();
  if (now == 1 || job.is_pipeline() || job.facts().replicas > 1 || job.timed_steps < fewest_steps ||
      is_mostly_replayed(job) || is_crowded(job))
    return {};
  std::vector<forecast> all(5);
  const std::array<int, 5> sizes{1, now, 2 * now, 4 * now, 8 * now};
  for (std::size_t index = 0; index < all.size(); ++index) {
    const int ranks = sizes[index];
    // A sample cannot be split, so ranks beyond the global batch have none.
    const double samples = std::max<double>(std::round(job.mean.weight * now), now);
    const double busy = job.mean.weight > 0 ? std::min<double>(ranks, samples) : ranks;
    const double step = forecast_step(job, ranks, now / busy);
    const double efficiency = ratio(forecast_step(job, 1, now), ranks * step);
    all[index] = {ranks, step, busy < ranks ? std::min(efficiency, busy / ranks) : efficiency,
                  ratio(own_work(job, ranks, 1), forecast_step(job, ranks, 1))};
  }
  return all;
}

}  // namespace lockstep::detail::reporting
