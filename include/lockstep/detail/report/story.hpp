// What a report says of a job besides its timings: its state, its waits and its recoveries.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/detail/control/report_feed.hpp"
#include "lockstep/detail/os/posix.hpp"
#include "lockstep/detail/trace/step_record.hpp"

namespace lockstep::detail::reporting {

enum class job_state : std::uint8_t { running, finished, stopped, failed };

inline const char* name_of(job_state state) noexcept {
  constexpr std::array<const char*, 4> names{"running", "finished", "stopped", "failed"};
  return names[static_cast<std::size_t>(state)];
}

inline constexpr const char* orderly_stop = "stopped in good order, as after SIGTERM";

/// A running job's files are rewritten at least this often.
inline constexpr double rewrite_seconds = 4;
/// A `running` report that is older has lost its writer.
inline constexpr double stale_seconds = 20;

/// Never 0, and small enough for a signed number.
inline std::uint64_t new_run_number() { return random_word() >> 1U | 1U; }

/// One rank's timed steps over the jobs that it has been in, numbered on from one job to the next.
struct step_history {
  static constexpr std::size_t most_job_ends = 64;

  std::vector<step_sample> samples;
  std::vector<std::uint64_t> job_ends;

  std::uint64_t steps() const noexcept { return job_ends.empty() ? 0 : job_ends.back(); }

  LOCKSTEP_DETAIL_COLD void add_job(const std::vector<step_sample>& timed, std::uint64_t made) {
    for (step_sample each : timed) {
      each.step += steps();
      samples.push_back(each);
    }
    job_ends.push_back(steps() + made);
    if (job_ends.size() > most_job_ends) job_ends.erase(job_ends.begin());
    if (samples.size() <= 2 * step_record::sample_capacity) return;
    // By distance, so that the early jobs keep their share.
    const std::uint64_t gap = samples.back().step / step_record::sample_capacity + 1;
    std::size_t kept = 1;
    for (const step_sample& each : samples) {
      if (each.step >= samples[kept - 1].step + gap) samples[kept++] = each;
    }
    samples.resize(kept);
  }
};

struct job_story {
  job_state state = job_state::finished;
  std::uint64_t run = 0;
  double written_at = wall_seconds();
  std::string cause{};  ///< Of a stop or a failure.
  standstill held_up{};
  int recoveries = 0;
  std::vector<std::string> recovery_causes{};  ///< The last ones, oldest first.
  step_history earlier{};                      ///< From before the last recovery.
};

}  // namespace lockstep::detail::reporting
