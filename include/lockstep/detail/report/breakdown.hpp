// Sets the ranks' timings of the same steps side by side, which tells communication from waiting for a slower rank.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "lockstep/detail/report/format.hpp"
#include "lockstep/detail/trace/group_record.hpp"

namespace lockstep::detail::reporting {

/// Only so many members of a group have a timeline.
inline constexpr int timeline_ranks = 16;

/// The parts of a step. Those before `hidden` add up to it.
enum part : std::size_t { data, compute, optimizer, exposed, waiting, between, hidden, part_count };

struct part_name {
  const char* key;
  const char* heading;
  const char* label;
};

inline constexpr std::array<part_name, part_count> part_names{{
    {"data", "data", "waiting for data"},
    {"compute", "compute", "compute"},
    {"optimizer", "optimizer", "optimizer"},
    {"communication_exposed", "exposed", "communication, exposed"},
    {"waiting_for_slowest", "waiting", "waiting for the slowest rank"},
    {"between_steps", "between", "between steps"},
    {"communication_hidden", "hidden", "communication, hidden"},
}};

inline constexpr const char* not_measured = "not measured";

/// Means over the steps.
struct step_means {
  std::array<double, part_count> seconds{};
  double total = 0;
  double bytes = 0;
  double weight = 0;
  double last_share = 0;  ///< Of the waiting, how much was for this rank.

  double share(part which) const noexcept { return ratio(seconds[which], total); }
  /// Of a pipeline's stage: the share of a step in which it waits for its neighbours or its replicas.
  double idle() const noexcept { return share(exposed) + share(waiting); }
  double work() const noexcept { return seconds[compute] + seconds[optimizer] + seconds[between]; }
};

struct breakdown {
  std::vector<rank_record> records;
  std::vector<step_means> ranks;
  step_means mean;  ///< Over the ranks too.
  std::size_t timed_steps = 0;
  std::size_t pauses = 0;   ///< Rare, long steps, as with an evaluation or a checkpoint in them. They are left out.
  double paused_share = 0;  ///< Of the timed steps' time.
  int pausing_rank = -1;    ///< The rank that alone held up the others for most of that time, if one did.
  double calls = 0;         ///< In a step.
  double latency = 0;       ///< Of a small call.
  double hidden_on_slowest = 0;  ///< The other ranks' hidden calls include their waiting for it.
  double weight_on_slowest = 0;  ///< The weight of each step's slowest rank.
  double data_on_slowest = 0;    ///< And its wait for data.
  bool times_data = false;       ///< Whether any rank marks its waits for data.

