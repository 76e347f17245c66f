// What befalls a long run: hosts that disagree, a job submitted twice, divergence and pre-emption.
#include <algorithm>

#include "workplace.hpp"

using namespace mlp_test;

namespace {

/// Starts three ranks. Rank 1 first runs these shell commands, which may change its arguments.
std::string with_odd_rank(const std::string& commands) {
  return R"("$LOCKSTEP_RUN" --nproc-per-node 3 sh -c 'echo $$ >rank-$RANK; if [ $RANK = 1 ]; then )" + commands +
         R"(; fi; exec "$@"' -)";
}

/// Runs `commands` once an endless run has printed a line, with its process in $job, and gives the run's outcome.
outcome during_a_run(const workplace& place, const std::string& flags, const std::string& prefix,
                     const std::string& commands) {
  std::filesystem::remove(place / "lines");
  return place.mlp(flags +
                       " --epochs 100000 >lines & job=$!; until [ -s lines ] || ! kill -0 $job; do sleep 0.02; done; " +
                       commands + "; wait $job; status=$?; cat lines; exit $status",
                   prefix);
}

}  // namespace

TEST_CASE_FIXTURE(workplace, "a rank with other images or other flags is named") {
  const auto check_named = [&](const std::string& commands, const std::string& what) {
    const outcome run = mlp("", with_odd_rank(commands));
    CAPTURE(run.err);
    CHECK(run.status == 1);
    CHECK(run.mentions(what) == 1);
    CHECK(run.mentions("rank 1") >= 1);
    CHECK(run.out.empty());
  };
  const std::string other_data = R"(set -- "$@" --data copy)";
  shell("cp -r data copy");
  train("--max-steps 1", with_odd_rank(other_data + " --accumulate 2"));
  for (const std::string mode : {"--shard-weights", "--pipeline-stages 3"}) {
    train("--max-steps 1 --hidden 8,8 " + mode, with_odd_rank(other_data + " --accumulate 2 --save elsewhere"));
  }
  shell("printf x | dd of=copy/train-images-idx3-ubyte bs=1 seek=70000 conv=notrunc");
  check_named(other_data, "the training images");
  check_named(R"(set -- "$@" --lr 0.0011)", "--lr");
  check_named(R"(set -- "$@" --hidden 512,255)", "--hidden");
  check_named(R"(set -- "$@" --checkpoint state)", "--checkpoint");
  check_named(
      R"(export LD_PRELOAD="$DISK_FAULTS" DISK_FAULT=no-data-sets; set -- "$MLP" --device cpu --json --batch-size 37)",
      "generated, as Fashion-MNIST is missing");
}

TEST_CASE_FIXTURE(workplace, "a second job on a checkpoint folder is refused before it trains") {
  const outcome first = during_a_run(
      *this, "--checkpoint state", "",
      R"("$MLP" --device cpu --json --data data --checkpoint state >second 2>why; echo $? >>second; kill $job)");
  CHECK(first.status == 143);
  CHECK(test::read_file(*this / "second") == "1\n");
  CHECK_MESSAGE(test::read_file(*this / "why").find("another job") != std::string::npos,
                test::read_file(*this / "why"));
}

TEST_CASE_FIXTURE(workplace, "the last checkpoints stay, and a damaged one gives way to the one before") {
  const auto saves = [&] {
    std::string names;
    for (const std::string& name : test::names_in(*this / "state"))
      names += name.rfind("save-", 0) == 0 ? name + " " : "";
    return names;
  };
  const std::string recipe = "--optimizer sgd --checkpoint state --checkpoint-every 1 ";
  train(recipe + "--max-steps 3");
  CHECK(saves() == "save-2 save-3 ");
  const weights right = train(recipe + "--max-steps 5 --keep-checkpoints 3");
  CHECK(saves() == "save-3 save-4 save-5 ");
  CHECK(same_bits(train(recipe + "--max-steps 5", "truncate -s 999 state/save-5/shared.safetensors;"), right));
  CHECK(test::read_file(*this / "stderr").find("resumed from state after step 4") != std::string::npos);
}

TEST_CASE_FIXTURE(workplace, "a run that diverges fails, saves no weights, and leaves a finite checkpoint") {
  const std::string wild = "--optimizer sgd --lr 1e30 --save lost" + on(2);
  for (const char* more :
       {"", "--max-steps 1", "--precision fp16 --epochs 20", "--checkpoint state --checkpoint-every 1"}) {
    const outcome run = mlp(wild + more);
    CAPTURE(run.err);
    CHECK(run.status == 1);
    CHECK(run.mentions("diverged") == 1);
    CHECK_FALSE(std::filesystem::exists(*this / "lost"));
  }
  const weights kept = weights_in("state/save-1/shared.safetensors");
  CHECK(std::all_of(kept.begin(), kept.end(), [](float value) { return std::isfinite(value); }));
  CHECK(mlp(wild + "--checkpoint state").mentions("resumed from state after step 1") == 1);
}

TEST_CASE_FIXTURE(workplace, "SIGTERM saves at the next step, and the resumed run ends as an undisturbed one does") {
  struct way {
    std::string flags;
    std::string prefix;
    std::string target;
  };
  for (const way& each : {way{on(1), "", "$job"}, way{on(2) + "--shard-optimizer --checkpoint-every 2", "", "$job"},
                          way{on(2) + "--threads", "", "$job"}, way{"", with_odd_rank(":"), "$job"},
                          way{"", with_odd_rank(":"), "$(cat rank-1)"}}) {
    CAPTURE(each.flags + each.prefix + each.target);
    shell("rm -rf state");
    const outcome stopped = during_a_run(*this, "--reproducible --checkpoint state --save early " + each.flags,
                                         each.prefix, "kill -TERM " + each.target);
    REQUIRE_MESSAGE(stopped.status == 143, stopped.err);
    const auto steps = stopped.lines().back().at("steps").get<std::uint64_t>();
    CHECK(stopped.mentions("stopped by SIGTERM: saved step " + std::to_string(steps) + " in state") == 1);
    CHECK_FALSE(std::filesystem::exists(*this / "early"));
    const std::string rest = "--reproducible --epochs 100000 --max-steps " + std::to_string(steps + 1);
    const weights resumed = train(rest + " --checkpoint state");
    CHECK(test::read_file(*this / "stderr").find("after step " + std::to_string(steps) + ",") != std::string::npos);
    CHECK(same_bits(resumed, train(rest)));
  }
}

TEST_CASE_FIXTURE(workplace, "SIGTERM to one rank stops all shards or all stages at one step, which they save") {
  for (const std::string mode : {"--shard-weights", "--pipeline-stages 3"}) {
    CAPTURE(mode);
    shell("rm -rf state");
    const std::string recipe = "--hidden 8,8 --epochs 100000 " + mode;
    const outcome stopped =
        during_a_run(*this, recipe + " --checkpoint state", with_odd_rank(":"), "kill -TERM $(cat rank-1)");
    REQUIRE_MESSAGE(stopped.status == 143, stopped.err);
    const std::string rest =
        recipe + on(3) + "--max-steps " + std::to_string(stopped.lines().back().at("steps").get<std::uint64_t>() + 1);
    CHECK(same_bits(train(rest + " --checkpoint state"), train(rest)));
  }
}
