// The rules that turn a breakdown into plain words. docs/diagnosing.md lists their thresholds.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "lockstep/detail/report/breakdown.hpp"
#include "lockstep/detail/trace/traffic.hpp"
#include "lockstep/step_report.hpp"

namespace lockstep::detail::reporting {

class verdict {
 public:
  /// The costliest first, after any that explains the rest. Never empty.
  LOCKSTEP_DETAIL_COLD static std::vector<finding> on(const breakdown& job) {
    verdict rules(job);
    rules.apply();
    return std::move(rules.found_);
  }

 private:
  // A rule reports once its cost reaches this share of a step.
  static constexpr double data_limit = 0.15;
  static constexpr double waiting_limit = 0.15;
  static constexpr double communication_limit = 0.25;
  static constexpr double sparse_communication_limit = 0.1;
  static constexpr double idle_stage_limit = 0.25;
  static constexpr double optimizer_limit = 0.3;
  static constexpr double paused_limit = 0.25;
  /// With less of a step for the program's own work, a job is not healthy, however its losses are spread.
  static constexpr double least_efficiency = 0.7;
  /// The share of communication that the advice aims at.
  static constexpr double communication_goal = 0.1;

  static constexpr const char* balance =
      "Deal equal work to each rank; for samples of unequal length, use a length-aware sampler.";

  explicit verdict(const breakdown& job) noexcept : job_(job), mean_(job.mean), facts_(job.facts()) {}

  LOCKSTEP_DETAIL_COLD void apply() {
    idle_devices();
    // Ranks that take turns on a core wait for each other, in a way that says nothing about their work or their link.
    const bool crowded = oversubscribed();
    causes_ = found_.size();
    if (job_.timed_steps < fewest_steps) {
      return otherwise("unmeasured", {"only ", counted(job_.timed_steps, "step"), " could be timed"},
                       {"Run at least ", fewest_steps + 1, " steps."});
    }
    starved(data_limit);
    pauses(crowded);
    if (is_mostly_replayed(job_)) {
      return otherwise("unmeasured", {"the steps were graph replays, inside which communication is not timed"},
                       {"Run some dozens of steps without the graph to see it."});
    }
    if (job_.is_pipeline()) {
      if (!crowded) idle_stages();
    } else if (job_.size() > 1) {
      crowded ? unequal_samples() : imbalance(waiting_limit);
      if (!sparse_gradients() && !crowded) communication(communication_limit);
      replicated_optimizer();
      if (found_.empty() && ratio(mean_.work(), mean_.total) < least_efficiency) largest_loss();
    }
    if (!job_.times_data) {
      otherwise("unmeasured", {"waiting for data is ", not_measured, ", and counts as compute; no other loss is large"},
                {"Load with lockstep::loader, or mark the loading with a timed_section of activity::data."});
    }
    otherwise("healthy",
              {percent(ratio(mean_.work(), mean_.total)), " of a step is the program's own work, and no loss is large"},
              {});
  }

  using words = std::initializer_list<text_piece>;

  LOCKSTEP_DETAIL_COLD void add(const char* kind, int rank, double share, words text, words advice) {
    found_.push_back({kind, rank < 0 ? -1 : job_.job_rank(static_cast<std::size_t>(rank)), std::min(share, 1.0),
                      join_pieces(text), join_pieces(advice)});
    for (std::size_t at = found_.size() - 1; at > causes_ && found_[at].share > found_[at - 1].share; --at) {
      std::swap(found_[at], found_[at - 1]);
    }
  }

  LOCKSTEP_DETAIL_COLD void otherwise(const char* kind, words text, words advice) {
    if (found_.empty()) add(kind, -1, 0, text, advice);
  }

  template <class Measure>
  std::size_t rank_with_most(const Measure& measure) const {
    std::size_t most = 0;
    for (std::size_t rank = 1; rank < job_.ranks.size(); ++rank) most = measure(rank) > measure(most) ? rank : most;
    return most;
  }

  LOCKSTEP_DETAIL_COLD void idle_devices() {
    const char* const launch = "Start it with lockstep-run --nproc-per-node ";
    if (facts_.gpus > facts_.local_ranks) {
      add("idle-devices", -1, 1 - ratio(facts_.local_ranks, facts_.gpus),
          {"this host has ", facts_.gpus, " GPUs and runs ", counted(facts_.local_ranks, "rank")},
          {launch, facts_.gpus, "."});
    }
    // One rank may well fill the cores with threads of its own.
    const double busy = ratio(facts_.busy_cores, facts_.host_cores);
    if (facts_.gpus == 0 && job_.size() == 1 && facts_.local_ranks == 1 && facts_.host_cores > 1 && busy < 0.6) {
      add("idle-devices", -1, 1 - busy,
          {"the only rank kept ", decimal(facts_.busy_cores, 1), " of ", facts_.host_cores, " cores busy"},
          {launch, facts_.host_cores, "."});
    }
  }

