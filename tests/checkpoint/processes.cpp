// Real processes that save: killed, limited, started twice, and read from meanwhile.
#include <sys/resource.h>

#include <filesystem>
#include <list>
#include <random>

#include "failure/process.hpp"
#include "support.hpp"

namespace checkpoint_test {
namespace {

constexpr int for_ever = 1'000'000;

/// `setting` is run first, in each rank's shell. `wrapper` is a command that runs the rank.
struct counter_job {
  counter_job(int size, const std::string& folder, const std::string& mode, int steps, const std::string& setting = ":",
              const std::string& wrapper = "") {
    const test::words command{"/bin/sh",
                              "-c",
                              setting + "; exec " + wrapper + " \"$@\"",
                              "sh",
                              test::program("COUNTER"),
                              folder,
                              mode,
                              std::to_string(steps)};
    for (int rank = 0; rank < size; ++rank) ranks.emplace_back(command, test::by_hand(rank, size, port.number));
  }

  /// Rank 0's status.
  int finish() {
    for (test::process& rank : ranks) CHECK(rank.finish() != test::process::hung);
    return ranks.front().finish();
  }

  /// The number that rank 0 has last printed after these words.
  int last(const std::string& what) const {
    const std::string text = ranks.front().output();
    const std::size_t at = text.rfind(what + " ");
    return at == std::string::npos ? -1 : std::stoi(text.substr(at + what.size()));
  }

  std::string errors() const { return ranks.front().errors(); }

  test::free_port port;
  std::list<test::process> ranks;
};

}  // namespace

TEST_CASE("a kill at any moment of a save, in the background too, loses nothing that was on disk") {
  const test::scratch_folder folder;
  const char* const asked = std::getenv("CHECKPOINT_KILLS");
  std::mt19937 random(3);
  int on_disk = 0;
  for (int round = 0; round < (asked != nullptr ? std::stoi(asked) : 12); ++round) {
    counter_job job(1 + round % 3, folder.path(), round % 2 == 0 ? "save" : "async", for_ever);
    REQUIRE_MESSAGE(job.ranks.front().prints("resumed"), job.errors());
    CHECK(job.last("resumed") >= on_disk);
    lockstep::detail::pause_for(static_cast<double>(random() % 60) / 1000);
    std::next(job.ranks.begin(), static_cast<std::ptrdiff_t>(random() % job.ranks.size()))->signal(SIGKILL);
    CHECK(job.finish() != 0);
    CHECK_MESSAGE(!test::contains(job.errors(), "damaged"), job.errors());
    on_disk = std::max(job.last("resumed"), job.last("on disk"));
    CHECK(saves_in(folder.path()).size() <= 4);
  }
  counter_job last(2, folder.path(), "async", 2);
  CHECK(last.finish() == 0);
  CHECK(last.last("resumed") >= on_disk);
  CHECK(saves_in(folder.path()).size() == 2);
}

TEST_CASE("beside a job that saves, a second is refused and others load; its lock dies with it, not with its child") {
  const test::scratch_folder folder;
  counter_job first(1, folder.path(), "fork", for_ever);
  REQUIRE(first.ranks.front().prints("on disk"));
  const pid_t child = first.last("child");
  REQUIRE(child > 1);
  counter_job second(2, folder.path(), "save", 1);
  CHECK(second.finish() == 1);
  check_says(second.errors(), "another job (process " + std::to_string(first.ranks.front().pid()));
  counter_job reader(2, folder.path(), "load", 30);
  CHECK(reader.finish() == 0);
  CHECK(reader.errors() == "");
  first.ranks.front().signal(SIGKILL);
  first.finish();
  CHECK(test::state_of_process(child) != 'Z');
  counter_job third(2, folder.path(), "save", 1);
  CHECK_MESSAGE(third.finish() == 0, third.errors());
  ::kill(child, SIGKILL);
}

TEST_CASE("a limit on the size of files is named, before training or in a save") {
  const test::scratch_folder folder;
  counter_job early(1, folder.path(), "save", 1, "ulimit -f 8");
  CHECK(early.finish() == 1);
  check_says(early.errors(), "raise the limit with ulimit -f");
  CHECK(early.last("resumed") == -1);

  run(1, [&](auto& world, std::size_t) {
    floats w(100'000);
    lockstep::checkpoint state(world, folder.path());
    state.add({"w", w});
    rlimit before{};
    ::getrlimit(RLIMIT_FSIZE, &before);
    const rlimit low{100'000, before.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &low);
    const std::string message = test::message_of([&] { state.save(); });
    ::setrlimit(RLIMIT_FSIZE, &before);
    check_says(message, "shared.safetensors: File too large");
  });
}

bool succeeds(const std::string& command) { return test::process({"/bin/sh", "-c", command}).finish() == 0; }

/// Permissions bind root only without this capability.
std::string without_privilege() { return ::geteuid() == 0 ? "setpriv --bounding-set -dac_override" : ""; }

TEST_CASE("a read-only folder is named before training, and loads" *
          doctest::skip(!succeeds(without_privilege() + " true"))) {
  const test::scratch_folder folder;
  CHECK(counter_job(1, folder.path(), "save", 1).finish() == 0);
  const std::string wrapper = without_privilege();
  std::filesystem::permissions(folder.path(), std::filesystem::perms(0555));
  counter_job writer(2, folder.path(), "save", 1, ":", wrapper);
  CHECK(writer.finish() == 1);
  check_says(writer.errors(), "cannot write in the folder " + folder.path() + ": Permission denied");
  CHECK(writer.last("resumed") == -1);
  counter_job reader(2, folder.path(), "load", 1, ":", wrapper);
  CHECK(reader.finish() == 0);
  CHECK(reader.last("resumed") == 1);
  std::filesystem::permissions(folder.path(), std::filesystem::perms(0700));
}

TEST_CASE("on a disk with room for two and a half saves, leftovers and then older saves make way" *
          doctest::skip(!succeeds("unshare -rm mount -t tmpfs none /dev/shm"))) {
  const test::scratch_folder folder;
  // A save of one rank takes 48 KiB there. The second job finds the disk filled by a save that was never committed.
  const std::string script =
      "mount -t tmpfs -o size=124k none \"$1\" && \"$0\" \"$1\" save 1 && mkdir \"$1/save-2\" && "
      "! cat /dev/zero >\"$1/save-2/shared.safetensors\" && \"$0\" \"$1\" save 4 && \"$0\" \"$1\" load 1";
  test::process jobs({"/usr/bin/env", "unshare", "-rm", "sh", "-c", script, test::program("COUNTER"), folder.path()});
  const int status = jobs.finish();
  CHECK_MESSAGE(status == 0, jobs.errors());
  check_says(jobs.output(), "resumed 5");
  CHECK(test::occurrences(jobs.errors(), "is nearly full") == 1);
}

TEST_CASE("a job with almost as many ranks as descriptors saves and loads") {
  const test::scratch_folder folder;
  const char* const asked = std::getenv("CHECKPOINT_RANKS");
  const int ranks = asked != nullptr ? std::stoi(asked) : 30;
  for (const int resumed : {0, 1}) {
    counter_job job(ranks, folder.path(), "save", 1, "ulimit -n " + std::to_string(ranks + 24));
    CHECK_MESSAGE(job.finish() == 0, job.errors());
    CHECK(job.last("resumed") == resumed);
  }
}

}  // namespace checkpoint_test
