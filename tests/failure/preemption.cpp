// SIGTERM, as a scheduler sends it: the ranks get time to save, and the job ends with 143 and no blame.
#include <doctest/doctest.h>

#include <list>

#include "failure/process.hpp"
#include "lockstep/detail/group/job_runtime.hpp"
#include "support/sanitizers.hpp"

namespace test {
namespace {

/// ThreadSanitizer holds signals back in the child of a process that has threads.
constexpr bool forked_children_run_no_handlers = races_are_fatal;

void check_saved(process& job, int ranks, const std::string& last_words) {
  CHECK(job.finish() == 143);
  INFO(job.output(), job.errors());
  CHECK(occurrences(job.output(), "saved") == ranks);
  CHECK(occurrences(job.output(), "WRONG") == 0);
  CHECK(job.errors() == last_words);
  CHECK(eventually([&] { return job.ranks_are_gone(); }));
}

const std::string stopped = "lockstep: stopped by signal 15 (Terminated)";

}  // namespace

TEST_CASE("ranks save after SIGTERM, and after a second one, however they were started") {
  const words restarting{"--max-restarts", "3"};
  std::list<process> jobs;
  jobs.emplace_back(lockstep_run(3, restarting + scenario("preempted")));
  jobs.emplace_back(lockstep_run(3, restarting + shell("\"$0\" preempted; echo WRONG") + words{program("SCENARIO")}));
  jobs.emplace_back(scenario("preempted") + words{"3"});
  jobs.emplace_back(scenario("preempted") + words{"3", "threads"});
  for (process& job : jobs) {
    REQUIRE(job.prints("training", 3));
    job.signal(SIGTERM);
    REQUIRE(job.prints("saving", 3));
    job.signal(SIGTERM);
  }
  for (process& job : jobs) check_saved(job, 3, &job == &jobs.back() ? "" : stopped);
}

TEST_CASE("SIGTERM to one rank stops the job without blame or restart, on one host and on two") {
  const free_port port;
  const words rest = words{"--max-restarts=1"} + scenario("preempted");
  process alone(lockstep_run(2, rest));
  process first(two_hosts(0, port.number, rest));
  process second(two_hosts(1, port.number, rest));
  for (const auto& [job, rank] : {std::pair(&alone, 1), std::pair(&second, 3)}) {
    REQUIRE(job->prints("training", 2));
    ::kill(job->rank_pids(rank).at(0), SIGTERM);
  }
  for (process* job : {&alone, &first, &second}) check_saved(*job, 2, "");
}

TEST_CASE("a forked worker outlasts SIGTERM for as long as its rank does, and its rank can still end it" *
          doctest::skip(forked_children_run_no_handlers)) {
  process job(lockstep_run(2, shell("\"$0\" preempted; true") + words{program("SCENARIO")}),
              {"SCENARIO_ARGUMENT=worker"});
  REQUIRE(job.prints("training", 2));
  job.signal(SIGTERM);
  check_saved(job, 2, stopped);
  CHECK(lacks(job.output(), {"ended with 143"}) == "");
}

TEST_CASE("a save that fails after SIGTERM, or that outlasts the grace, is named") {
  process failing(lockstep_run(2, scenario("preempted")), {"SCENARIO_ARGUMENT=full"});
  process deaf(
      lockstep_run(2, words{"--shutdown-timeout=0.3"} + shell("\"$0\" preempted; true") + words{program("SCENARIO")}),
      {"SCENARIO_ARGUMENT=deaf"});
  for (process* job : {&failing, &deaf}) {
    REQUIRE(job->prints("training", 2));
    job->signal(SIGTERM);
    CHECK(job->finish() == 143);
    CHECK(eventually([&] { return job->ranks_are_gone(); }));
  }
  CHECK(lacks(failing.errors(), {"rank 0: the disk is full"}) == "");
  CHECK(lacks(deaf.errors(), {"still running 0.3 s after SIGTERM", "--shutdown-timeout"}) == "");
}

TEST_CASE("a program that knows nothing of lockstep gets its grace behind a script") {
  const std::string inner = "trap 'sleep 0.3; echo saved; exit' TERM; echo up; while :; do sleep 0.05 & wait; done";
  process job(lockstep_run(2, shell("sh -c \"$0\"; true") + words{inner}));
  REQUIRE(job.prints("up", 2));
  job.signal(SIGTERM);
  check_saved(job, 2, stopped);
}

TEST_CASE("a rank that SIGTERM kills behind a script is a failure, though the script exits with 143") {
  process job(lockstep_run(2, shell("\"$0\" steady; exit $?") + words{program("SCENARIO")}));
  REQUIRE(job.prints("training", 2));
  ::kill(job.rank_pids(1).at(0), SIGTERM);
  CHECK(job.finish() == 143);
  CHECK(lacks(job.errors(), {"rank 1: died", "rank 1 exited with status 143"}) == "");
}

TEST_CASE("SIGTERM is caught only between the request and the end of the job") {
  const auto handler = [] {
    struct sigaction action{};
    ::sigaction(SIGTERM, nullptr, &action);
    return action.sa_handler;
  };
  const auto before = std::signal(SIGTERM, SIG_IGN);
  for (int round = 0; round < 2; ++round) {
    lockstep::job job;
    const auto& runtime = *lockstep::detail::access::state(job);
    CHECK((handler() == SIG_IGN));
    job.catch_sigterm();
    job.catch_sigterm();
    CHECK(!runtime.sigterm_received());
    ::raise(SIGTERM);
    CHECK(runtime.sigterm_received());
  }
  CHECK((std::signal(SIGTERM, before) == SIG_IGN));
}

}  // namespace test
