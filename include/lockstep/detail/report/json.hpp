// The report for programs, and its timeline in the trace format that Perfetto reads.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/report/forecast.hpp"
#include "lockstep/detail/report/story.hpp"
#include "lockstep/detail/report/timeline.hpp"
#include "lockstep/detail/report/verdict.hpp"

namespace lockstep::detail::reporting {

/// Writes objects and lists, and minds their commas. A member of a list has a null key.
class json_writer {
 public:
  LOCKSTEP_DETAIL_COLD json_writer& open(const char* key, char bracket) {
    start(key);
    out_ += bracket;
    return *this;
  }
  LOCKSTEP_DETAIL_COLD json_writer& close(char bracket) {
    out_ += bracket;
    return *this;
  }
  LOCKSTEP_DETAIL_COLD json_writer& literal(const char* key, std::string_view value) {
    start(key);
    out_ += value;
    return *this;
  }
  LOCKSTEP_DETAIL_COLD json_writer& text(const char* key, std::string_view value) {
    return literal(key, concat('"', escaped(value, markup::json), '"'));
  }
  LOCKSTEP_DETAIL_COLD json_writer& real(const char* key, double value, std::size_t places = 9) {
    return literal(key, decimal(value, places));
  }
  LOCKSTEP_DETAIL_COLD json_writer& whole(const char* key, std::uint64_t value) { return literal(key, concat(value)); }

  std::string finish() const { return out_ + '\n'; }

 private:
  LOCKSTEP_DETAIL_COLD void start(const char* key) {
    if (!out_.empty() && out_.back() != '{' && out_.back() != '[') out_ += key == nullptr ? ",\n" : ", ";
    if (key != nullptr) append(out_, {'"', key, "\": "});
  }

