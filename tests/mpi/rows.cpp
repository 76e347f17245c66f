// The failure table on the MPI transport, under Open MPI's own launcher.
#include "failure/rows.hpp"

#include <list>

test::words rows::command(const std::string& mode, int ranks) {
  using test::operator+;
  // mpirun's pause before it ends the survivors is needed only where it may see the fault before they do.
  const char* pause = mode == "kill" ? "1" : "0";
  return test::words{test::program("MPIRUN"), "--mca", "odls_base_sigkill_timeout", pause, "-n",
                     std::to_string(ranks)} +
         test::scenario(mode);
}

bool rows::survivors_may_throw() { return false; }

TEST_CASE("without MPI_THREAD_MULTIPLE, groups work from one thread, and two threads at once are named") {
  const test::words funneled{"SCENARIO_FUNNELED=1"};
  test::process one_thread(rows::command("two-models", 6), funneled);
  CHECK(one_thread.finish() == 0);
  CHECK(test::occurrences(one_thread.output(), "WRONG") == 0);
  test::process two_threads(rows::command("two-threads"), funneled);
  rows::check_named(two_threads, {"two threads use MPI", "granted only MPI_THREAD_FUNNELED", "MPI_THREAD_MULTIPLE"}, 3);
}

TEST_CASE("without MPI_THREAD_MULTIPLE, the program's own messages move while a rank waits in shared memory") {
  for (const char* hosts : {"SCENARIO_TWO_HOSTS=1", "SCENARIO_ONE_HOST=1"}) {
    test::process job(rows::command("sound"), {"SCENARIO_FUNNELED=1", "SCENARIO_OWN_SEND=1", hosts,
                                               "OMPI_MCA_btl_vader_single_copy_mechanism=none", "LOCKSTEP_TIMEOUT=30"});
    CHECK_MESSAGE(job.finish() == 0, job.errors());
  }
}

TEST_CASE("a deadlock is named also where the program has started MPI and its threads") {
  test::process job(rows::command("crossed"), {"SCENARIO_STARTS_MPI=1"});
  rows::check_named(job, {"deadlock: ranks wait"}, 3);
}

TEST_CASE("ranks that only MPI knows of do not each train alone") {
  test::process job(rows::command("sound", 2), {"SCENARIO_STARTS_MPI=1", "SCENARIO_HIDES_LAUNCHER=1"});
  CHECK(job.finish() == 1);
  CHECK(test::lacks(job.errors(), {"has 2 ranks, but this is a job of one", "WORLD_SIZE"}) == "");
}

TEST_CASE("a program that has opted in hears that it cannot go on without a rank under MPI") {
  test::process killed(rows::command("kill"), {"SCENARIO_SURVIVES=1"});
  CHECK(killed.finish() > 0);
  CHECK(test::lacks(killed.errors(), {"died", "; under MPI a job cannot go on without a rank"}) == "");
  if (test::program("LOCKSTEP_RUN").empty()) return;
  test::process refused(test::lockstep_run(2, test::operator+({"--min-ranks=1"}, test::scenario("sound"))),
                        {"SCENARIO_SURVIVES=1"});
  CHECK(refused.finish() == 1);
  CHECK(test::lacks(refused.errors(), {"MPI's ranks are fixed", "ucx::connect"}) == "");
}

TEST_CASE("F2: a rank that stops inside one of MPI's blocking calls ends the job at the deadline") {
  std::list<test::process> jobs;
  for (const char* function : {"MPI_Init_thread", "MPI_Comm_dup", "MPI_Finalize"}) {
    jobs.emplace_back(rows::command("sound"),
                      test::words{"LOCKSTEP_TIMEOUT=4", test::concat("SCENARIO_STOP_IN=", function)});
  }
  for (test::process& job : jobs) {
    CHECK(job.finish() > 0);
    CHECK(test::lacks(job.errors(), {"LOCKSTEP_TIMEOUT sets the deadline"}) == "");
    CHECK(test::eventually([&] { return job.ranks_are_gone(); }));
  }
}

namespace {

test::words remote_calls_under_mpirun() {
  return {test::program("MPIRUN"),          "--mca", "odls_base_sigkill_timeout", "0", "-n", "3",
          test::program("REMOTE_SCENARIO"), "soak"};
}

}  // namespace

TEST_CASE("remote calls cross hosts through MPI, and leave it fit to be finalised") {
  test::process job(remote_calls_under_mpirun(), {"SCENARIO_LINK=mpi"});
  CHECK_MESSAGE(job.finish() == 0, job.errors());
  CHECK(test::lacks(job.errors(), {"on 2 hosts", "MPI"}) == "");
  CHECK(test::occurrences(job.output(), "done") == 3);
  CHECK(test::occurrences(job.output(), "finalised MPI") == 3);
  CHECK(test::occurrences(job.output(), "WRONG") == 0);
}

TEST_CASE("remote calls across hosts are refused without MPI_THREAD_MULTIPLE") {
  test::process job(remote_calls_under_mpirun(), {"SCENARIO_LINK=mpi", "SCENARIO_SERIALIZED=1"});
  rows::check_named(job, {"a remote::service on several hosts", "MPI_THREAD_MULTIPLE", "ucx::connect"}, 3);
  CHECK(test::occurrences(job.output(), "serving") == 0);
}
