// One rank's part of a report: taken from its job, and sent to the others as bytes.
#pragma once

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/detail/report/format.hpp"
#include "lockstep/job.hpp"

namespace lockstep::detail::reporting {

struct rank_record {
  rank_facts facts;
  std::string host;
  std::string setting;  ///< Devices, transport and the program's note.
  std::string sparse_parameter;
  std::vector<step_sample> samples;
  std::vector<step_span> timeline;
};

/// Only so many ranks have a timeline.
inline constexpr int timeline_ranks = 16;

LOCKSTEP_DETAIL_COLD inline clock_readings read_clocks(const training_facts& facts) {
  clock_readings now{monotonic_seconds()};
  timespec used{};
  ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  now.process = static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
  // Nanoseconds on a core, nanoseconds queued for one, and turns. Not every kernel has the file.
  const std::string line = read_system_file(facts.scheduler_file);
  const std::vector<std::string_view> fields = split_text(line, ' ');
  if (fields.size() == 3) now.queued = static_cast<double>(parse_integer(fields[1]).value_or(0)) / 1e9;
  return now;
}

LOCKSTEP_DETAIL_COLD inline void start_clocks(training_facts& facts) {
  facts.scheduler_file = concat("/proc/self/task/", ::syscall(SYS_gettid), "/schedstat");
  facts.at_start = read_clocks(facts);
}

LOCKSTEP_DETAIL_COLD inline rank_record take_record(job_state& state) {
  const training_facts& known = state.training;
  const std::string& note = state.options.note;
  rank_record record;
  record.host = this_host_name();
  record.setting = concat(known.devices, ", ", known.transport, note.empty() ? "" : "; ", note);
  record.sparse_parameter = known.sparse_parameter;

  rank_facts& facts = record.facts = known.numbers;
  facts.steps = state.timer.read(record.samples, record.timeline);
  facts.library_bytes += known.transport_bytes;
  facts.local_ranks = state.seat.local_size;
  facts.host_cores = state.seat.host_cores;
  facts.threads = state.threads;
  const clock_readings now = read_clocks(known);
  const double passed = now.wall - known.at_start.wall;
  facts.busy_cores = static_cast<float>(ratio(now.process - known.at_start.process, passed));
  facts.queued_share = static_cast<float>(ratio(std::max(now.queued - known.at_start.queued, 0.0), passed));
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  facts.process_bytes = static_cast<std::uint64_t>(usage.ru_maxrss) * 1024;
  if (state.launch.rank >= timeline_ranks) record.timeline.clear();
  return record;
}

template <class Plain>
std::string_view bytes_of(const Plain* values, std::size_t count) noexcept {
  return {reinterpret_cast<const char*>(values), count * sizeof(Plain)};
}

template <class Plain>
std::vector<Plain> values_of(std::string_view bytes) {
  std::vector<Plain> values(bytes.size() / sizeof(Plain));
  if (!values.empty()) bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(Plain));
  return values;
}

LOCKSTEP_DETAIL_COLD inline std::string encode(const rank_record& record) {
  wire_writer out;
  out.put_text(bytes_of(&record.facts, 1)).put_text(record.host).put_text(record.setting);
  out.put_text(record.sparse_parameter).put_text(bytes_of(record.samples.data(), record.samples.size()));
  return out.put_text(bytes_of(record.timeline.data(), record.timeline.size())).bytes();
}

/// A rank that never set training up has sent nothing, and gets an empty record.
LOCKSTEP_DETAIL_COLD inline std::vector<rank_record> decode(const std::vector<std::string>& parts) {
  std::vector<rank_record> records(parts.size());
  for (std::size_t rank = 0; rank < parts.size(); ++rank) {
    if (parts[rank].empty()) continue;
    wire_reader in(parts[rank]);
    rank_record& record = records[rank];
    wire_reader facts(in.get_text());
    record.facts = facts.get<rank_facts>();
    record.host = in.get_text();
    record.setting = in.get_text();
    record.sparse_parameter = in.get_text();
    record.samples = values_of<step_sample>(in.get_text());
    record.timeline = values_of<step_span>(in.get_text());
  }
  return records;
}

}  // namespace lockstep::detail::reporting
