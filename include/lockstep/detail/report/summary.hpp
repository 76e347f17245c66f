// The report as a few lines for a terminal.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "lockstep/detail/report/forecast.hpp"
#include "lockstep/detail/report/verdict.hpp"

namespace lockstep::detail::reporting {

LOCKSTEP_DETAIL_COLD inline std::string headline(const breakdown& job) {
  std::string line = concat(job.label(), job.label().empty() ? "" : ": ", counted(job.size(), "rank"),
                            job.facts().replicas > 1 ? concat(" (one of ", job.facts().replicas, " replicas)") : "",
                            ", ", counted(job.facts().steps, "step"));
  if (job.timed_steps == 0) return line;
  append(line, {", ", duration(job.mean.total), " a step (mean of ", job.timed_steps, " timed"});
  if (job.pauses != 0)
    append(line, {"; left out: ", counted(job.pauses, "pause"), ", ", percent(job.paused_share), " of the time"});
  return line + ")";
}

LOCKSTEP_DETAIL_COLD inline std::string traffic_line(const breakdown& job) {
  std::string line = concat(byte_count(job.mean.bytes), " a step in ", counted(std::lround(job.calls), "call"),
                            "; latency ", duration(job.latency));
  // The calls of a pipeline are mostly waits.
  if (job.bandwidth() > 0 && !job.is_pipeline()) append(line, {", bandwidth ", byte_count(job.bandwidth()), "/s"});
  return line;
}

LOCKSTEP_DETAIL_COLD inline std::string memory_line(const breakdown& job) {
  const auto peak = [&](std::uint64_t rank_facts::* bytes) {
    std::uint64_t most = 0;
    for (const rank_record& record : job.records) most = std::max(most, record.facts.*bytes);
    return byte_count(static_cast<double>(most));
  };
  std::string line =
      concat("process ", peak(&rank_facts::process_bytes), ", lockstep's buffers ", peak(&rank_facts::library_bytes));
  if (job.facts().gpus != 0) append(line, {", GPU ", peak(&rank_facts::device_bytes)});
  return line;
}

LOCKSTEP_DETAIL_COLD inline std::string idle_line(const breakdown& job) {
  std::string line;
  for (std::size_t stage = 0; stage < job.ranks.size(); ++stage)
    append(line, {stage == 0 ? "stage " : ", stage ", stage, " ", percent(job.ranks[stage].idle())});
  return concat(line, "; with ", job.facts().micro_batches,
                job.facts().micro_batches == 1 ? " micro-batch" : " micro-batches", ", equal stages idle for ",
                percent(job.bubble()));
}

LOCKSTEP_DETAIL_COLD inline void append_cell(std::string& out, std::string_view text, bool is_wide = false) {
  const std::size_t width = is_wide ? 14 : 10;
  out.append(width - std::min(text.size(), width - 1), ' ').append(text);
}

/// Beyond four ranks, the table has their mean, the rank that waits least and the one that waits most.
LOCKSTEP_DETAIL_COLD inline void append_table(std::string& out, const breakdown& job) {
  const auto is_unmeasured = [&](std::size_t column) { return column == data && !job.times_data; };
  const auto append_row = [&](const std::string& name, const step_means& times) {
    out += '\n';
    append_cell(out, name);
    for (std::size_t each = 0; each < part_count; ++each) {
      append_cell(out, is_unmeasured(each) ? not_measured : percent(times.share(static_cast<part>(each))),
                  is_unmeasured(each));
    }
  };
  out += '\n';
  append_cell(out, "rank");
  for (std::size_t each = 0; each < part_count; ++each) append_cell(out, part_names[each].heading, is_unmeasured(each));
  const rank_extremes shown = waiting_extremes(job);
  const bool all = job.size() <= 4;
  if (!all) append_row("mean", job.mean);
  for (std::size_t rank = 0; rank < job.ranks.size(); ++rank) {
    if (all || rank == shown.least || rank == shown.most) append_row(concat(job.job_rank(rank)), job.ranks[rank]);
  }
}

LOCKSTEP_DETAIL_COLD inline std::string summary_of(const breakdown& job, const std::vector<finding>& findings) {
  std::string out = concat("step report: ", headline(job));
  if (job.timed_steps != 0) append_table(out, job);
  if (job.timed_steps != 0 && job.is_pipeline()) append(out, {"\n  idle: ", idle_line(job)});
  if (job.calls > 0) append(out, {"\n  traffic: ", traffic_line(job)});
  append(out, {"\n  peak memory: ", memory_line(job)});
  const char* lead = "\n  forecast efficiency at this global batch (at this batch per rank): ";
  for (const forecast& each : forecasts(job)) {
    if (each.ranks == 1) continue;
    append(out, {lead, each.ranks, " ranks ", percent(each.efficiency), " (", percent(each.scaled_efficiency), ")"});
    lead = ", ";
  }
  for (const finding& each : findings) {
    append(out, {"\n  ", each.kind, ": ", each.text, "."});
    if (!each.advice.empty()) append(out, {"\n    ", each.advice});
  }
  return out;
}

}  // namespace lockstep::detail::reporting
