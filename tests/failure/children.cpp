// Ranks that fork, start other programs or call `run` again, and objects that outlive their job.
#include <doctest/doctest.h>
#include <sys/file.h>

#include <list>

#include "failure/process.hpp"

namespace test {
namespace {

words argument(const std::string& text) { return {"SCENARIO_ARGUMENT=" + text}; }

/// Under lockstep-run, and starting its own ranks.
std::vector<words> both_ways(const std::string& mode, int ranks = 2) {
  return {lockstep_run(ranks, scenario(mode)), scenario(mode) + words{concat(ranks)}};
}

}  // namespace

TEST_CASE("a rank that dies is named although its forked worker lives, and the launcher ends the worker") {
  for (const words& command : both_ways("worker", 3)) {
    process job(command);
    CHECK(job.finish() == 128 + SIGKILL);
    CHECK(lacks(job.errors(), {"rank 1: died"}) == "");
    CHECK(job.rank_pids().size() == 4);
    CHECK(eventually([&] { return job.ranks_are_gone(); }));
  }
}

TEST_CASE("a forked worker does not hide its rank's death where there is no launcher") {
  const free_port port;
  process first(scenario("worker"), by_hand(0, 2, port.number));
  process second(scenario("worker"), by_hand(1, 2, port.number));
  CHECK(first.finish() == 1);
  CHECK(lacks(first.errors(), {"rank 1: died"}) == "");
  const pid_t worker = second.rank_pids().at(1);
  CHECK(state_of_process(worker) != 'Z');
  ::kill(worker, SIGKILL);
}

TEST_CASE("what a job that succeeds leaves running is named, and left") {
  process job(lockstep_run(2, words{"--tag=none"} + scenario("worker")), argument("survives"));
  CHECK(job.finish() == 0);
  int left = 0;
  for (const pid_t pid : job.rank_pids()) {
    if (state_of_process(pid) == 'Z') continue;
    ++left;
    CHECK(lacks(job.errors(), {concat("1 program running, such as process ", pid)}) == "");
    ::kill(pid, SIGKILL);
  }
  CHECK(left == 1);
}

TEST_CASE("forked children that return, throw, exit, free memory or call the library leave their rank unharmed") {
  // To a leak checker, a child has lost whatever its parent's other threads held.
  const words variables{"LSAN_OPTIONS=detect_leaks=0", "TSAN_OPTIONS=report_thread_leaks=0"};
  for (const words& command : {lockstep_run(2, scenario("forks")), scenario("forks") + words{"2", "threads"}}) {
    process job(command, variables);
    CHECK(job.finish() == 0);
    INFO(job.output(), job.errors());
    CHECK(occurrences(job.output(), "WRONG") == 0);
    CHECK(occurrences(job.output(), "done") == 2);
    CHECK(occurrences(job.output(), "refused: rank 1: a process that it has forked called the library") == 30);
    CHECK(occurrences(job.output(), "used its parent's loader") == 10);
    CHECK(occurrences(job.errors(), "which a rank has forked, ends: the worker is on fire") == 10);
  }
}

TEST_CASE("a forked child does not keep a lock, and does not close what has taken its descriptor's number") {
  using lockstep::detail::unique_fd;
  const unique_fd file(::memfd_create("locked", MFD_CLOEXEC));
  const auto open_again = [&] { return ::open(concat("/proc/self/fd/", file.get()).c_str(), O_RDONLY | O_CLOEXEC); };
  unique_fd lock(open_again());
  const int number = lock.get();
  REQUIRE(::flock(number, LOCK_EX) == 0);
  std::fflush(stdout);
  const pid_t child = ::fork();
  if (child == 0) {
    ::raise(SIGSTOP);
    ::dup2(STDERR_FILENO, number);
    lock.reset();
    ::_exit(::fcntl(number, F_GETFD) < 0 ? 1 : 0);
  }
  int status = -1;
  ::waitpid(child, &status, WUNTRACED);
  CHECK(::flock(unique_fd(open_again()).get(), LOCK_EX | LOCK_NB) != 0);
  lock.reset();
  CHECK(::flock(unique_fd(open_again()).get(), LOCK_EX | LOCK_NB) == 0);
  ::kill(child, SIGCONT);
  ::waitpid(child, &status, 0);
  CHECK(status == 0);
}

TEST_CASE("a program that a rank starts runs alone, starts its own ranks, or takes those of its own launcher") {
  const std::string child = program("SCENARIO");
  const std::vector<std::pair<std::string, std::string>> cases{
      {child + " sound", "joined 0 of 1"},
      {child + " sound 3", "joined 2 of 3"},
      {concat(program("LOCKSTEP_RUN"), " --nproc-per-node 3 ", child, " sound"), "joined 2 of 3"},
      {concat("! ", child, " missing-file"), "joined 0 of 1"}};
  for (const auto& [command, sign] : cases) {
    for (const words& parent : both_ways("programs")) {
      process job(parent, argument(command));
      CHECK_MESSAGE(job.finish() == 0, job.errors());
      CHECK(lacks(job.output(), {"finished 0, RANK is '0'", "finished 1, RANK is '1'"}) == "");
      CHECK(occurrences(job.output(), " gave 0") == 4);
      CHECK(occurrences(job.output(), sign) == 4);
    }
  }
}

TEST_CASE("a rank stays one through several jobs, an exec, and the programs of a script") {
  process job(lockstep_run(2, shell("\"$0\" twice && \"$0\" sound") + words{program("SCENARIO")}));
  CHECK(job.finish() == 0);
  CHECK(occurrences(job.output(), "joined 1 of 2") == 4);
}

TEST_CASE("each call of a self-starting run is made once, on its own number of ranks, and gives its own status") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"2,2,2", "trial 0 on 2\ntrial 1 on 2\ntrial 2 on 2\nstatuses 0 0 0"},
      {"1,2,3,3,2t", "trial 0 on 1\ntrial 1 on 2\ntrial 2 on 3\ntrial 3 on 3\ntrial 4 on 2\nstatuses 0 0 0 0 0"},
      {"parent-prepares,2,2", "prepared\ntrial 0 on 2\ntrial 1 on 2\nstatuses 0 0"},
      {"2s,2f,2", "trial 0 on 2\ntrial 1 on 2\ntrial 2 on 2\nstatuses 3 1 0"}};
  for (const auto& [trials, output] : cases) {
    process job(scenario("sweep"), argument(trials));
    CHECK(job.finish() == 0);
    CHECK(job.output() == output);
    CHECK(occurrences(job.errors(), "starts new ranks") == (trials == "2,2,2" ? 0 : 1));
  }
}

