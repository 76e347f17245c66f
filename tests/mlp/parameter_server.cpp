// The parameter-server program, against mlp.
#include "workplace.hpp"

using namespace mlp_test;

namespace {

/// As a prefix, it has the workplace run parameter-server instead.
const std::string as_server = R"(MLP="$PARAMETER_SERVER";)";

}  // namespace

TEST_CASE_FIXTURE(workplace, "parameter-server gives mlp's weights and figures") {
  const std::string model = "--hidden 9,7 --seed 3 ";
  const weights start = train(model + "--max-steps 0");
  const auto last_line = [&] { return outcome{0, test::read_file(*this / "stdout"), ""}.lines().back(); };
  for (const auto& [ranks, flags] :
       {std::pair{2, "--optimizer sgd --lr 0.05"}, std::pair{4, "--batch-size 2 --threads"},
        std::pair{3, "--optimizer sgd --lr 0.5 --clip-norm 0.1 --accumulate 3"}}) {
    const std::string recipe = model + "--max-steps 4 " + flags;
    CAPTURE(recipe);
    const weights right = train(recipe);
    const nlohmann::json right_line = last_line();
    CHECK(distance(train(recipe + on(ranks), as_server), right) < 1e-3 * distance(start, right));
    const nlohmann::json line = last_line();
    CHECK(line.at("world_size") == ranks);
    for (const char* figure : {"epoch", "steps", "train_loss", "valid_loss", "valid_samples", "accuracy"})
      CHECK(line.at(figure).get<double>() == doctest::Approx(right_line.at(figure).get<double>()).epsilon(1e-4));
  }
}

TEST_CASE_FIXTURE(workplace, "parameter-server resumes on other ranks, and shares its checkpoints with mlp") {
  const std::string recipe = "--hidden 9,7 --max-steps ";
  const weights start = train(recipe + "0");
  const weights right = train(recipe + "8");
  train(recipe + "2 --checkpoint state");
  train(recipe + "4 --checkpoint state" + on(2), as_server);
  train(recipe + "6 --checkpoint state" + on(4), as_server);
  CHECK(test::read_file(*this / "stderr").find("after step 4, saved at world size 2") != std::string::npos);
  CHECK(distance(train(recipe + "8 --checkpoint state"), right) < 1e-3 * distance(start, right));
  CHECK(test::read_file(*this / "stderr").find("after step 6, saved at world size 4") != std::string::npos);
}

TEST_CASE_FIXTURE(workplace, "SIGTERM to the server alone saves a step, from which the run resumes") {
  const std::string recipe = "--hidden 9,7 --epochs 100000" + on(3);
  const outcome stopped =
      mlp(recipe +
              "--checkpoint state >lines & job=$!; until [ -s lines ] || ! kill -0 $job; do sleep 0.02; done; "
              "kill -TERM $(cat rank-0); wait $job; status=$?; cat lines; exit $status",
          as_server + R"("$LOCKSTEP_RUN" --nproc-per-node 3 sh -c 'echo $$ >rank-$RANK; exec "$@"' -)");
  REQUIRE_MESSAGE(stopped.status == 143, stopped.err);
  const std::string rest =
      recipe + "--max-steps " + std::to_string(stopped.lines().back().at("steps").get<std::uint64_t>() + 1);
  const weights resumed = train(rest + " --checkpoint state", as_server);
  CHECK(test::read_file(*this / "stderr").find("resumed from state") != std::string::npos);
  CHECK(same_bits(resumed, train(rest, as_server)));
}

TEST_CASE_FIXTURE(workplace, "parameter-server names one rank, a GPU, a bad file and divergence") {
  train("--hidden 9,10 --max-steps 0");
  for (const auto& [flags, cause] :
       {std::pair{on(1), "at least 2 ranks"}, std::pair{on(2) + "--device cuda", "CPUs only"},
        std::pair{on(3) + "--init weights", "give --hidden the file's widths"},
        std::pair{on(3) + "--checkpoint data/t10k-labels-idx1-ubyte", "Not a directory"},
        std::pair{on(3) + "--optimizer sgd --lr 1e30 --max-steps 1", "training diverged"},
        std::pair{on(3) + "--optimizer sgd --lr 1e30", "training diverged"}}) {
    const outcome run = mlp("--hidden 9 --save lost" + flags, as_server);
    CAPTURE(run.err);
    CHECK(run.status == 1);
    CHECK(run.mentions(cause) == 1);
    CHECK_FALSE(std::filesystem::exists(*this / "lost"));
  }
}
