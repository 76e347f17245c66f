// The failure table on shared memory, under lockstep-run, and the rows that concern starting and ending a job.
#include "failure/rows.hpp"

#include <list>

test::words rows::command(const std::string& mode, int ranks) {
  return test::lockstep_run(ranks, test::scenario(mode));
}
bool rows::survivors_may_throw() { return true; }

namespace test {

TEST_CASE("F1: the launcher says which signal killed the rank") {
  process job(rows::command("kill"));
  CHECK(job.finish() == 128 + SIGKILL);
  CHECK(lacks(job.errors(), {"rank 1 was killed by signal 9"}) == "");
}

TEST_CASE("F1: rank 0 itself is named when it is killed") { rows::check_named("kill-first", {"rank 0: died"}); }

TEST_CASE("F2: rank 0 itself is named when it is stopped") {
  rows::check_named_at_deadline("stop-first", {"rank 0: has not answered", "warning: rank 0", "last calls of rank"});
}

TEST_CASE("F2: a rank that runs but never arrives is told from a stopped one") {
  rows::check_named_at_deadline("busy", {"rank 1: is running but has not arrived", "warning: rank 1"});
}

TEST_CASE("F3: the ranks end when their launcher is killed") {
  for (const words& command : {rows::command("forever"), scenario("forever") + words{"3"}}) {
    process job(command);
    REQUIRE(job.prints("training", 3));
    job.signal(SIGKILL);
    CHECK(job.finish() == 128 + SIGKILL);
    CHECK(eventually([&] { return job.ranks_are_gone(); }));
  }
}

TEST_CASE("F4: Ctrl-C gives one line and 130, though a rank ignores it") {
  process job(rows::command("forever"));
  REQUIRE(job.prints("training", 3));
  const std::string before = job.errors();
  job.signal(SIGINT);
  CHECK(job.finish() == 130);
  CHECK(job.errors() == before + "\nlockstep: stopped by signal 2 (Interrupt)");
  CHECK(job.ranks_are_gone());
}

TEST_CASE("F6: rank 0 itself is named when it returns early") {
  rows::check_named("return-first", {"rank 0: left the job early"});
}

TEST_CASE("F6: a rank that calls exit(0) is named") { rows::check_named("exit", {"rank 1: died", "exit()"}); }

TEST_CASE("F6: a rank that leaves without sending is named to its receiver") {
  rows::check_named("unsent", {"rank 1: left the job early", "receive(8 x fp32, peer 1)"}, 1);
}

TEST_CASE("F13: a taken port is named") {
  const held_port port;
  process launched(lockstep_run(2, words{"--master-port", concat(port.number)} + scenario("sound")));
  process one_host(scenario("sound"), by_hand(0, 2, port.number));
  process two_hosts(scenario("sound"), by_hand(0, 2, port.number) + words{"LOCAL_WORLD_SIZE=1"});
  for (process* job : {&launched, &one_host, &two_hosts}) {
    CHECK(job->finish() == 1);
    CHECK(lacks(job->errors(), {concat("port ", port.number), "is taken"}) == "");
  }
}

TEST_CASE("F13: jobs on default settings never meet") {
  std::list<process> jobs;
  for (int i = 0; i < 3; ++i) {
    jobs.emplace_back(lockstep_run(2, scenario("sound")));
    jobs.emplace_back(scenario("sound") + words{"2"});
  }
  for (process& job : jobs) {
    CHECK(job.finish() == 0);
    CHECK(occurrences(job.output(), "done") == 2);
  }
}

TEST_CASE("F14: a lone rank says how to use the rest of the host" * doctest::skip(lockstep::available_cores() < 2)) {
  process job(scenario("sound"));
  CHECK(job.finish() == 0);
  CHECK(lacks(job.errors(), {"1 rank, cpu", concat("lockstep-run --nproc-per-node ", lockstep::available_cores())}) ==
        "");
}

TEST_CASE("F16: ranks that never start are named at the deadline") {
  const free_port port;
  process second(scenario("sound"), by_hand(1, 5, port.number) + words{"LOCKSTEP_TIMEOUT=30"});
  process fourth(scenario("sound"), by_hand(3, 5, port.number) + words{"LOCKSTEP_TIMEOUT=30"});
  process first(scenario("sound"), by_hand(0, 5, port.number) + words{"LOCKSTEP_TIMEOUT=4"});
  for (process* rank : {&first, &second, &fourth}) {
    CHECK(rank->finish() == 1);
    CHECK(lacks(rank->errors(), {"ranks 2, 4 of 5 did not join"}) == "");
  }
}

TEST_CASE("F16: a missing rank 0 is named") {
  process rank(scenario("sound"), by_hand(1, 2, free_port().number) + words{"LOCKSTEP_TIMEOUT=0.2"});
  CHECK(rank.finish() == 1);
  CHECK(lacks(rank.errors(), {"could not reach rank 0"}) == "");
}

TEST_CASE("an error that every rank meets is printed once") {
  for (const words& command : {rows::command("missing-file"), scenario("missing-file") + words{"3"},
                               scenario("missing-file") + words{"3", "threads"}, scenario("missing-file")}) {
    process job(command);
    CHECK(job.finish() == 1);
    CHECK(lacks(job.errors(), {"cannot open train.idx"}) == "");
    CHECK(occurrences(job.errors(), "\n") == 0);
  }
}

TEST_CASE("ranks started by hand, each with its own stderr, all give the cause") {
  const free_port port;
  std::list<process> ranks;
  for (int rank = 0; rank < 3; ++rank) ranks.emplace_back(scenario("throw"), by_hand(rank, 3, port.number));
  for (process& rank : ranks) {
    CHECK(rank.finish() == 1);
    CHECK(occurrences(rank.errors(), "rank 1: the loss is on fire") == 1);
  }
}

TEST_CASE("a sampler of the whole job beside a replica of a group draws one warning for each group") {
  process job(rows::command("other-sampler"));
  CHECK(job.finish() == 0);
  CHECK(lacks(job.errors(),
              {"rank 0: its sampler deals each batch to 3 ranks, but data_parallel has 2 in the group"}) == "");
  CHECK(occurrences(job.errors(), "warning") == 2);
}

TEST_CASE("sixty-four ranks finish") {
  process job(scenario("wide") + words{"64"});
  CHECK(job.finish() == 0);
  CHECK(occurrences(job.output(), "done") == 64);
  CHECK(occurrences(job.output(), "WRONG") == 0);
}

}  // namespace test