  int size() const noexcept { return static_cast<int>(ranks.size()); }
  /// Everything here is by index in the group, and is shown by rank in the job.
  int job_rank(std::size_t index) const noexcept {
    return records[index].group.is_from_split() ? records[index].rank : static_cast<int>(index);
  }
  const std::string& label() const noexcept { return records[0].group_label; }
  const rank_facts& facts() const noexcept { return records[0].facts; }
  bool is_pipeline() const noexcept { return facts().micro_batches != 0 && size() > 1; }
  /// The share of a step for which equal stages idle while the pipeline fills and drains.
  double bubble() const noexcept { return (size() - 1.0) / (size() - 1.0 + facts().micro_batches); }
  double communication() const noexcept { return mean.seconds[exposed] + hidden_on_slowest; }
  /// The part of communication that its bytes cost, and not the number of its calls.
  double transfer() const noexcept { return std::max(communication() - calls * latency, 0.0); }
  double bandwidth() const noexcept { return ratio(mean.bytes, transfer()); }
};

LOCKSTEP_DETAIL_COLD inline double median(const std::vector<double>& values) noexcept {
  // There are a few hundred at most, and a sort would cost every program more to compile than this costs to run.
  double found = 0;
  for (const double candidate : values) {
    std::size_t below = 0;
    for (const double other : values) below += other < candidate ? 1 : 0;
    if (2 * below < values.size()) found = std::max(found, candidate);
  }
  return found;
}

/// Keeps only the steps that every rank timed, so that equal indices are the same step.
LOCKSTEP_DETAIL_COLD inline void keep_common_steps(std::vector<rank_record>& records) {
  const auto intersect = [](std::vector<step_sample>& own, const std::vector<step_sample>& other) {
    std::size_t kept = 0;
    std::size_t at = 0;
    for (const step_sample& each : own) {
      while (at < other.size() && other[at].step < each.step) ++at;
      if (at < other.size() && other[at].step == each.step) own[kept++] = each;
    }
    own.resize(kept);
  };
  for (std::size_t rank = 1; rank < records.size(); ++rank) intersect(records[0].samples, records[rank].samples);
  for (std::size_t rank = 1; rank < records.size(); ++rank) intersect(records[rank].samples, records[0].samples);
}

inline double work_in(const step_sample& own) noexcept { return own.total - own.blocked - own.data; }

LOCKSTEP_DETAIL_COLD inline std::size_t ranks_beyond(const breakdown& job, std::size_t index, double seconds) noexcept {
  std::size_t count = 0;
  for (const rank_record& record : job.records) count += work_in(record.samples[index]) > seconds ? 1U : 0U;
  return count;
}

/// The rank that was the only one at work for over `pause` in steps that last `seconds` in all, or -1.
LOCKSTEP_DETAIL_COLD inline int rank_pausing_alone(const breakdown& job, double pause, double seconds) noexcept {
  std::vector<std::size_t> pausing(job.records[0].samples.size());
  for (std::size_t index = 0; index < pausing.size(); ++index) pausing[index] = ranks_beyond(job, index, pause);
  for (std::size_t rank = 0; rank < job.records.size(); ++rank) {
    const std::vector<step_sample>& own = job.records[rank].samples;
    double alone = 0;
    for (std::size_t index = 0; index < own.size(); ++index) {
      if (work_in(own[index]) > pause && pausing[index] == 1) alone += own[index].total;
    }
    if (alone >= seconds) return static_cast<int>(rank);
  }
  return -1;
}

/// The rank that was blocked for least came last and waited for nobody, so its time is that of communication itself.
LOCKSTEP_DETAIL_COLD inline void add_step(breakdown& job, std::size_t index, double share) noexcept {
  std::size_t last = 0;
  for (std::size_t rank = 0; rank < job.ranks.size(); ++rank) {
    if (job.records[rank].samples[index].blocked < job.records[last].samples[index].blocked) last = rank;
  }
  const step_sample& slowest = job.records[last].samples[index];
  job.calls += share * slowest.calls;
  job.hidden_on_slowest += share * slowest.hidden;
  job.weight_on_slowest += share * slowest.weight;
  job.data_on_slowest += share * slowest.data;
  for (std::size_t rank = 0; rank < job.ranks.size(); ++rank) {
    const step_sample& own = job.records[rank].samples[index];
    const float rest = std::max(own.total - own.data - own.optimizer - own.between - own.blocked, 0.F);
    const std::array<double, part_count> seconds{
        own.data, rest, own.optimizer, slowest.blocked, own.blocked - slowest.blocked, own.between, own.hidden};
    const auto add_to = [&](step_means& means, double factor) {
      for (std::size_t each = 0; each < part_count; ++each) means.seconds[each] += factor * seconds[each];
      means.total += factor * own.total;
      means.bytes += factor * own.bytes;
      means.weight += factor * own.weight;
    };
    add_to(job.ranks[rank], share);
    add_to(job.mean, share / job.size());
    job.ranks[last].last_share += share / job.size() * seconds[waiting];
  }
}

/// Takes the record of each member of a group, in order.
LOCKSTEP_DETAIL_COLD inline breakdown break_down(std::vector<rank_record> records) {
  keep_common_steps(records);
  breakdown job;
  job.records = std::move(records);
  job.ranks = std::vector<step_means>(job.records.size());
  for (const rank_record& each : job.records) job.times_data = job.times_data || each.facts.times_data;
  const std::vector<step_sample>& steps = job.records[0].samples;

  std::vector<double> totals(steps.size());
  std::vector<double> latencies(steps.size());
  for (std::size_t index = 0; index < steps.size(); ++index) {
    totals[index] = steps[index].total;
    latencies[index] = steps[index].latency;
    for (const rank_record& each : job.records) {
      latencies[index] = std::min<double>(latencies[index], each.samples[index].latency);
    }
  }
  job.latency = median(latencies);

  const double pause = 10 * median(totals);
  for (std::size_t index = 0; index < steps.size(); ++index)
    job.pauses += ranks_beyond(job, index, pause) != 0 ? 1U : 0U;
  // What happens this often is part of training.
  if (job.pauses > 1 + steps.size() / 20 || job.pauses == steps.size()) job.pauses = 0;
  job.timed_steps = steps.size() - job.pauses;

  double paused = 0;
  for (std::size_t index = 0; index < steps.size(); ++index) {
    if (job.pauses != 0 && ranks_beyond(job, index, pause) != 0) {
      paused += totals[index];
    } else {
      add_step(job, index, 1 / static_cast<double>(job.timed_steps));
    }
  }
  job.paused_share = ratio(paused, paused + job.mean.total * static_cast<double>(job.timed_steps));
  if (job.pauses != 0 && job.size() > 1) job.pausing_rank = rank_pausing_alone(job, pause, 0.8 * paused);
  for (step_means& rank : job.ranks) rank.last_share = ratio(rank.last_share, job.mean.seconds[waiting]);
  return job;
}

/// The one that has trained for longest, among those of the whole job if there are any.
LOCKSTEP_DETAIL_COLD inline const breakdown& main_group(const std::vector<breakdown>& groups) noexcept {
  const auto weight = [](const breakdown& each) {
    return std::pair(!each.records[0].group.is_from_split(), each.mean.total * static_cast<double>(each.facts().steps));
  };
  const breakdown* found = groups.data();
  for (const breakdown& each : groups) found = weight(each) > weight(*found) ? &each : found;
  return *found;
}

struct rank_extremes {
  std::size_t least = 0;
  std::size_t most = 0;
};

LOCKSTEP_DETAIL_COLD inline rank_extremes waiting_extremes(const breakdown& job) noexcept {
  rank_extremes found;
  for (std::size_t rank = 0; rank < job.ranks.size(); ++rank) {
    if (job.ranks[rank].seconds[waiting] < job.ranks[found.least].seconds[waiting]) found.least = rank;
    if (job.ranks[rank].seconds[waiting] >= job.ranks[found.most].seconds[waiting]) found.most = rank;
  }
  return found;
}

/// Whether a CPU rank's host has more threads that compute than cores.
inline bool lacks_cores(const rank_facts& own) noexcept {
  return own.gpus == 0 && static_cast<double>(own.local_ranks) * own.threads > own.host_cores;
}

/// A rank that stands ready without a core for this share of the time is on a crowded host.
inline constexpr double queued_limit = 0.25;

/// Fewer timed steps than this say nothing.
inline constexpr std::size_t fewest_steps = 8;

inline bool is_mostly_replayed(const breakdown& job) noexcept {
  return 2 * job.facts().replayed_steps > job.facts().steps;
}

}  // namespace lockstep::detail::reporting
