// The faults that every host transport must name. The file that includes this says how a job is started.
#pragma once

#include <doctest/doctest.h>

#include "failure/process.hpp"
#include "support/sanitizers.hpp"

namespace rows {

/// Runs a scenario.
test::words command(const std::string& mode, int ranks = 3);

/// Whether that launcher gives survivors the time to throw.
bool survivors_may_throw();

/// Checks all that "named" means. `parts` must be in the cause, which `survivors` ranks must have caught.
inline void check_named(test::process& job, std::initializer_list<std::string> parts, int survivors) {
  const int status = job.finish();
  const std::string errors = job.errors();
  INFO(errors);
  CHECK(status != test::process::hung);
  CHECK(status != 0);
  CHECK(test::lacks(errors, parts) == "");
  CHECK(test::occurrences(job.output(), "WRONG") == 0);
  // The job fails anyway, so a sanitizer's report would not show in its status.
  CHECK(test::occurrences(errors, "Sanitizer") == 0);
  CHECK(job.rank_pids().size() == 3);
  CHECK(test::eventually([&] { return job.ranks_are_gone(); }));
  if (!survivors_may_throw()) return;
  const std::string output = job.output();
  int caught = 0;
  for (const std::string_view line : lockstep::detail::split_text(output, '\n')) {
    if (line.find("caught ") != std::string_view::npos && line.find(*parts.begin()) != std::string_view::npos) ++caught;
  }
  CHECK(caught >= survivors);
}

inline void check_named(const std::string& mode, std::initializer_list<std::string> parts, int survivors = 2) {
  test::process job(command(mode));
  check_named(job, parts, survivors);
  CHECK(test::occurrences(job.errors(), *parts.begin()) == 1);
}

/// A deadline also covers start-up, so on a busy machine a short one is tried again at greater length.
inline void check_named_at_deadline(const std::string& mode, std::initializer_list<std::string> parts) {
  for (int seconds = 2;; seconds *= 4) {
    test::process job(command(mode), {test::concat("LOCKSTEP_TIMEOUT=", seconds)});
    job.finish();
    if (test::occurrences(job.output(), "warmed up") == 3 || seconds > 30) return check_named(job, parts, 2);
  }
}

TEST_CASE("a sound job succeeds, and says only its start-up line") {
  test::process job(command("sound"));
  CHECK(job.finish() == 0);
  CHECK(test::lacks(job.output(), {"done 0", "done 1", "done 2"}) == "");
  CHECK(test::occurrences(job.output(), "WRONG") == 0);
  CHECK(test::lacks(job.errors(), {"lockstep: 3 ranks", ", cpu, shared memory"}) == "");
  CHECK(test::occurrences(job.errors(), "lockstep: ") == 1);
}

TEST_CASE("six ranks in two groups match one rank each, and two groups work from two threads") {
  for (const auto& [mode, ranks] : {std::pair("two-models", 6), std::pair("two-threads", 3)}) {
    test::process job(command(mode, ranks));
    CHECK_MESSAGE(job.finish() == 0, job.errors());
    CHECK(test::occurrences(job.output(), "done") == ranks);
    CHECK(test::occurrences(job.output(), "WRONG") == 0);
  }
}

TEST_CASE("a deadlock across groups is named long before the deadline, with each rank's call" *
          doctest::skip(test::deadlocks_wait_for_timeout)) {
  check_named("crossed",
              {"deadlock: ranks wait", "rank 1 waits for rank 2 in barrier at", "in the group of ranks 1-2",
               "rank 2 waits for rank 1 in all_reduce(sum, 8 x fp32) at"},
              3);
}

TEST_CASE("two ranks that both send first are named" * doctest::skip(test::deadlocks_wait_for_timeout)) {
  check_named("both-send", {"deadlock: ranks wait", "send_receive", "rank 1 waits for rank 0 in send("}, 3);
}

TEST_CASE("F1: a killed rank is named") { check_named("kill", {"rank 1: died", "last calls of", "scenarios.hpp:"}); }

TEST_CASE("F2: a stopped rank draws a warning, and is named at the deadline") {
  check_named_at_deadline("stop",
                          {"rank 1: has not answered", "warning: rank 1", "LOCKSTEP_TIMEOUT", "<- in this call"});
}

TEST_CASE("F2: a stopped rank that is continued in time goes on") {
  test::process job(command("stop"));
  REQUIRE(job.prints("joined", 3));
  const pid_t stopped = job.rank_pids(1).at(0);
  REQUIRE(test::eventually([&] { return test::state_of_process(stopped) == 'T'; }));
  lockstep::detail::pause_for(0.3);
  ::kill(stopped, SIGCONT);
  CHECK(job.finish() == 0);
  CHECK(test::occurrences(job.output(), "done") == 3);
}

TEST_CASE("F5: a rank that throws is named, with its exception") {
  check_named("throw", {"rank 1: the loss is on fire"});
}

TEST_CASE("F6: a rank that returns early is named") {
  check_named("return", {"rank 1: left the job early", "all_reduce(sum, 8 x fp32)"});
}

TEST_CASE("F7: five steps against six shows both calls") {
  check_named("steps", {"the same collectives", "#6 barrier at", "#6 all_reduce(sum, 8 x fp32) at", "scenarios.hpp:"},
              3);
}

TEST_CASE("F8: models of different shapes show the parameter and both sizes") {
  test::process job(command("shapes"));
  check_named(job, {"head.weight", "16", "12", "rank 1"}, 3);
}

TEST_CASE("F9: different counts show both, and return no data") {
  check_named("count", {"the same collectives", "8 x fp32", "6 x fp32"}, 3);
}

TEST_CASE("F10: different dtypes of the same size show both") {
  check_named("dtype", {"the same collectives", "8 x fp32", "8 x int32"}, 3);
}

TEST_CASE("F11: different operations show both") {
  check_named("operation", {"the same collectives", "all_reduce(sum, 8 x fp32)", "broadcast(8 x fp32, root 0)"}, 3);
}

TEST_CASE("F12: a collective on rank 0 alone is named") {
  check_named("alone", {"left the job early", "rank 0 went on to all_reduce"}, 1);
}

TEST_CASE("F15: weights that change behind the library are named within 100 steps") {
  test::process job(command("drift"));
  CHECK(job.finish() == 0);
  CHECK(test::lacks(job.errors(), {"rank 1: parameter 'head.weight' differs"}) == "");
}

}  // namespace rows
