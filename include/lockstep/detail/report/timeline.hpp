// A few steps of each rank on one time axis. Ranks share no clock, but they all leave a reduction together.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "lockstep/detail/report/breakdown.hpp"

namespace lockstep::detail::reporting {

struct placed_span {
  std::size_t rank = 0;
  step_span span;
  double start = 0;  ///< Seconds from the start of the timeline.
};

struct timeline {
  std::vector<placed_span> spans;
  std::size_t ranks = 0;
  double seconds = 0;
};

inline const char* name_of(span_kind kind) noexcept {
  constexpr std::array<const char*, 7> names{"step",          "waiting for data", "optimizer",         "reduction",
                                             "gradient call", "other call",       "waiting for a unit"};
  return names[std::min<std::size_t>(static_cast<std::size_t>(kind), names.size() - 1)];
}

/// Where a step's spans begin in a rank's timeline, or the timeline's size.
LOCKSTEP_DETAIL_COLD inline std::size_t find_step(const std::vector<step_span>& spans, std::uint32_t step) noexcept {
  std::size_t at = 0;
  while (at < spans.size() && (spans[at].kind != span_kind::step || spans[at].step != step)) ++at;
  return at;
}

/// The last steps, up to `most_steps`, that all the ranks with a timeline have.
LOCKSTEP_DETAIL_COLD inline timeline lay_out(const breakdown& job, std::size_t most_steps) {
  timeline laid;
  laid.ranks = static_cast<std::size_t>(std::min(job.size(), timeline_ranks));
  const auto is_common = [&](const step_span& each) {
    bool common = each.kind == span_kind::step;
    for (std::size_t rank = 1; common && rank < laid.ranks; ++rank) {
      common = find_step(job.records[rank].timeline, each.step) != job.records[rank].timeline.size();
    }
    return common;
  };
  std::size_t left = 0;
  for (const step_span& each : job.records[0].timeline) left += is_common(each) ? 1U : 0U;
  for (const step_span& step : job.records[0].timeline) {
    if (!is_common(step) || left-- > most_steps) continue;
    const double start = laid.seconds;
    for (std::size_t rank = 0; rank < laid.ranks; ++rank) {
      const std::vector<step_span>& spans = job.records[rank].timeline;
      for (std::size_t at = find_step(spans, step.step); at < spans.size() && spans[at].step == step.step; ++at) {
        laid.spans.push_back({rank, spans[at], start + spans[at].begin});
        laid.seconds = std::max(laid.seconds, start + spans[at].end);
      }
    }
  }
  return laid;
}

}  // namespace lockstep::detail::reporting
