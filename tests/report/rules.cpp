// The verdict and the forecast, on timings that were recorded from planted.cpp or are made up.
#include <cstdlib>

#include "report/made_up.hpp"
#include "support/ranks.hpp"

namespace rule_tests {

using doctest::Approx;
using test::contains;
using test::even_job;
using test::made_up_job;
using test::made_up_step;
using test::report_on;
using test::verdict_of;
namespace reporting = test::reporting;

test::rank_records recorded(const std::string& kind) {
  const char* const folder = std::getenv("RECORDED_TIMINGS");
  return test::load_recording(std::string(folder != nullptr ? folder : "tests/report/recorded") + "/" + kind + ".txt");
}

TEST_SUITE_BEGIN("rules");

TEST_CASE("each recorded run draws the finding that was planted in it, and no other") {
  for (const std::string kind : {"healthy", "idle-devices", "oversubscribed", "loader-starved", "communication-bound",
                                 "straggler", "unequal-work", "sparse-gradients", "replicated-optimizer"}) {
    CAPTURE(kind);
    const lockstep::step_report report = report_on(recorded(kind));
    REQUIRE(report.findings().size() == 1);
    CHECK(report.findings()[0].kind == kind);
    CHECK(std::count(report.summary().begin(), report.summary().end(), '\n') < 10);
  }
  CHECK(verdict_of(recorded("straggler")) == "straggler@1");
  CHECK(verdict_of(recorded("unequal-work")) == "unequal-work@1");
}

TEST_CASE("the recorded run of two ranks forecasts the recorded run of one") {
  const double measured = report_on(recorded("idle-devices")).step_seconds();
  CHECK(reporting::forecasts(reporting::break_down(recorded("healthy")))[0].step_seconds / measured ==
        Approx(1).epsilon(0.1));
}

TEST_CASE("a pipeline's idle time is put down to a slow stage, to its schedule, or to neither") {
  const auto pipeline = [](std::uint32_t micro_batches, float slow_stage, float idle) {
    auto records = made_up_job(4, idle, [&](int rank, int) { return made_up_step{rank == 2 ? slow_stage : 10.F}; });
    for (auto& record : records) record.facts.micro_batches = micro_batches;
    return records;
  };
  CHECK(verdict_of(pipeline(30, 10, 1)) == "healthy");
  CHECK(verdict_of(pipeline(30, 20, 2)) == "idle-stages@2");
  CHECK(contains(report_on(pipeline(3, 10, 10)).findings().at(0).advice, "With 27 micro-batches"));
  CHECK(contains(report_on(pipeline(30, 10, 10)).findings().at(0).text, "for messages"));
  const std::string summary = report_on(pipeline(30, 20, 5)).summary();
  CHECK_MESSAGE(contains(summary, "idle: stage 0 60%, stage 1 60%, stage 2 20%, stage 3 60%"), summary);
  CHECK(!contains(summary, "forecast"));
}

TEST_CASE("a wait for a unit counts as blocked, and only the rest of its gather as hidden") {
  using lockstep::detail::span_kind;
  const std::vector<lockstep::detail::step_span> spans{
      {1, span_kind::gradient_call, 1, 6}, {1, span_kind::queue, 4, 6}, {1, span_kind::reduction, 9, 10}};
  lockstep::detail::step_sample sample{1, 10};
  lockstep::detail::add_up(spans, sample);
  CHECK(sample.blocked == 3);
  CHECK(sample.hidden == 3);
}

TEST_CASE("waiting for a straggler is not taken for communication") {
  const auto records = made_up_job(16, 1, [](int rank, int) { return made_up_step{rank == 11 ? 19.F : 10.F}; });
  CHECK(verdict_of(records) == "straggler@11");
  const reporting::breakdown job = reporting::break_down(records);
  CHECK(job.ranks[3].share(reporting::exposed) == Approx(0.05));
  CHECK(job.ranks[3].share(reporting::waiting) == Approx(0.45));
  CHECK(job.ranks[11].share(reporting::waiting) == 0);
  const lockstep::step_report report = lockstep::detail::reporting::report_on({job});
  CHECK(report.findings()[0].share == Approx(0.45));
  CHECK(contains(report.findings()[0].text, "19.0 ms a step to the others' 10.0 ms"));
  CHECK(contains(report.summary(), "\n        11 "));
  CHECK(std::count(report.summary().begin(), report.summary().end(), '\n') < 10);
}

TEST_CASE("a slow rank is told from a rank with more work, and from one without data") {
  const auto with_rank_2 = [](made_up_step odd) {
    return verdict_of(made_up_job(4, 1, [=](int rank, int) { return rank == 2 ? odd : made_up_step{}; }));
  };
  CHECK(with_rank_2({11}) == "healthy");
  CHECK(with_rank_2({20}) == "straggler@2");
  CHECK(with_rank_2({20, 0, 0, 33}) == "straggler@2");
  CHECK(with_rank_2({20, 0, 0, 64}) == "unequal-work@2");
  CHECK(with_rank_2({10, 10}) == "loader-starved@2");
  CHECK(verdict_of(made_up_job(
            4, 1, [](int rank, int step) { return made_up_step{step % 4 == rank ? 20.F : 10.F}; })) == "unequal-work");
}

TEST_CASE("the batch that is advised mends a communication-bound job, and a smaller one would not") {
  const lockstep::finding found = report_on(even_job(2, 12)).findings()[0];
  CHECK(found.kind == "communication-bound");
  CHECK(contains(found.advice, "A batch 11 times as large"));
  CHECK(contains(found.advice, "it saves 23% of a step"));
  CHECK(reporting::break_down(even_job(2, 12, {110})).mean.share(reporting::exposed) <= 0.1);
  CHECK(reporting::break_down(even_job(2, 12, {100})).mean.share(reporting::exposed) > 0.1);
}

TEST_CASE("findings come costliest first") {
  CHECK(verdict_of(even_job(2, 30, {5, 20, 45})) == "replicated-optimizer communication-bound loader-starved");
  CHECK(verdict_of(even_job(2, 26, {5, 38, 31})) == "loader-starved replicated-optimizer communication-bound");
}

TEST_CASE("a finding needs a change that would help") {
  auto records = even_job(2, 0.5F, {10, 0, 10});
  CHECK(verdict_of(records) == "replicated-optimizer");
  records[0].facts.shards_optimizer = true;
  records[0].facts.sparse_bytes = 1000000;
  CHECK(verdict_of(records) == "healthy");
  CHECK(verdict_of(even_job(1, 10, {10, 0, 10})) == "healthy");
}

TEST_CASE("cores and GPUs are counted against ranks and threads") {
  const auto with = [](int ranks, int threads, int cores, int gpus, float busy_cores) {
    auto records = even_job(ranks, 0.5F);
    for (auto& record : records) {
      record.facts.local_ranks = ranks;
      record.facts.threads = threads;
      record.facts.host_cores = cores;
      record.facts.gpus = gpus;
      record.facts.busy_cores = busy_cores;
    }
    return verdict_of(records);
  };
  CHECK(with(1, 8, 8, 0, 1) == "idle-devices");
  CHECK(with(1, 8, 8, 0, 7) == "healthy");
  CHECK(with(2, 4, 8, 4, 1) == "idle-devices");
  CHECK(with(4, 2, 8, 4, 1) == "healthy");
  CHECK(with(2, 4, 8, 0, 4) == "healthy");
  CHECK(with(2, 8, 8, 0, 4) == "oversubscribed");
  CHECK(with(4, 1, 2, 0, 1) == "oversubscribed");
}

TEST_CASE("a rare pause is left out of the means, and a frequent stall is not") {
  const auto stalling = [](int period) {
    return made_up_job(
        2, 1, [=](int rank, int step) { return made_up_step{rank == 0 && step % period == 3 ? 500.F : 10.F}; });
  };
  const lockstep::step_report report = report_on(stalling(40));
  CHECK(verdict_of(report) == "straggler@0");
  CHECK(report.step_seconds() * 1000 == Approx(11));
  CHECK(contains(report.summary(), "1 pause, 54% of the time"));
  CHECK(verdict_of(stalling(5)) == "straggler@0");
}

TEST_CASE("pauses that take a quarter of the time are a finding, with the rank if one causes them") {
  const auto pausing = [](int ranks, float length, const std::function<bool(int, int)>& stalls) {
    return made_up_job(
        ranks, 1,
        [&](int rank, int step) { return made_up_step{step % 25 == 3 && stalls(rank, step) ? length : 10.F}; }, 100);
  };
  const lockstep::step_report report = report_on(pausing(2, 1000, [](int rank, int) { return rank == 1; }));
  CHECK(verdict_of(report) == "straggler@1");
  CHECK(contains(report.findings()[0].text, "4 timed steps of 100, and that takes 79% of the time"));
  CHECK(verdict_of(pausing(2, 1000, [](int, int) { return true; })) == "pauses");
  CHECK(verdict_of(pausing(1, 1000, [](int, int) { return true; })) == "pauses");
  CHECK(verdict_of(pausing(2, 1000, [](int rank, int step) { return rank == step % 2; })) == "pauses");
  CHECK(verdict_of(pausing(2, 300, [](int rank, int step) { return rank == 1 && step == 3; })) == "healthy");
}

TEST_CASE("losses that are large only together draw the finding of the largest") {
  CHECK(verdict_of(even_job(2, 24, {62, 14})) == "communication-bound");
  CHECK(verdict_of(even_job(2, 15, {71, 14})) == "healthy");
  const auto with = [](float data, float delay) {
    return verdict_of(
        made_up_job(16, 10, [=](int rank, int) { return made_up_step{rank == 1 ? 65 + delay : 65, data}; }));
  };
  CHECK(with(14, 11) == "loader-starved");
  CHECK(with(11, 14) == "straggler@1");
}

TEST_CASE("ranks are compared only in the steps that all of them timed") {
  auto records = made_up_job(3, 1, [](int, int step) { return made_up_step{static_cast<float>(10 + step)}; });
  records[1].samples.erase(records[1].samples.begin());
  records[2].samples.pop_back();
  const reporting::breakdown job = reporting::break_down(records);
  CHECK(job.timed_steps == 38);
  CHECK(job.ranks[0].total == job.ranks[1].total);
  CHECK(job.ranks[0].total == job.ranks[2].total);
}

TEST_CASE("what was not measured is not called healthy") {
  CHECK(verdict_of(even_job(2, 1, {}, 0)) == "unmeasured");
  CHECK(verdict_of(even_job(2, 1, {}, 7)) == "unmeasured");
  auto records = even_job(2, 0);
  records[0].facts.replayed_steps = 39;
  CHECK(verdict_of(records) == "unmeasured");
  CHECK(reporting::forecasts(reporting::break_down(records)).empty());
}

TEST_CASE("a wait for data that nothing marks is not given as 0, and the job is not called healthy") {
  auto records = even_job(2, 1, {110});
  CHECK(!contains(report_on(records).summary(), "not measured"));
  records[0].facts.times_data = false;
  CHECK(verdict_of(records) == "healthy");
  records[1].facts.times_data = false;
  CHECK(verdict_of(records) == "unmeasured");
  CHECK(contains(report_on(records).summary(), "         1  not measured       99%"));
}

TEST_CASE("no forecast deals out less than a sample") {
  auto records = even_job(2, 0.1F, {100, 0, 50, 1});
  for (const bool is_sharded : {false, true}) {
    records[0].facts.shards_optimizer = is_sharded;
    const auto all = reporting::forecasts(reporting::break_down(records));
    CHECK(all.at(4).ranks == 16);
    CHECK(all.at(4).efficiency <= 0.125);
    CHECK(all.at(4).step_seconds >= 0.1);
  }
}

TEST_CASE("on a crowded host unequal samples are still named, and nothing is forecast") {
  for (const bool by_count : {true, false}) {
    const auto crowded = [&](float weight) {
      auto records = made_up_job(4, 1, [=](int rank, int) { return made_up_step{30, 0, 0, rank == 2 ? weight : 4}; });
      for (auto& record : records) record.facts.local_ranks = by_count ? 4 : 1;
      records[3].facts.queued_share = by_count ? 0 : 0.5F;
      return records;
    };
    const std::string finding = by_count ? "oversubscribed" : "oversubscribed@3";
    CHECK(verdict_of(crowded(8)) == finding + " unequal-work@2");
    CHECK(verdict_of(crowded(5)) == finding);
    CHECK(reporting::forecasts(reporting::break_down(crowded(8))).empty());
  }
}

TEST_CASE("the forecast follows its model") {
  // At two ranks: 10 of compute, 2 of optimizer, 0.1 of latency and 4 of transfer.
  auto records = even_job(2, 4.1F, {10, 0, 2});
  const auto all = reporting::forecasts(reporting::break_down(records));
  REQUIRE(all.size() == 5);
  CHECK(all[0].step_seconds * 1000 == Approx(22));
  CHECK(all[1].step_seconds * 1000 == Approx(16.1));
  CHECK(all[3].ranks == 8);
  CHECK(all[3].step_seconds * 1000 == Approx(2.5 + 2 + 0.3 + 7));
  CHECK(all[3].efficiency == Approx(22 / (8 * 11.8)));
  CHECK(all[3].scaled_efficiency == Approx(12 / 19.3));

  records[0].facts.shards_optimizer = true;
  CHECK(reporting::forecasts(reporting::break_down(records))[3].step_seconds * 1000 == Approx(2.5 + 0.5 + 0.3 + 7));
  CHECK(reporting::forecasts(reporting::break_down(records))[3].scaled_efficiency == Approx(10.5 / 17.8));
}

TEST_SUITE_END();

}  // namespace rule_tests