  std::string out_;
};

LOCKSTEP_DETAIL_COLD inline void write_rank(json_writer& out, const breakdown& job, std::size_t rank) {
  const step_means& times = job.ranks[rank];
  const rank_facts& facts = job.records[rank].facts;
  out.open(nullptr, '{')
      .real("rank", job.job_rank(rank), 0)
      .text("host", job.records[rank].host)
      .text("cpus", job.records[rank].cpus)
      .real("step_seconds", times.total);
  if (facts.gpu_node >= 0) out.real("gpu_numa_node", facts.gpu_node, 0);
  if (job.is_pipeline()) out.whole("stage", rank).real("idle_share", times.idle(), 4);
  out.open("seconds", '{');
  for (std::size_t each = 0; each < part_count; ++each) out.real(part_names[each].key, times.seconds[each]);
  out.close('}').real("bytes_per_step", times.bytes, 0).real("weight_per_step", times.weight, 2);
  out.open("peak_bytes", '{').whole("lockstep", facts.library_bytes).whole("process", facts.process_bytes);
  out.whole("device", facts.device_bytes).close('}').close('}');
}

LOCKSTEP_DETAIL_COLD inline void write_group(json_writer& out, const breakdown& job) {
  out.text("group", job.label()).whole("world_size", job.ranks.size()).text("setting", job.records[0].setting);
  out.whole("steps", job.facts().steps).whole("timed_steps", job.timed_steps).whole("pauses", job.pauses);
  out.real("paused_share", job.paused_share, 4)
      .real("step_seconds", job.mean.total)
      .real("calls_per_step", job.calls, 2);
  out.literal("data_is_measured", job.times_data ? "true" : "false");
  if (job.is_pipeline()) out.whole("micro_batches", job.facts().micro_batches);
  out.real("latency_seconds", job.latency).real("bytes_per_second", job.bandwidth(), 0).open("verdict", '[');
  for (const finding& each : verdict::on(job)) {
    out.open(nullptr, '{').text("kind", each.kind).literal("rank", each.rank < 0 ? "null" : concat(each.rank));
    out.real("share", each.share, 4).text("text", each.text).text("advice", each.advice).close('}');
  }
  out.close(']').open("ranks", '[');
  for (std::size_t rank = 0; rank < job.ranks.size(); ++rank) write_rank(out, job, rank);
  out.close(']').open("forecast", '[');
  for (const forecast& each : forecasts(job)) {
    out.open(nullptr, '{').real("world_size", each.ranks, 0).real("step_seconds", each.step_seconds);
    out.real("efficiency", each.efficiency, 4).real("scaled_efficiency", each.scaled_efficiency, 4).close('}');
  }
  out.close(']');
}

// report.json's state ends at the first of these, and its waits at the second.
inline constexpr std::string_view json_waits_mark = ", \"waits\": ";
inline constexpr std::string_view json_rest_mark = ", \"recoveries\": ";

LOCKSTEP_DETAIL_COLD inline void write_story(json_writer& out, const job_story& story) {
  const auto list = [&](const char* key, const std::vector<int>& ranks) {
    std::string numbers;
    for (const int rank : ranks) append(numbers, {numbers.empty() ? "" : ", ", rank});
    out.literal(key, concat('[', numbers, ']'));
  };
  out.text("state", name_of(story.state)).text("run", concat(story.run)).real("written_at", story.written_at, 3);
  story.cause.empty() ? out.literal("cause", "null") : out.text("cause", story.cause);
  out.open("waits", '[');
  for (const open_wait& each : story.held_up.waits) {
    out.open(nullptr, '{').text("call", each.call).text("file", each.file).real("line", each.line, 0);
    out.text("group", each.group).real("seconds", each.seconds, 1);
    list("ranks", each.ranks);
    list("waiting_for", each.awaited);
    out.close('}');
  }
  out.close(']').whole("unlisted_waits", story.held_up.unlisted_waits);
  list("silent_ranks", story.held_up.silent_ranks);
  out.real("recoveries", story.recoveries, 0).open("recovery_causes", '[');
  for (const std::string& cause : story.recovery_causes) out.text(nullptr, cause);
  out.close(']');
}

/// The top level describes the main group, as it did when a job had one record. `groups` is not empty.
LOCKSTEP_DETAIL_COLD inline std::string report_json(const std::vector<breakdown>& groups, const job_story& story = {}) {
  json_writer out;
  write_story(out.open(nullptr, '{').whole("version", 1), story);
  write_group(out, main_group(groups));
  out.open("groups", '[');
  for (const breakdown& each : groups) {
    write_group(out.open(nullptr, '{'), each);
    out.close('}');
  }
  return out.close(']').close('}').finish();
}

/// Each rank is a process with two threads for each group, since calls may run beside the program.
LOCKSTEP_DETAIL_COLD inline void write_events(json_writer& out, const breakdown& job, std::size_t group_number) {
  const timeline laid = lay_out(job, step_record::sample_capacity);
  const auto open_event = [&](const char* name, const char* phase, std::size_t rank, bool is_call) {
    // Trace viewers take process 0 for the kernel.
    const std::size_t process = 2 * static_cast<std::size_t>(job.job_rank(rank)) + 1;
    out.open(nullptr, '{').text("name", name).text("ph", phase).whole("pid", process);
    out.whole("tid", 2 * group_number * most_ranks + process + (is_call ? 1 : 0));
  };
  const auto name_track = [&](const char* what, std::size_t rank, bool is_call, std::string_view name) {
    open_event(what, "M", rank, is_call);
    out.open("args", '{').text("name", name).close('}').close('}');
  };
  for (std::size_t rank = 0; rank < laid.ranks; ++rank) {
    name_track("process_name", rank, false, concat("rank ", job.job_rank(rank), " on ", job.records[rank].host));
    name_track("thread_name", rank, false, "program" + in_group(job.label()));
    name_track("thread_name", rank, true, "communication" + in_group(job.label()));
  }
  for (const auto& [rank, span, start] : laid.spans) {
    // Both ends are rounded to nanoseconds, so that a span which ends with its step still lies inside it.
    const double begin = std::round(start * 1e9);
    const double end = std::round((start - span.begin + span.end) * 1e9);
    open_event(name_of(span.kind), "X", rank, span.is_call());
    out.real("ts", begin / 1e3, 3).real("dur", (end - begin) / 1e3, 3).open("args", '{').whole("step", span.step);
    if (span.is_call()) out.real("bytes", span.bytes, 0);
    out.close('}').close('}');
  }
}

LOCKSTEP_DETAIL_COLD inline std::string trace_json(const std::vector<breakdown>& groups) {
  json_writer out;
  out.open(nullptr, '{').open("otherData", '{').text("setting", main_group(groups).records[0].setting).close('}');
  out.open("traceEvents", '[');
  for (std::size_t number = 0; number < groups.size(); ++number) write_events(out, groups[number], number);
  return out.close(']').close('}').finish();
}

}  // namespace lockstep::detail::reporting
