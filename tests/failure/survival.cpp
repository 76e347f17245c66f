// Jobs that go on without a rank, and those that must not.
#include "failure/survival.hpp"

#include "support/scratch_folder.hpp"

namespace test {
namespace {

/// Only a stall needs it. It is long enough for a busy machine to miss it rarely, and such a run is repeated.
constexpr const char* short_deadline = "LOCKSTEP_TIMEOUT=2";

struct survived {
  survived(const words& command, const words& variables) : job(command, variables) {}

  process job;
  int status = job.finish();
  std::string output = job.output() + "\n";
  std::string errors = job.errors() + "\n";
};

void check_finished(const survived& run, int ranks, const std::string& options = "") {
  INFO(run.output, run.errors);
  CHECK(run.status == 0);
  CHECK(results_in(run.output) == undisturbed_results(options));
  CHECK(occurrences(run.output, concat(" on rank ", ranks - 1, " of ", ranks, "\n")) != 0);
  CHECK(run.job.ranks_are_gone());
}

words faults(const std::string& list) { return {"SURVIVOR_FAULTS=" + list}; }

/// Runs `attempt` with a short deadline, and with a long one if it says that a sound rank has missed that.
void with_deadline(const std::function<bool(const std::string& variable, bool is_last)>& attempt) {
  if (!attempt(short_deadline, false)) attempt("LOCKSTEP_TIMEOUT=20", true);
}

}  // namespace

TEST_CASE("a job that loses rank 0 and then its partner ends with an undisturbed run's bits, with nothing on disk") {
  const scratch_folder report;
  const survived run(surviving(5, 3),
                     faults("0 1 12 kill,1 2 loaded kill") + words{"LOCKSTEP_REPORT=" + report.path()});
  CHECK(lacks(read_file(report / "report.json"),
              {R"("state": "finished")", R"("recoveries": 2)", "rank 0 was killed"}) == "");
  check_finished(run, 3);
  CHECK(lacks(run.errors, {"rank 0 was killed by signal 9 (Killed); the job goes on with 4 ranks, numbered anew",
                           "goes on with 3 ranks"}) == "");
  // The new rank 0 speaks for the job, without a tag.
  CHECK(lacks(run.output, {"\nfirst rank 2 is rank 0 of 3\n", "[rank 2] rank 2 resumes after 10 from memory"}) == "");
  CHECK(occurrences(run.output, "joined ") == 5);
}

TEST_CASE("a rank may be lost before, in and after its job, and the last rank goes on alone") {
  for (const char* fault : {"1 0 start kill", "0 1 body kill", "1 1 3 exit", "0 1 end kill"}) {
    INFO(std::string(fault));
    check_finished({surviving(2, 1), faults(fault)}, 1);
  }
  const survived late(surviving(2, 1), faults("1 1 after kill"));
  check_finished(late, 2);
  CHECK(lacks(late.errors, {"warning: after the job had finished, rank 1 was killed by signal 9"}) == "");
}

TEST_CASE("a crash after run, or the loss of too many ranks there, is a failure") {
  CHECK(survived(surviving(2, 1), faults("0 1 after abort")).status == 128 + SIGABRT);
  CHECK(survived(surviving(2, 1), faults("0 1 after kill,1 1 after kill")).status == 128 + SIGKILL);
}

TEST_CASE("a rank that never reaches run is named, and put out with the script that it is behind") {
  with_deadline([](const std::string& deadline, bool is_last) {
    const words script = shell("timeout 600 \"$SURVIVOR\"; exit $?");
    const survived run(lockstep_run(2, words{"--min-ranks=1"} + script), faults("1 0 start hang") + words{deadline});
    if (!is_last && occurrences(run.errors, "rank 1 was put out") != 1) return false;
    check_finished(run, 1);
    CHECK(lacks(run.errors, {"for rank 1 to reach lockstep::run"}) == "");
    return true;
  });
}

TEST_CASE("a rank that is stopped, or that hangs in the program's code, is put out at the deadline") {
  with_deadline([](const std::string& deadline, bool is_last) {
    const survived run(surviving(4, 2), faults("0 1 12 stop,2 2 22 hang") + words{deadline});
    if (!is_last && occurrences(run.errors, "was put out") != 2) return false;
    CHECK(occurrences(run.errors, "the job fails after") == 0);
    check_finished(run, 2);
    CHECK(lacks(run.errors, {"rank 0 was put out, since it has ", "rank 1 was put out, since it is running but"}) ==
          "");
    return true;
  });
}

TEST_CASE("with restarts left, a new process takes the place of the lost one") {
  const survived run(surviving(3, 2, {"--max-restarts=2"}), faults("0 1 12 kill,2 2 22 kill,1 3 32 kill"));
  check_finished(run, 2);
  CHECK(lacks(run.errors, {"a new process takes its place (restart 1); the job goes on with 3 ranks\n", "(restart 2)",
                           "rank 1 was killed by signal 9 (Killed); the job goes on with 2 ranks"}) == "");
  CHECK(lacks(run.output, {"\nrank 0 resumes after 10 from memory", "rank 2 resumes after 20 from memory"}) == "");

  const survived broken(surviving(2, 1, {"--max-restarts=2"}), faults("0 1 12 kill,new 0 start exit"));
  check_finished(broken, 1);
  CHECK(occurrences(broken.errors, "exited with status 3") == 2);
}

TEST_CASE("a second call of run has the ranks that are left, and a replacement skips the calls that are over") {
  const words twice{"SURVIVOR_OPTIONS=twice"};
  const survived fewer(surviving(3, 2), faults("1 1 12 kill") + twice);
  check_finished(fewer, 2);
  CHECK(occurrences(fewer.output, "result ") == 4);
  const survived replaced(surviving(2, 2, {"--max-restarts=1"}), faults("1 2 12 kill") + twice);
  check_finished(replaced, 2);
  CHECK(occurrences(replaced.output, "result ") == 4);
  CHECK(lacks(replaced.errors, {"skips a call of run that is over"}) == "");
}

TEST_CASE("a part that is lost with its partner comes from the disk, or the job stops and says so") {
  // The first is lost before its loss has been made good.
  const words both = faults("1 1 17 kill,2 2 body kill");
  const survived halted(surviving(4, 1), both);
  CHECK(halted.status == 1);
  CHECK(lacks(halted.errors, {"the part of rank 1 (of 4) is lost, and so is its partner's copy", "no save on disk"}) ==
        "");
  CHECK(results_in(halted.output).empty());

  const scratch_folder folder;
  const survived saved(surviving(4, 1), both + words{"SURVIVOR_FOLDER=" + folder.path()});
  check_finished(saved, 2);
  CHECK(lacks(saved.errors + saved.output, {"it comes from the disk", " from disk"}) == "");

  const survived replaced(surviving(1, 1, {"--max-restarts=1"}), faults("0 1 17 kill"));
  CHECK(replaced.status == 1);
  CHECK(lacks(replaced.errors, {"no rank that remains has a commit"}) == "");

  check_finished({surviving(4, 1), both + words{"SURVIVOR_OPTIONS=replicated"}}, 2, "replicated");
}

TEST_CASE("a load takes a save that is newer than the last call of commit") {
  const scratch_folder folder;
  const survived run(surviving(3, 2), faults("0 1 8 kill") + words{"SURVIVOR_FOLDER=" + folder.path()});
  check_finished(run, 2);
  CHECK(occurrences(run.output, "resumes after 7 from memory") == 2);
}

TEST_CASE("a program that forgets to commit is warned, and one that forgets to load is refused") {
  const survived uncommitted(surviving(3, 2), faults("0 1 3 kill"));
  check_finished(uncommitted, 2);
  CHECK(occurrences(uncommitted.errors, "had committed nothing, so training begins again") == 1);
  const survived unloaded(surviving(3, 2), faults("0 1 12 kill") + words{"SURVIVOR_OPTIONS=no-load"});
  CHECK(unloaded.status == 1);
  CHECK(lacks(unloaded.errors, {"call load() first"}) == "");
  CHECK(occurrences(unloaded.errors, "had committed nothing") == 0);
}

TEST_CASE("state that depends on the rank draws a warning when the ranks change") {
  const words options{"SURVIVOR_OPTIONS=rank-state unequal"};
  const survived fewer(surviving(3, 2), faults("0 1 12 kill") + options);
  check_finished(fewer, 2);
  CHECK(lacks(fewer.output, {"rank 0 resumes after 10 from memory of rank 0 after 10",
                             "rank 1 resumes after 10 from memory of rank 1 after 10"}) == "");
  CHECK(lacks(fewer.errors, {"per-rank state, \"own\", of 3 ranks, and the job now has 2",
                             "has given every rank the same \"unequal\""}) == "");
  const survived replaced(surviving(3, 3, {"--max-restarts=1"}), faults("2 1 12 kill") + options);
  CHECK(lacks(replaced.output, {"rank 2 resumes after 10 from memory of rank 2 after 10"}) == "");
  CHECK(occurrences(replaced.errors, "per-rank state") == 0);
}

TEST_CASE("the program's own faults, and too few ranks, still fail the job") {
  struct row {
    words variables;
    int status;
    const char* cause;
  };
  for (const row& each : {
           row{faults("1 1 12 throw"), 1, "rank 1: the program's own mistake"},
           row{faults("1 1 12 return"), 3, "rank 1: returned status 3"},
           row{faults("1 1 12 differ"), 1, "barrier"},
           row{faults("1 0 start exit"), 3, "rank 1 exited with status 3"},
           row{faults("0 1 12 kill,2 2 22 kill"), 137,
               "rank 1 was killed by signal 9 (Killed); it began as rank 2; that leaves 1 rank, and --min-ranks is 2"},
           row{faults("1 1 12 kill") + words{"SURVIVOR_OPTIONS=plain"}, 137, "does not set job_options::survive"},
           row{faults("1 0 start kill") + words{"SURVIVOR_OPTIONS=plain"}, 137, "rank 1 was killed"},
           row{{"SURVIVOR_OPTIONS=group"}, 1, "a communicator of all the job's ranks"},
           row{{"SURVIVOR_OPTIONS=two-checkpoints"}, 1, "a second training would commit over the checkpoint"},
       }) {
    CAPTURE(each.variables[0]);
    const survived run(surviving(3, 2), each.variables);
    CHECK(run.status == each.status);
    CHECK(lacks(run.errors, {each.cause}) == "");
    CHECK(results_in(run.output).empty());
    CHECK(run.job.ranks_are_gone());
  }
  CHECK(survived(surviving(1, 1), faults("0 1 12 return")).status == 3);
  const survived early(surviving(2, 2, {"--max-restarts=1"}), faults("1 0 start kill,new 0 start kill"));
  CHECK(lacks(early.errors, {"that leaves 1 rank"}) == "");
  CHECK(occurrences(early.errors, "restarting the job") == 0);
  const survived greedy(surviving(2, 3), {});
  CHECK(greedy.status == 2);
  CHECK(lacks(greedy.errors, {"--min-ranks is 3, but the job has only 2 ranks"}) == "");
  const survived unasked(lockstep_run(2, {program("SURVIVOR")}), faults("1 1 12 kill"));
  CHECK(unasked.status == 137);
}

TEST_CASE("SIGTERM after a recovery saves, and stops the job") {
  const scratch_folder folder;
  const words saving{"SURVIVOR_FOLDER=" + folder.path()};
  const survived halted(surviving(3, 2), faults("0 1 12 kill,1 2 13 term") + saving);
  CHECK(halted.status == 143);
  const survived resumed(surviving(3, 2), saving);
  check_finished(resumed, 3);
  CHECK(occurrences(resumed.output, " from disk") == 3);
}

TEST_CASE("a majority of hosts goes on without host 0, and then a majority of those" * doctest::skip(!plays_hosts())) {
  played_hosts hosts({2, 1, 2, 2}, 1, faults("0 1 12 hang,2 2 22 hang"));
  for (const std::size_t host : {0U, 1U}) {
    REQUIRE(hosts[host].prints("waits "));
    hosts.signal_host(host, SIGKILL);
  }
  for (const std::size_t host : {2U, 3U}) {
    CHECK(hosts[host].finish() == 0);
    CHECK(results_in(hosts[host].output()) == undisturbed_results());
    CHECK(lacks(hosts[host].errors(), {"is lost, with ranks 0-1: its launcher has gone", "goes on with 4 ranks"}) ==
          "");
  }
}

TEST_CASE("half of the ranks do not go on without the other host, but do if that host lives" *
          doctest::skip(!plays_hosts())) {
  const scratch_folder report;
  played_hosts halved({2, 2}, 1, faults("0 1 12 hang") + words{"LOCKSTEP_REPORT=" + report.path()});
  REQUIRE(halved[0].prints("waits "));
  halved.signal_host(0, SIGKILL);
  CHECK(halved[1].finish() == 1);
  CHECK(lacks(halved[1].errors(), {"had 2 of the job's 4 ranks, and only a majority goes on"}) == "");

  CHECK(lacks(read_file(report / "report.json"), {R"("state": "failed")", "only a majority"}) == "");

  played_hosts emptied({1, 1}, 1, faults("0 1 12 kill"));
  for (const std::size_t host : {0U, 1U}) CHECK(emptied[host].finish() == 0);
  CHECK(results_in(emptied[1].output()) == undisturbed_results());
}

TEST_CASE("a rank's time to return counts from when it learns of the failure, which a silent rank 0 delays" *
          doctest::skip(!plays_hosts())) {
  with_deadline([](const std::string& deadline, bool is_last) {
    played_hosts hosts(
        {1, 1, 1}, 1, faults("0 1 12 stop,1 1 12 hang,2 1 12 dawdle") + words{"SURVIVOR_OPTIONS=replicated", deadline});
    if (hosts[1].prints("waits ") && hosts[0].prints("joined ")) {
      const pid_t first = hosts[0].rank_pids().at(0);
      eventually([&] { return state_of_process(first) == 'T' || hosts[0].ranks_are_gone(); });
      ::kill(hosts[1].rank_pids().at(0), SIGKILL);
    }
    const int status = hosts[2].finish();
    const std::string missing =
        lacks(hosts[2].errors(), {"rank 0 was put out", "rank 1 was killed", "goes on with 1 rank"});
    if (!is_last && !missing.empty()) return false;
    CHECK(missing == "");
    CHECK(status == 0);
    CHECK(results_in(hosts[2].output()) == undisturbed_results("replicated"));
    return true;
  });
}

TEST_CASE("the job goes on if a host without ranks stalls when it has shown the new roll to only one of the others" *
          doctest::skip(!plays_hosts())) {
  with_deadline([](const std::string& deadline, bool is_last) {
    const words stalling{deadline, "LD_PRELOAD=" + program("STALL_AFTER_SEND"), "STALL_AFTER_SENDING=the job goes on"};
    // Host 1 waits for host 2 while host 0's rank waits for host 1's. Half a second decides which deadline comes first.
    played_hosts hosts({1, 1, 1}, 1, faults("2 1 12 kill"), {},
                       {{0, {deadline}}, {1, {deadline + ".5"}}, {2, stalling}});
    const bool went_on = hosts[0].finish() == 0 && hosts[1].finish() == 0;
    const bool has_stalled = state_of_process(hosts[2].pid()) == 'T';
    if (!is_last && !(went_on && has_stalled)) return false;
    CHECK(has_stalled);
    CHECK_MESSAGE(went_on, hosts[0].errors());
    CHECK(results_in(hosts[0].output()) == undisturbed_results());
    return true;
  });
}

TEST_CASE("a host that stalls with the checkpoint's lock is put out, and does no harm when it wakes" *
          doctest::skip(!plays_hosts())) {
  with_deadline([](const std::string& deadline, bool is_last) {
    const scratch_folder folder;
    const words saving{"SURVIVOR_FOLDER=" + folder.path()};
    played_hosts hosts({1, 1, 1}, 2, faults("0 1 14 stop") + saving + words{deadline});
    REQUIRE(hosts[0].prints("joined "));
    const pid_t first = hosts[0].rank_pids().at(0);
    const bool has_stalled =
        eventually([&] { return state_of_process(first) == 'T' || state_of_process(first) == 'Z'; });
    hosts.signal_host(0, SIGSTOP);
    const bool went_on = hosts[1].finish() == 0 && hosts[2].finish() == 0;
    if (!is_last && !went_on) return false;
    CHECK((has_stalled && went_on));
    CHECK(lacks(hosts[1].errors(), {"is lost, with rank 0: it has not answered"}) == "");
    hosts.signal_host(0, SIGCONT);
    CHECK(hosts[0].finish() == 1);
    CHECK(lacks(hosts[0].errors(), {"only a majority goes on"}) == "");
    const survived after(surviving(1, 1), saving);
    check_finished(after, 1);
    CHECK(occurrences(after.output, "resumes after 35 from disk") == 1);
    return true;
  });
}

}  // namespace test