  LOCKSTEP_DETAIL_COLD bool oversubscribed() {
    for (std::size_t rank = 0; rank < job_.records.size(); ++rank) {
      const rank_facts& own = job_.records[rank].facts;
      const double wanted = static_cast<double>(own.local_ranks) * own.threads;
      if (!lacks_cores(own)) continue;
      const bool many_ranks = own.local_ranks > own.host_cores;
      add("oversubscribed", -1, 1 - own.host_cores / wanted,
          {"the host of rank ", job_.job_rank(rank), " runs ", counted(own.local_ranks, "rank"), " of ",
           counted(own.threads, "thread"), " on ", counted(own.host_cores, "core")},
          {many_ranks ? "Start no more ranks on it than " : "Unset OMP_NUM_THREADS, or set it to ",
           many_ranks ? own.host_cores : own.host_cores / own.local_ranks, "."});
      return true;
    }
    const std::size_t rank = rank_with_most([&](std::size_t each) { return job_.records[each].facts.queued_share; });
    const rank_facts& own = job_.records[rank].facts;
    if (own.queued_share < queued_limit) return false;
    add("oversubscribed", static_cast<int>(rank), own.queued_share,
        {"rank ", job_.job_rank(rank), " stood ready without a core for ", percent(own.queued_share), " of the time"},
        {"Keep BLAS, OpenMP and loader threads to job.threads(), which is ", own.threads,
         ", and look for other busy programs on its host."});
    return true;
  }

  LOCKSTEP_DETAIL_COLD void starved(double limit) {
    const std::size_t rank = rank_with_most([&](std::size_t each) { return job_.ranks[each].seconds[data]; });
    const bool all = mean_.seconds[data] >= 0.75 * job_.ranks[rank].seconds[data];
    const step_means& times = all ? mean_ : job_.ranks[rank];
    if (times.share(data) < limit) return;
    add("loader-starved", all ? -1 : static_cast<int>(rank), times.share(data),
        {all ? "the job" : concat("rank ", job_.job_rank(rank)), " waits for data for ", percent(times.share(data)),
         " of a step (", duration(times.seconds[data]), ")"},
        {"Give the loader more workers, or make samples cheaper to fetch: decode them once, keep them on a local "
         "disk."});
  }

  LOCKSTEP_DETAIL_COLD void pauses(bool crowded) {
    if (job_.paused_share < paused_limit) return;
    const std::string cost = concat(counted(job_.pauses, "timed step"), " of ", job_.pauses + job_.timed_steps,
                                    ", and that takes ", percent(job_.paused_share), " of the time");
    const int rank = job_.pausing_rank;
    if (rank < 0 || crowded) {
      return add("pauses", -1, job_.paused_share, {"the job pauses in ", cost},
                 {"Evaluate, log and save less often, or make them cheaper."});
    }
    add("straggler", rank, job_.paused_share,
        {"rank ", job_.job_rank(static_cast<std::size_t>(rank)), " (",
         job_.records[static_cast<std::size_t>(rank)].host, ") holds up the others in ", cost},
        {"Look for work that only it does now and then, such as evaluating or saving; share it out or do it less "
         "often."});
  }

  LOCKSTEP_DETAIL_COLD void largest_loss() {
    const auto& lost = mean_.seconds;
    if (lost[exposed] >= std::max(lost[data], lost[waiting])) return communication(0);
    if (lost[data] >= lost[waiting]) return starved(0);
    imbalance(0);
  }

  LOCKSTEP_DETAIL_COLD void imbalance(double limit) {
    // From means over all ranks to means over those that wait.
    const double others = job_.size() / (job_.size() - 1.0);
    const double lost = others * mean_.share(waiting);
    const bool is_data = job_.data_on_slowest - mean_.seconds[data] > mean_.seconds[waiting] / 2;
    if (lost < limit || (is_data && found_.size() > causes_)) return;

    const std::size_t rank = rank_with_most([&](std::size_t each) { return job_.ranks[each].last_share; });
    const step_means& slow = job_.ranks[rank];
    const int culprit = slow.last_share >= 0.8 ? static_cast<int>(rank) : -1;
    const auto of_others = [&](double mean, double own) { return others * (mean - own / job_.size()); };
    const double other_weight = of_others(mean_.weight, job_.weight_on_slowest);
    // Extra samples are the cause if they account for half of the delay.
    if (job_.weight_on_slowest > other_weight * (1 + lost / (1 - std::min(lost, 0.9)) / 2)) {
      add("unequal-work", culprit, lost,
          {culprit < 0 ? "each step's slowest rank" : concat("rank ", job_.job_rank(rank)), " has ",
           decimal(job_.weight_on_slowest), " samples or tokens to the others' ", decimal(other_weight),
           ", and they wait for ", percent(lost), " of a step"},
          {balance});
    } else if (culprit < 0) {
      add("unequal-work", -1, lost,
          {"ranks wait for ", percent(lost), " of a step for the slowest, which changes from step to step"}, {balance});
    } else {
      add("straggler", culprit, lost,
          {"rank ", job_.job_rank(rank), " (", job_.records[rank].host, ") works ", duration(slow.work()),
           " a step to the others' ", duration(of_others(mean_.work(), slow.work())), ", and they wait for ",
           percent(lost), " of a step"},
          {"Look for work that only it does, such as logging, and for a slower, hotter or shared device."});
    }
  }

