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

TEST_CASE_FIXTURE(workplace, "five ranks lose rank 0 and then another, and end with an undisturbed run's bits") {
  const std::string recipe = "--reproducible --shard-optimizer --hidden 16 --epochs 8 --commit-every 2";
  const outcome whole = mlp(recipe + " --save whole");
  CHECK(whole.mentions("--commit-every has no effect") == 1);
  // Each rank 0 dies as it prints an epoch's line, and the next prints that line from the last commit.
  const std::string launcher =
      "LD_PRELOAD=\"$DISK_FAULTS\" DISK_FAULT=kill-at-line DISK_FAULT_AT=3 \"$LOCKSTEP_RUN\" --nproc-per-node 5 "
      "--min-ranks 3";
  const outcome struck = mlp(recipe + " --save struck", launcher);
  REQUIRE_MESSAGE(struck.status == 0, struck.err);
  CHECK(same_bits(weights_in("struck"), weights_in("whole")));
  CHECK(struck.mentions("rank 0 was killed") == 2);
  CHECK(struck.mentions("resumed from memory") == 2);
  const auto lines = struck.lines();
  REQUIRE(lines.size() == 8);
  CHECK(lines.back()["world_size"] == 3);
  for (std::size_t epoch = 0; epoch < lines.size(); ++epoch) {
    CHECK(lines[epoch]["train_loss"].get<double>() ==
          doctest::Approx(whole.lines()[epoch]["train_loss"].get<double>()).epsilon(1e-9));
  }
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
