// lockstep-run as its users meet it, and the variables of the launchers that need no program to imitate.
#include <doctest/doctest.h>

#include <list>
#include <set>

#include "failure/process.hpp"

namespace test {
namespace {

words slurm_task(int rank) {
  return {
      concat("SLURM_PROCID=", rank), concat("SLURM_LOCALID=", rank),      "SLURM_STEP_NUM_TASKS=3", "SLURM_NODEID=0",
      "SLURM_STEP_TASKS_PER_NODE=3", concat("SLURM_JOB_ID=", ::getpid()), "SLURM_STEP_ID=0"};
}

}  // namespace

TEST_CASE("lockstep-run sets torchrun's variables, and passes arguments as they are") {
  const std::string script =
      "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR:$MASTER_PORT $*";
  const free_port port;
  process first(two_hosts(0, port.number, {"true"}));
  process job(two_hosts(1, port.number, shell(script) + words{"sh", "--nnodes", "-x"}));
  CHECK(job.finish() == 0);
  CHECK(lacks(job.output(),
              {concat("[rank 2] 2/4 0/2 1 127.0.0.1:", port.number, " --nnodes -x"), "[rank 3] 3/4 1/2 1"}) == "");
}

TEST_CASE("lockstep-run refuses bad flags with one line") {
  const std::vector<std::pair<words, std::string>> cases{
      {{"--nproc-per-node", "0", "true"}, "--nproc-per-node"},
      {{"--nproc-per-node", "1000000", "true"}, "from 1 to 65536"},
      {{"--nnodes", "65536", "--nproc-per-node", "65536", "true"}, "from 1 to 65536"},
      {{"--nproc-per-node", "many", "true"}, "'many'"},
      {{"--node-rank", "1", "true"}, "below --nnodes"},
      {{"--master-port", "70000", "true"}, "--master-port"},
      {{"--standalone", "--nnodes", "2", "true"}, "--standalone"},
      {{"--nnodes", "4:1", "true"}, "a range such as 1:4"},
      {{"--nnodes", "--node-rank", "0", "true"}, "--nnodes needs a value"},
      {{"--master", "a", "true"}, "may mean --master-addr or --master-port"},
      {{"--nnodes=2", "--rdzv-backend=etcd", "true"}, "static or c10d"},
      {{"--nnodes=2", "--rdzv-endpoint=a:0", "true"}, "a port from 1"},
      {{"--rdzv-endpoint=:29500", "true"}, "--rdzv-endpoint is ':29500'"},
      {{"--rdzv-conf=timeout=soon", "true"}, "timeout must be a number"},
      {{"--tee", "4", "true"}, "--tee is '4'"},
      {{"-r0:1,2", "true"}, "--redirects is '0:1,2'"},
      {{"--local-ranks-filter", "0,", "true"}, "--local-ranks-filter is"},
      {{"--log-dir", "/dev/null/logs", "true"}, "cannot write logs to /dev/null/logs"},
      {{"--shutdown-timeout", "nan", "true"}, "--shutdown-timeout is"},
      {{"--nnodes", "09:9", "--node-rank", "010", "true"}, "below --nnodes, which is 9"},
      {{"--bogus", "true"}, "--bogus"},
      {{"--nnodes", "1"}, "no program"},
      {{"--nproc-per-node", "2", "./not-here"}, "cannot run './not-here'"}};
  for (const auto& [flags, message] : cases) {
    process job(words{program("LOCKSTEP_RUN")} + flags);
    CHECK(job.finish() > 0);
    CHECK(lacks(job.errors(), {message}) == "");
    CHECK(occurrences(job.errors(), "\n") == 0);
  }
}

TEST_CASE("lines written in pieces come out whole and tagged") {
  const std::string script = "for i in $(seq 200); do printf a$RANK; printf b$RANK; echo c$RANK; done; printf end$RANK";
  process job(lockstep_run(3, words{"--tag", "all"} + shell(script)));
  CHECK(job.finish() == 0);
  const std::string output = job.output() + "\n";
  for (int r = 0; r < 3; ++r) {
    CHECK(occurrences(output, concat("[rank ", r, "] a", r, "b", r, "c", r, "\n")) == 200);
    CHECK(occurrences(output, concat("[rank ", r, "] end", r, "\n")) == 1);
  }
}

TEST_CASE("rank 0's stdout stays as it is, for programs to read") {
  process job(lockstep_run(2, shell("[ $RANK = 1 ] || echo '{}'; echo note >&2")));
  CHECK(job.finish() == 0);
  CHECK(job.output() == "{}");
  CHECK(lacks(job.errors(), {"[rank 0] note", "[rank 1] note"}) == "");
}

TEST_CASE("output with no newline is broken into lines of 1 MiB, and none is lost") {
  process job(lockstep_run(1, shell("head -c 2621440 /dev/zero | tr '\\0' x")));
  CHECK(job.finish() == 0);
  const std::string line(std::size_t{1} << 20U, 'x');
  CHECK((job.output() == concat(line, "\n", line, "\n", line.substr(line.size() / 2))));
}

TEST_CASE("output that cannot be written is named, and the job finishes but does not succeed") {
  const words talker = lockstep_run(2, words{"--max-restarts=1"} + shell("seq 50000; echo finished >&2"));
  process launched(shell("exec \"$@\" >/dev/full") + words{"sh"} + talker);
  CHECK(launched.finish() == 1);
  CHECK(occurrences(launched.errors(), "cannot write the ranks' output to stdout: No space left") == 1);
  CHECK(occurrences(launched.errors(), "finished") == 2);
  process limited(shell("ulimit -f 8; exec \"$@\"") + words{"sh"} + talker);
  CHECK(limited.finish() == 1);
  CHECK(lacks(limited.errors(), {"File too large"}) == "");
  for (const words& ranks : {words{}, words{"2"}, words{"2", "threads"}}) {
    process job(shell("exec \"$@\" >/dev/full") + words{"sh"} + scenario("prints") + ranks);
    CHECK(job.finish() == 1);
    CHECK(lacks(job.errors(), {"could not be written to stdout"}) == "");
  }
}

TEST_CASE("a reader that closes its pipe ends the job, which is not restarted") {
  process job(shell("\"$@\" | head -n 1") + words{"sh"} + lockstep_run(1, {"--max-restarts=5", "yes"}));
  CHECK(job.finish() == 0);
  CHECK(job.output() == "y");
  CHECK(job.errors() == "lockstep: rank 0 was killed by signal 13 (Broken pipe)");
}

TEST_CASE("a suspension during start-up does not count towards the deadline") {
  const free_port port;
  process second(scenario("sound"), by_hand(1, 2, port.number) + words{"LOCKSTEP_TIMEOUT=4"});
  REQUIRE(eventually([&] {
    const std::string threads = lockstep::detail::read_system_file(concat("/proc/", second.pid(), "/status"));
    return occurrences(threads, "Threads:\t1\n") == 0;
  }));
  second.signal(SIGSTOP);
  lockstep::detail::pause_for(4.1);
  second.signal(SIGCONT);
  lockstep::detail::pause_for(0.2);
  process first(scenario("sound"), by_hand(0, 2, port.number));
  REQUIRE_MESSAGE(second.finish() == 0, second.errors());
  CHECK(first.finish() == 0);
}

TEST_CASE("a job's name may be of any length") {
  CHECK(process(lockstep_run(2, words{"--rdzv-id", std::string(100'000, 'n')} + scenario("sound"))).finish() == 0);
}

TEST_CASE("signals are forwarded, and ranks get time to save their work") {
  const std::string script =
      "trap 'echo poked' USR1; trap 'echo saved; exit' TERM; echo up; while :; do sleep 0.05 & wait; done";
  process job(lockstep_run(2, shell(script)));
  REQUIRE(job.prints("up", 2));
  job.signal(SIGUSR1);
  REQUIRE(job.prints("poked", 2));
  job.signal(SIGTERM);
  CHECK(job.finish() == 128 + SIGTERM);
  CHECK(occurrences(job.output(), "saved") == 2);
}

TEST_CASE("a program that knows nothing of lockstep is ended when one copy fails, and the cause comes last") {
  process job(lockstep_run(2, shell("[ $RANK = 1 ] && exit 7; trap 'echo later >&2; exit' TERM; sleep 600 & wait")));
  CHECK(job.finish() == 7);
  const std::string errors = job.errors();
  CHECK(errors.substr(errors.rfind('\n') + 1) == "lockstep: the first cause was: rank 1 exited with status 7");
}

TEST_CASE("a signal that follows a failure does not hide its cause") {
  process job(lockstep_run(2, shell("[ $RANK = 1 ] && echo joined 1 $$ && exit 7; sleep 600 & wait")));
  REQUIRE(job.prints("joined"));
  const std::string entry = concat("/proc/", job.rank_pids(1).at(0));
  REQUIRE(eventually([&] { return ::access(entry.c_str(), F_OK) != 0; }));
  job.signal(SIGTERM);
  CHECK(job.finish() > 0);
  CHECK(lacks(job.errors(), {"rank 1 exited with status 7"}) == "");
}

TEST_CASE("the launcher heeds signals while nobody reads its output") {
  const lockstep::detail::fd_pair pipe = lockstep::detail::make_pipe();
  const std::string unread = concat("/proc/", ::getpid(), "/fd/", pipe.second.get());
  process job(shell(concat("exec \"$@\" >", unread, " 2>&1")) + words{"sh"} + lockstep_run(2, {"yes"}));
  REQUIRE(eventually([&] {
    pollfd room{pipe.second.get(), POLLOUT, 0};
    return ::poll(&room, 1, 0) == 0;
  }));
  job.signal(SIGTERM);
  CHECK(job.finish() == 128 + SIGTERM);
}

TEST_CASE("a rank that exits before it joins is named without waiting for the deadline") {
  process job(lockstep_run(3, shell("[ $RANK = 1 ] || exec \"$0\" sound") + words{program("SCENARIO")}));
  CHECK(job.finish() == 1);
  CHECK(lacks(job.errors(), {"rank 1 exited with status 0 before it joined"}) == "");
}

TEST_CASE("a job runs with its standard descriptors closed") {
  for (const words& command : {lockstep_run(2, scenario("sound")), scenario("sound") + words{"2"}}) {
    CHECK(process(shell("exec \"$@\" <&- >&- 2>&-") + words{"sh"} + command).finish() == 0);
  }
}

TEST_CASE("a status that one host's rank returns fails the job on the other host too") {
  const free_port port;
  process first(two_hosts(0, port.number, scenario("status")));
  process second(two_hosts(1, port.number, scenario("status")));
  CHECK(first.finish() == 3);
  CHECK(second.finish() == 1);
  CHECK(lacks(second.errors(), {"rank 1: returned status 3"}) == "");
}

TEST_CASE("a rank behind a wrapper script fails when the launcher is killed") {
  process job(lockstep_run(3, shell("\"$0\" forever; true") + words{program("SCENARIO")}));
  REQUIRE(job.prints("training", 3));
  job.signal(SIGKILL);
  const pid_t in_the_library = job.rank_pids(2).at(0);
  CHECK(eventually([&] { return state_of_process(in_the_library) == 'Z'; }));
  // Rank 1 never calls the library again, and no signal is tied to a grandchild.
  ::kill(job.rank_pids(1).at(0), SIGKILL);
}

TEST_CASE("a failed job is restarted, but no more often than asked") {
  process mended(lockstep_run(2, words{"--max-restarts", "2"} + scenario("throw-once")));
  process broken(lockstep_run(2, words{"--max-restarts", "2"} + scenario("throw")));
  CHECK(mended.finish() == 0);
  CHECK(occurrences(mended.errors(), "restarting") == 1);
  CHECK(occurrences(mended.output(), "done") == 2);
  CHECK(broken.finish() == 1);
  CHECK(occurrences(broken.errors(), "the loss is on fire") == 3);
}

TEST_CASE("two launchers make one job, and a CPU job on several hosts is told to use MPI") {
  const free_port port;
  process second(two_hosts(1, port.number, words{"--max-restarts=1"} + scenario("sound")));
  process first(two_hosts(0, port.number, words{"--max-restarts=1"} + scenario("sound")));
  for (process* host : {&first, &second}) {
    CHECK(host->finish() == 1);
    CHECK(occurrences(host->errors(), "mpi::connect") == 2);
  }
  CHECK(occurrences(second.output(), "joined 3 of 4, local 1 of 2") == 2);
}

TEST_CASE("ranks get cores of their own" * doctest::skip(lockstep::available_cores() < 2)) {
  const words report = shell("grep Cpus_allowed_list /proc/self/status | cut -f2");
  process job(lockstep_run(2, words{"--tag=none"} + report));
  CHECK(job.finish() == 0);
  const std::string output = job.output();
  std::multiset<int> used;
  for (const std::string_view list : lockstep::detail::split_text(output, '\n')) {
    for (const int cpu : lockstep::detail::parse_cpu_list(list)) used.insert(cpu);
  }
  CHECK(std::vector<int>(used.begin(), used.end()) == lockstep::detail::cpu_mask::allowed());
}

TEST_CASE("--no-bind leaves the ranks' masks alone, and tells them to do the same") {
  const words report = shell("echo $LOCKSTEP_NO_BIND $(grep Cpus_allowed_list /proc/self/status | cut -f2)");
  process job(lockstep_run(2, words{"--tag=none", "--no-bind"} + report));
  CHECK(job.finish() == 0);
  const std::string mask = lockstep::detail::format_cpu_list(lockstep::detail::cpu_mask::allowed());
  CHECK(job.output() == concat("1 ", mask, "\n1 ", mask));
}

TEST_CASE("the user's OMP_NUM_THREADS stands, with one warning if it oversubscribes") {
  process job(lockstep_run(2, scenario("sound")), {"OMP_NUM_THREADS=9000"});
  CHECK(job.finish() == 0);
  CHECK(lacks(job.errors(), {"9000 threads each"}) == "");
  CHECK(occurrences(job.errors(), "warning: OMP_NUM_THREADS is 9000") == 1);
}

TEST_CASE("ranks started by hand meet, in any order, however MASTER_ADDR spells this host") {
  for (const char* address : {"localhost", "127.0.0.1", "[::1]"}) {
    const free_port port;
    process second(words{program("SCENARIO"), "--local-rank=1", "sound"}, by_hand(1, 2, port.number, address));
    process first(scenario("sound"), by_hand(0, 2, port.number, address));
    CHECK(first.finish() == 0);
    CHECK(second.finish() == 0);
    CHECK(lacks(second.output(), {"joined 1 of 2, local 1 of 2", "done 1"}) == "");
  }
}

TEST_CASE("ranks meet by the variables that srun documents") {
  std::list<process> tasks;
  for (int rank = 0; rank < 3; ++rank) tasks.emplace_back(scenario("sound"), slurm_task(rank));
  for (process& task : tasks) CHECK(task.finish() == 0);
  CHECK(lacks(tasks.back().output(), {"joined 2 of 3, local 2 of 3", "done 2"}) == "");
}

TEST_CASE("sbatch without srun runs alone, and says so") {
  process job(scenario("sound"), {"SLURM_PROCID=0", "SLURM_NTASKS=4", "SLURM_JOB_ID=1"});
  CHECK(job.finish() == 0);
  CHECK(lacks(job.errors(), {"1 rank", "Slurm allocated 4 tasks", "srun"}) == "");
}

TEST_CASE("a job on one host holds no network socket, even while it waits for a rank") {
  const free_port port;
  process rank(scenario("sound"), by_hand(0, 2, port.number));
  const std::string folder = concat("/proc/", rank.pid());
  const auto sockets_listed_in = [&](const std::string& table) {
    const std::string listed = lockstep::detail::read_system_file(concat(folder, "/net/", table));
    int count = 0;
    for (int fd = 3; fd < 32; ++fd) {
      std::array<char, 64> target{};
      const bool open = ::readlink(concat(folder, "/fd/", fd).c_str(), target.data(), target.size() - 1) > 0;
      const std::string name = target.data();
      if (open && name.rfind("socket:[", 0) == 0)
        count += occurrences(listed, concat(" ", name.substr(8, name.size() - 9), " "));
    }
    return count;
  };
  REQUIRE(eventually([&] { return sockets_listed_in("unix") > 0; }));
  CHECK(sockets_listed_in("tcp") + sockets_listed_in("tcp6") == 0);
}

}  // namespace test
