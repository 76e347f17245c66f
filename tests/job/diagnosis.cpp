// The coordinator's reasoning, on a clock that the test turns.
#include "lockstep/detail/control/diagnosis.hpp"

#include <doctest/doctest.h>

#include "job/simulated_job.hpp"
#include "support/ranks.hpp"

namespace lockstep::detail {

TEST_CASE("a mismatch is found though one host has run hundreds of calls ahead") {
  simulated_job job;
  for (std::uint64_t i = 1; i <= 900; ++i) job.enter(0, i);
  CHECK(job.beat(0) == "");
  for (std::uint64_t i = 1; i < 5; ++i) job.enter(1, i);
  CHECK(job.beat(1) == "");
  job.enter(1, 99);
  CHECK(job.beat(2) ==
        "rank 0 called all_reduce(sum, 5 x uint8) at train.cpp:7, but rank 1 called all_reduce(sum, 99 x uint8) at "
        "train.cpp:7; every rank must make the same collectives in the same order");
}

TEST_CASE("a mismatch that has fallen out of the log is still found by the running hash") {
  simulated_job job;
  for (std::size_t rank = 0; rank < 3; ++rank) {
    job.enter(rank, rank);
    for (std::size_t i = 0; i < 2 * call_log::capacity; ++i) job.enter(rank, 8);
  }
  CHECK(test::contains(job.beat(0), "made different calls before collective"));
}

TEST_CASE("uneven counts must balance over all ranks") {
  simulated_job job;
  job.enter(0, 0, 5);
  job.enter(1, 0, -std::uint64_t{5});
  CHECK(job.beat(0) == "");
  job.enter(2, 0, 0);
  CHECK(job.beat(0) == "");
  for (std::size_t rank = 0; rank < 3; ++rank) job.enter(rank, 0, rank);
  CHECK(test::contains(job.beat(0), "the counts of collective 2"));
}

TEST_CASE("F2: at the default deadline, a silent rank is warned of within 30 s and named at 600") {
  simulated_job job;
  job.enter(0, 8);
  CHECK(job.beat(0) == "");
  std::vector<int> warned_at;
  for (int now = 1; now < 600; ++now) {
    REQUIRE(job.beat(now, 2) == "");
    const auto warning = job.doctor.warning(now);
    if (warning && test::contains(*warning, "rank 2: has not answered")) warned_at.push_back(now);
  }
  CHECK(warned_at == std::vector{20, 40, 80, 160, 320});
  CHECK(test::contains(job.beat(600, 2), "rank 2: has not answered for 600 s"));
}

TEST_CASE("ranks that compute for longer than the deadline, with nobody waiting, are left alone") {
  simulated_job job;
  for (const double now : {0, 500, 1000, 5000}) CHECK(job.beat(now) == "");
  job.enter(0, 8);
  job.enter(2, 8);
  CHECK(job.beat(5001) == "");
  CHECK(job.beat(5600) == "");
  CHECK(
      test::contains(job.beat(5601), "rank 1: is running but has not arrived; rank 0 has waited 600 s in all_reduce"));
}

TEST_CASE("a call that stays in flight on every rank blames no rank") {
  simulated_job job;
  for (std::size_t rank = 0; rank < 3; ++rank) {
    job.enter(rank, 8);
    job.world[rank]->set_in_flight(0, job.world[rank]->last());
    for (int i = 0; i < 10; ++i) job.enter(rank, 9);
    job.world[rank]->leave();
  }
  CHECK(job.beat(0) == "");
  CHECK(test::contains(job.beat(600), "8 x uint8) at train.cpp:7, which every rank has entered"));
  CHECK(test::contains(job.doctor.history(-1), "ranks 0-2:\n    #1 all_reduce(sum, 8 x uint8) at train.cpp:7  <- in"));
}

TEST_CASE("a rank that has left is a fault only to one that goes further") {
  simulated_job job;
  job.enter(1, 8);
  CHECK(job.beat(0) == "");
  job.doctor.mark_left(1);
  job.enter(0, 8);
  CHECK(job.beat(1) == "");
  job.enter(0, 9);
  CHECK(
      test::contains(job.beat(2), "rank 1: left the job early, after 1 collective, but rank 0 went on to all_reduce"));
}

TEST_CASE("lists of ranks are short") {
  CHECK(name_ranks({4}) == "rank 4");
  CHECK(name_ranks({0, 1, 2, 5, 7, 8}) == "ranks 0-2, 5, 7-8");
}

}  // namespace lockstep::detail
