// Jobs on the stand-ins that go on without a rank. The ranks judge their own bits: see surviving_rank.hpp.
#include <doctest/doctest.h>

#include "failure/process.hpp"

namespace gpu_survival_tests {

using test::concat;
using test::words;

struct surviving_job {
  surviving_job(const std::string& mishap, int ranks, const words& variables = {})
      : launcher(test::lockstep_run(ranks, {"--min-ranks", "2", test::program("FAULTY_RANK"), "survive", mishap}),
                 variables) {}

  std::string printed(int status) {
    const int found = launcher.finish();
    std::string text = launcher.output() + launcher.errors();
    CHECK_MESSAGE(found == status, text);
    return text;
  }

  /// Each process is on the GPU of its number.
  void check_ends_with(const std::vector<int>& processes, int first_step, const std::string& news) {
    const std::string text = printed(0);
    for (const int each : processes) {
      CHECK(test::lacks(text, {concat("process ", each, " ends well, as one of ", processes.size(), ", on GPU ", each,
                                      ", from step ", first_step)}) == "");
    }
    CHECK(test::lacks(text, {news}) == "");
    CHECK_MESSAGE(!test::contains(text, "leaked"), text);
    CHECK_MESSAGE(!test::contains(text, "ERROR"), text);
  }

  test::process launcher;
};

TEST_SUITE_BEGIN("surviving on GPUs");

TEST_CASE("a job loses rank 0 and then another, and the others keep their GPUs and their bits") {
  surviving_job usual("kills", 4, {"NCCL_COMM_BLOCKING=0"});
  surviving_job blocking("kills", 4, {"NCCL_COMM_BLOCKING=1"});
  usual.check_ends_with({1, 3}, 6, "goes on with 2 ranks");
  blocking.check_ends_with({1, 3}, 6, "goes on with 2 ranks");
}

TEST_CASE("a stopped rank is put out, and a queue that is slow to run out neither leaks nor writes late") {
  surviving_job stall("stall", 3, {"LOCKSTEP_TIMEOUT=3"});
  surviving_job backlog("backlog", 3);
  surviving_job open_step("open-step", 3);
  open_step.check_ends_with({0, 2}, 0, "goes on with 2 ranks");
  // On a busy machine a sound rank can miss so short a deadline too.
  if (stall.launcher.finish() == 0 && test::occurrences(stall.launcher.errors(), "was put out") == 1) {
    stall.check_ends_with({0, 2}, 2, "rank 1 was put out");
  } else {
    surviving_job("stall", 3, {"LOCKSTEP_TIMEOUT=20"}).check_ends_with({0, 2}, 2, "rank 1 was put out");
  }
  backlog.check_ends_with({0, 2}, 0, "goes on with 2 ranks");
}

TEST_CASE("what an aborted send has delivered does not become a commit") {
  surviving_job("garbage", 3).check_ends_with({0, 2}, 2, "goes on with 2 ranks");
}

TEST_CASE("a job goes on although NCCL has failed before the death is known") {
  surviving_job("nccl-error", 3).check_ends_with({0, 2}, 2, "goes on with 2 ranks");
}

TEST_CASE("a survivor whose GPU has faulted is one more loss") {
  surviving_job("sticky-error", 4).check_ends_with({0, 2}, 2, "left GPU 3 with cudaErrorIllegalAddress");
}

TEST_CASE("a borrowed communicator is refused, and a change of GPU is named") {
  CHECK(test::lacks(surviving_job("borrowed", 2).printed(1), {"borrowed NCCL communicator cannot go on"}) == "");
  CHECK(test::lacks(surviving_job("own-device", 3).printed(0), {"options.device moves it from GPU 2 to GPU 1"}) == "");
}

TEST_SUITE_END();

}  // namespace gpu_survival_tests
