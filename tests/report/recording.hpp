// Ranks' records as text, so that the rules can be tested on the timings of real runs.
#pragma once

#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "lockstep/detail/report/rank_record.hpp"

namespace test {

using rank_records = std::vector<lockstep::detail::rank_record>;

/// A rank is a line of facts, then a line for each step with its times in microseconds.
template <class Visit>
void for_each_field(lockstep::detail::rank_facts& f, const Visit& visit) {
  visit(f.steps, f.sparse_bytes, f.zero_share, f.busy_cores, f.queued_share, f.local_ranks, f.host_cores, f.threads,
        f.has_replica);
}

template <class Visit>
void for_each_field(lockstep::detail::step_sample& s, const Visit& visit) {
  visit(s.step, s.total, s.data, s.optimizer, s.between, s.blocked, s.hidden, s.latency, s.calls, s.bytes, s.weight);
}

inline void scale_times(lockstep::detail::step_sample& s, float factor) {
  for (float* time : {&s.total, &s.data, &s.optimizer, &s.between, &s.blocked, &s.hidden, &s.latency}) *time *= factor;
}

inline void save_recording(const std::string& path, rank_records records) {
  std::ofstream out(path);
  out.precision(4);
  const auto write = [&](const auto& first, const auto&... rest) {
    out << first;
    ((out << ' ' << rest), ...);
    out << '\n';
  };
  for (auto& record : records) {
    out << record.samples.size() << ' ';
    for_each_field(record.facts, write);
    for (auto& sample : record.samples) {
      scale_times(sample, 1e6F);
      for_each_field(sample, write);
    }
  }
  if (!out.flush()) throw std::runtime_error("cannot write " + path);
}

inline rank_records load_recording(const std::string& path) {
  std::ifstream in(path);
  const auto read = [&](auto&... fields) {
    if (!(in >> ... >> fields)) throw std::runtime_error(path + " is cut short");
  };
  rank_records records;
  for (std::size_t steps = 0; in >> steps;) {
    auto& record = records.emplace_back();
    record.rank = static_cast<int>(records.size()) - 1;
    for_each_field(record.facts, read);
    record.facts.times_data = true;  // planted.cpp has a loader.
    record.samples.resize(steps);
    for (auto& sample : record.samples) {
      for_each_field(sample, read);
      scale_times(sample, 1e-6F);
    }
  }
  if (records.empty()) throw std::runtime_error("cannot read " + path);
  return records;
}

}  // namespace test
