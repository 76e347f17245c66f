#include "workplace.hpp"

using namespace mlp_test;

namespace {

std::string disk_fault(const std::string& kind, int rank, int call) {
  return "LD_PRELOAD=\"$DISK_FAULTS\" DISK_FAULT=" + kind + " DISK_FAULT_RANK=" + std::to_string(rank) +
         " DISK_FAULT_AT=" + std::to_string(call);
}

}  // namespace

TEST_CASE_FIXTURE(workplace, "a job whose rank is killed is restarted, and ends with an undisturbed job's weights") {
  const std::string recipe = "--max-steps 5 --shard-optimizer";
  const weights right = train(recipe + on(2));
  const std::string launcher = disk_fault("kill", 1, 7) + " \"$LOCKSTEP_RUN\" --nproc-per-node 2 --max-restarts 1";
  CHECK(same_bits(train(recipe + " --checkpoint state --checkpoint-every 1", launcher), right));
  CHECK(test::read_file(*this / "stderr").find("resumed from state after step 2") != std::string::npos);
}

TEST_CASE_FIXTURE(workplace, "a kill or a full disk at any point of a save leaves a checkpoint that resumes") {
  const std::string recipe = "--optimizer sgd --checkpoint state --keep-checkpoints 1 ";
  const weights before = train(recipe + "--max-steps 1");
  std::filesystem::rename(*this / "state", *this / "first");
  const weights after = train(recipe + "--max-steps 2");
  for (const std::string kind : {"kill", "full"}) {
    std::string survivors;
    for (int call = 1; call < 40; ++call) {
      CAPTURE(call);
      const outcome struck =
          mlp(recipe + "--max-steps 2", "rm -r state; cp -r first state; " + disk_fault(kind, 0, call));
      if (struck.status == 0) break;
      CHECK(struck.mentions("No space left on device") == (kind == "full" ? 1 : 0));
      const weights found = train(recipe + "--max-steps 1");
      survivors += same_bits(found, before) ? "old " : (same_bits(found, after) ? "new " : "other ");
    }
    // At least nine calls write the files and commit them; the rest flush the commit and remove the old save.
    CAPTURE(survivors);
    CHECK(survivors.find("other") == std::string::npos);
    CHECK(survivors.find("new") == survivors.rfind("old") + 4);
    CHECK(survivors.find("new") >= 9 * 4);
  }
}

TEST_CASE_FIXTURE(workplace, "--save leaves the old file, and no other, when it is killed or runs out of room") {
  std::filesystem::create_directory(*this / "out");
  test::write_file(*this / "out/weights", "old");
  for (const std::string& fault :
       {disk_fault("kill", 0, 1), disk_fault("full", 0, 1), disk_fault("full", 0, 2), std::string("ulimit -f 2000;")}) {
    CAPTURE(fault);
    CHECK(mlp("--max-steps 0 --save out/weights", fault).status != 0);
    CHECK(test::read_file(*this / "out/weights") == "old");
    CHECK(test::names_in(*this / "out") == std::set<std::string>{"weights"});
  }
}