TEST_CASE("a parent and ranks that make different calls of run lose no failure") {
  CHECK(process(scenario("sweep"), argument("2,parent-ends,2f")).finish() == 1);
  process job(scenario("sweep"), argument("2,ranks-end,3"));
  job.finish();
  CHECK(lacks(job.output() + job.errors(), {"statuses 0 1", "ended before they reached this call of run"}) == "");
}

TEST_CASE("what outlives its job is harmless to destroy, and a usage error to use") {
  for (const auto& [command, ranks] :
       {std::pair(lockstep_run(2, scenario("outlives")), 2), {scenario("outlives"), 1}}) {
    process job(command);
    CHECK_MESSAGE(job.finish() == 0, job.errors());
    CHECK(occurrences(job.output(), "refused: rank 0: its job has ended") == 3);
    CHECK(occurrences(job.output(), "its job has ended") == 3 * ranks);
    CHECK(lacks(job.output(), {concat("rank ", ranks - 1, " keeps 3")}) == "");
  }
}

TEST_CASE("the launcher exits with the status of the rank at fault, though the others abort sooner") {
  std::list<process> jobs;
  for (int rank = 0; rank < 3; ++rank)
    jobs.emplace_back(lockstep_run(3, scenario("exit-from-c")), argument(concat(rank)));
  for (process& job : jobs) CHECK_MESSAGE(job.finish() == 7, job.errors());
}

}  // namespace test