  /// Needs no timings, so it holds on a crowded host too.
  LOCKSTEP_DETAIL_COLD void unequal_samples() {
    const std::size_t rank = rank_with_most([&](std::size_t each) { return job_.ranks[each].weight; });
    const double most = job_.ranks[rank].weight;
    const double others = (mean_.weight * job_.size() - most) / (job_.size() - 1);
    const double lost = ratio(most - others, most);
    // A batch that the ranks do not divide leaves some of them one more.
    if (lost < waiting_limit || most - others < 1.001) return;
    add("unequal-work", static_cast<int>(rank), lost,
        {"rank ", job_.job_rank(rank), " has ", decimal(most), " samples or tokens to the others' ", decimal(others)},
        {balance});
  }

  LOCKSTEP_DETAIL_COLD void idle_stages() {
    const double lost = mean_.idle();
    if (lost < idle_stage_limit) return;
    const std::size_t busiest = rank_with_most([&](std::size_t each) { return job_.ranks[each].work(); });
    const double excess = ratio(job_.ranks[busiest].work() - mean_.work(), mean_.total);
    const std::string cost = concat("the stages idle for ", percent(lost), " of a step");
    const double rest = lost - excess - job_.bubble();
    if (excess >= std::max(job_.bubble(), rest)) {
      return add("idle-stages", static_cast<int>(busiest), lost,
                 {cost, ", and stage ", busiest, " (rank ", job_.job_rank(busiest), ") works ",
                  duration(job_.ranks[busiest].work()), " to their mean of ", duration(mean_.work())},
                 {"Move layers from it to its neighbours."});
    }
    if (job_.bubble() >= rest) {
      return add("idle-stages", -1, lost, {cost, ", mostly while the pipeline fills and drains"},
                 {"With ", 9 * (job_.size() - 1), " micro-batches, filling and draining would take 10%."});
    }
    add("idle-stages", -1, lost, {cost, ", mostly for messages, replicas and micro-batches of unequal cost"},
        {"Use larger micro-batches of equal cost, and cut the model where its activations are small."});
  }

  LOCKSTEP_DETAIL_COLD bool sparse_gradients() {
    const auto bytes = static_cast<double>(facts_.sparse_bytes);
    const double part_of_traffic =
        std::min(ratio(bytes * share_sent(operation::all_reduce, job_.size()), mean_.bytes), 1.0);
    if (part_of_traffic < 0.5 || mean_.share(exposed) < sparse_communication_limit) return false;
    add("sparse-gradients", -1, mean_.share(exposed) * part_of_traffic,
        {"the gradient of '", job_.records[0].sparse_parameter, "' is ", percent(facts_.zero_share), " zeros, yet ",
         byte_count(bytes), " of such gradients travel whole, and communication takes ", percent(mean_.share(exposed)),
         " of a step"},
        {"Send only the rows that were touched, with sparse_reducer or sharded_table."});
    return true;
  }

  LOCKSTEP_DETAIL_COLD void communication(double limit) {
    if (mean_.share(exposed) < limit) return;
    const double cost = mean_.seconds[exposed];
    const double computing = mean_.seconds[compute];
    const double missing = cost / communication_goal - mean_.total;
    const std::string times = decimal(std::ceil(1 + ratio(missing, std::max(computing, mean_.total / 1000))));
    // Less compute also hides less.
    const double saved = std::max(computing - job_.hidden_on_slowest, 0.0) / 2;
    std::string advice = concat("A batch ", times, " times as large, or accumulating ", times,
                                " micro-batches, would bring it to ", percent(communication_goal), ".");
    // The traffic of rows grows with the batch.
    if (!facts_.has_replica) advice = "A larger batch spreads the cost of each call, and repeats more rows.";
    if (facts_.has_replica && !facts_.overlaps) advice += " Overlap it with begin and ready.";
    if (facts_.has_wire) advice += " A bf16 wire_type halves the bytes.";
    add("communication-bound", -1, mean_.share(exposed),
        {"communication that nothing hides takes ", percent(mean_.share(exposed)), " of a step (", duration(cost),
         " for ", byte_count(mean_.bytes), ")"},
        {advice, " Half-precision compute would not mend it: twice as fast, it saves ",
         percent(ratio(saved, mean_.total)), " of a step."});
  }

  LOCKSTEP_DETAIL_COLD void replicated_optimizer() {
    if (facts_.shards_optimizer || mean_.share(optimizer) < optimizer_limit) return;
    add("replicated-optimizer", -1, mean_.share(optimizer),
        {"every rank makes the same update, which takes ", percent(mean_.share(optimizer)), " of a step (",
         duration(mean_.seconds[optimizer]), ")"},
        {facts_.has_replica ? "Set shard_optimizer" : "Use sharded_table", ", so that each rank updates 1/",
         job_.size(), " of the weights."});
  }

  const breakdown& job_;
  const step_means& mean_;
  const rank_facts& facts_;
  std::vector<finding> found_;
  std::size_t causes_ = SIZE_MAX;  // findings that stay in front
};

}  // namespace lockstep::detail::reporting
