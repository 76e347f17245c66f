// Jobs whose timings are written by hand, in milliseconds.
#pragma once

#include <doctest/doctest.h>

#include <functional>
#include <string>

#include "lockstep/detail/report/gather.hpp"
#include "report/recording.hpp"

namespace test {

namespace reporting = lockstep::detail::reporting;

struct made_up_step {
  float compute = 10;
  float data = 0;
  float optimizer = 0;
  float weight = 32;

  float work() const { return compute + data + optimizer; }
};

/// Each step ends `exposed` after its slowest rank arrives. It moves 1 MB in 2 calls, whose latency is 0.05.
inline rank_records made_up_job(int ranks, float exposed, const std::function<made_up_step(int rank, int step)>& work,
                                int steps = 40) {
  rank_records records(static_cast<std::size_t>(ranks));
  for (int step = 0; step < steps; ++step) {
    float slowest = 0;
    for (int rank = 0; rank < ranks; ++rank) slowest = std::max(slowest, work(rank, step).work());
    for (int rank = 0; rank < ranks; ++rank) {
      const made_up_step own = work(rank, step);
      const float total = slowest + exposed;
      lockstep::detail::step_sample sample{static_cast<std::uint64_t>(step + 2),
                                           total,
                                           own.data,
                                           own.optimizer,
                                           0,
                                           total - own.work(),
                                           0,
                                           0.05F,
                                           2,
                                           1e6F,
                                           own.weight};
      scale_times(sample, 1e-3F);
      auto& record = records[static_cast<std::size_t>(rank)];
      record.rank = rank;
      record.samples.push_back(sample);
      record.facts.steps = sample.step;
      record.facts.has_replica = record.facts.times_data = true;
    }
  }
  return records;
}

inline rank_records even_job(int ranks, float exposed, made_up_step each = {}, int steps = 40) {
  return made_up_job(ranks, exposed, [=](int, int) { return each; }, steps);
}

inline lockstep::step_report report_on(const rank_records& records) {
  return reporting::report_on({reporting::break_down(records)});
}

/// Such as "straggler@3 communication-bound".
inline std::string verdict_of(const lockstep::step_report& report) {
  std::string all;
  for (const lockstep::finding& each : report.findings()) {
    all += (all.empty() ? "" : " ") + each.kind + (each.rank < 0 ? "" : "@" + std::to_string(each.rank));
  }
  return all;
}

inline std::string verdict_of(const rank_records& records) { return verdict_of(report_on(records)); }

}  // namespace test
