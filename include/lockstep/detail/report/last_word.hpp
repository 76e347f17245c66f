// The launcher's part in the report. It outlives every rank, and knows the signal that a killed one could not tell.
#pragma once

#include <functional>
#include <string>

#include "lockstep/detail/launch/supervisor.hpp"
#include "lockstep/detail/report/disk_thread.hpp"
#include "lockstep/detail/report/files.hpp"

namespace lockstep::detail::reporting {

/// Blocks, but not for ever. It leaves it to rank 0 to warn of a folder that cannot be written.
LOCKSTEP_DETAIL_COLD inline void write_for_launcher(std::function<void()> work) {
  notifier mute;
  mute.silent = true;
  disk_thread(mute, std::move(work)).wait();
}

LOCKSTEP_DETAIL_COLD inline job_story story_of(const launch_result& result) {
  job_story story;
  story.cause = result.failure;
  if (result.interruption != 0) {
    story.state = job_state::stopped;
    story.cause = concat("stopped by ", signal_text(result.interruption), story.cause.empty() ? "" : "; ", story.cause);
  } else if (result.status == stopped_status && result.failure.empty()) {
    story.state = job_state::stopped;
    story.cause = orderly_stop;
  } else if (result.status != 0) {
    story.state = job_state::failed;
    if (story.cause.empty()) story.cause = concat("the launcher ended with status ", result.status);
  }
  return story;
}

/// After all of this host's ranks have ended. What was written before `started_at` is another run's.
LOCKSTEP_DETAIL_COLD inline void have_last_word(const std::string& folder, int ranks, double started_at,
                                                job_story story) {
  remove_drafts(folder);
  const written_report found(folder);
  if (!found.is_written_since(started_at)) return write_files(folder, without_steps(ranks), story);
  story.run = found.run();
  // Ranks that exit with 0 may have caught a signal or an error, and then rank 0 knew more.
  if (story.state != job_state::finished || found.says(job_state::running)) found.amend(story);
}

LOCKSTEP_DETAIL_COLD inline launch_result attempt_with_report(const std::string& folder, const host_place& place,
                                                              const std::function<launch_result()>& attempt) {
  const int ranks = place.size;
  const job_story opening{job_state::running, new_run_number()};
  // The program may take long to reach its job, or never do so, and an earlier run's report must not stand till then.
  if (place.index == 0) {
    const auto in_time = [opening] { return wall_seconds() - opening.written_at < disk_thread::patience_seconds; };
    write_for_launcher([=] { write_files(folder, without_steps(ranks), opening, in_time); });
  }
  const auto conclude = [&](job_story story) {
    story.run = opening.run;
    write_for_launcher([=] { have_last_word(folder, ranks, opening.written_at, story); });
  };
  try {
    launch_result result = attempt();
    if (result.had_first_rank) conclude(story_of(result));
    return result;
  } catch (const error& failure) {
    if (place.index == 0) conclude({job_state::failed, 0, wall_seconds(), failure.what()});
    throw;
  }
}

/// Until the hosts have met, none knows whether rank 0 will be its own. A job that this host comes late to keeps its
/// report.
LOCKSTEP_DETAIL_COLD inline void remove_earlier_report(const std::string& folder, double started_at) {
  const written_report found(folder);
  if (found.is_written_since(found.says(job_state::running) ? started_at - stale_seconds : started_at)) return;
  for (const char* name : {"/report.json", "/report.html", "/trace.json"}) ::unlink(concat(folder, name).c_str());
}

LOCKSTEP_DETAIL_COLD inline launch_result supervise_with_report(launch_plan&& plan) {
  const std::string folder = requested_folder();
  if (!folder.empty() && plan.hosts.most_hosts > 1)
    write_for_launcher([folder, now = wall_seconds()] { remove_earlier_report(folder, now); });
  return supervise(std::move(plan), [&](const host_place& place, const std::function<launch_result()>& attempt) {
    return folder.empty() ? attempt() : attempt_with_report(folder, place, attempt);
  });
}

}  // namespace lockstep::detail::reporting
