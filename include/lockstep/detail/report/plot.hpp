// The page's axes, and its plot of step time over the run.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "lockstep/detail/report/breakdown.hpp"
#include "lockstep/detail/report/story.hpp"

namespace lockstep::detail::reporting {

/// The least of 1, 2 or 5 times a power of ten that cuts `length` into at most `parts`.
LOCKSTEP_DETAIL_COLD inline double tick_distance(double length, int parts) noexcept {
  double power = 1e-9;
  while (power < 1e18 && 5 * power * parts < length) power *= 10;
  return power * parts >= length ? power : 2 * power * parts >= length ? 2 * power : 5 * power;
}

/// The labels under a timeline.
LOCKSTEP_DETAIL_COLD inline std::string time_axis(double seconds) {
  std::string out = "<div class=row><span>time</span><div class=axis>";
  const double distance = tick_distance(seconds, 8);
  for (int tick = 0; tick < 9 && tick * distance <= 0.95 * seconds; ++tick) {
    append(out, {"<b style=\"left:", decimal(100 * ratio(tick * distance, seconds), 3), "%\">",
                 tick == 0 ? "0" : duration(tick * distance), "</b>"});
  }
  return out + "</div></div>\n";
}

/// A dot for each timed step of the group's first rank, after those from before the last recovery.
LOCKSTEP_DETAIL_COLD inline std::string step_time_plot(const breakdown& job, const step_history& earlier) {
  step_history all = earlier;
  all.add_job(job.records[0].samples, job.facts().steps);
  if (all.samples.empty()) return {};
  std::vector<double> totals(all.samples.size());
  double longest = 0;
  for (std::size_t at = 0; at < totals.size(); ++at) longest = std::max(longest, totals[at] = all.samples[at].total);
  // A few pauses would flatten all else.
  const double highest = std::min(1.1 * longest, 4 * median(totals));
  const auto last_step = static_cast<double>(std::max(all.steps(), all.samples.back().step));
  const auto x = [&](double step) { return decimal(70 + 820 * ratio(step, last_step), 1); };
  const auto y = [&](double seconds) { return decimal(150 - 140 * std::min(ratio(seconds, highest), 1.0), 1); };

  std::string out =
      "<h2>Step time over the run</h2>\n<svg viewBox=\"0 0 920 172\" role=img aria-label=\"step time by step\">\n";
  const double rise = tick_distance(highest, 5);
  for (int tick = 0; tick <= 5 && tick * rise <= highest; ++tick) {
    append(out, {"<path d=\"M70 ", y(tick * rise), "H890\"/><text x=62 dy=4 text-anchor=end y=", y(tick * rise), ">",
                 tick == 0 ? "0" : duration(tick * rise), "</text>\n"});
  }
  const double stride = std::max(tick_distance(last_step, 8), 1.0);
  for (int tick = 0; tick <= 8 && tick * stride <= last_step; ++tick) {
    append(out, {"<text y=169 text-anchor=middle x=", x(tick * stride), ">", tick == 0 ? "step " : "",
                 decimal(tick * stride), "</text>\n"});
  }
  for (const std::uint64_t end : earlier.job_ends)
    append(out, {"<path class=recovery d=\"M", x(static_cast<double>(end)), " 5V150\"/>\n"});
  for (const step_sample& each : all.samples) {
    append(out, {"<circle r=2.5 cx=", x(static_cast<double>(each.step)), " cy=", y(each.total),
                 each.total > highest ? " class=over" : "", "><title>step ", each.step, ": ", duration(each.total),
                 "</title></circle>\n"});
  }
  append(out, {"</svg>\n<p><small>Each dot is a timed step. A long job times an even sample of its steps.",
               longest > highest ? concat(" Red ones are off the scale, up to ", duration(longest), ".") : "",
               earlier.job_ends.empty() ? "" : " A dashed line is a recovery; steps made twice count twice.",
               "</small></p>\n"});
  return out;
}

}  // namespace lockstep::detail::reporting
