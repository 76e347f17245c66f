// Full sharding and pipelines, against one rank that holds the whole model.
#include <array>

#include "mlp/architecture.hpp"
#include "workplace.hpp"

using namespace mlp_test;

namespace {

constexpr const char* narrow = " --hidden 13,7,9 ";

/// Each way must end with the weights and the figures of one rank.
void check_ways(const workplace& place, const std::string& recipe, const std::vector<std::string>& ways,
                double tolerance) {
  const weights start = place.train(narrow + recipe + " --max-steps 0");
  const weights right = place.train(narrow + recipe);
  const nlohmann::json line = outcome{0, test::read_file(place / "stdout"), ""}.lines().back();
  const std::string flags = narrow + recipe + " --save other ";
  for (const std::string& way : ways) {
    CAPTURE(recipe + way);
    const outcome run = place.mlp(flags + way);
    REQUIRE_MESSAGE(run.status == 0, run.err);
    CHECK_MESSAGE(run.mentions("warning: the") + run.mentions("sampler") == 0, run.err);
    CHECK(distance(place.weights_in("other"), right) < tolerance * distance(start, right));
    for (const char* figure : {"train_loss", "valid_loss", "valid_samples", "accuracy"}) {
      CHECK(run.lines().back().at(figure).get<double>() ==
            doctest::Approx(line.at(figure).get<double>()).epsilon(tolerance));
    }
  }
}

}  // namespace

TEST_CASE("stages are balanced by their work, and each has a layer") {
  const auto ends = [](const std::vector<std::uint64_t>& hidden, std::size_t count) {
    std::string text;
    for (const mlp::range stage : mlp::architecture(hidden).stages(count)) text += std::to_string(stage.end) + " ";
    return text;
  };
  CHECK(ends(std::vector<std::uint64_t>(8, 2048), 2) == "4 9 ");
  CHECK(ends({512, 256}, 2) == "1 3 ");
  CHECK(ends({1, 1, 1000, 1000}, 5) == "1 2 3 4 5 ");
  CHECK(ends({512, 256}, 1) == "3 ");
  // By their weights alone, the first layer would stand by itself.
  CHECK(ends({100, 100, 620}, 2) == "2 4 ");
}

TEST_CASE_FIXTURE(workplace, "full sharding and pipelines give one rank's weights and figures") {
  write_split("t10k", 513);  // two ranks then have different numbers of chunks
  const std::string sgd = "--optimizer sgd --lr 0.05 --max-steps 4 ";
  check_ways(
      *this, sgd,
      {"--shard-weights", on(2) + "--shard-weights", on(3) + "--shard-weights --threads --accumulate 3",
       "--pipeline-stages 1", on(4) + "--pipeline-stages 4", on(4) + "--pipeline-stages 2 --threads --accumulate 2"},
      1e-4);
  check_ways(*this, sgd + "--batch-size 2 --accumulate 2",
             {on(5) + "--shard-weights", on(6) + "--shard-weights --shard-group 2", on(6) + "--pipeline-stages 2"},
             1e-4);
  check_ways(*this, "--max-steps 4 --clip-norm 0.1",
             {on(4) + "--shard-weights --shard-group 2 --accumulate 2",
              on(6) + "--pipeline-stages 3 --micro-batches 5 --shard-optimizer"},
             1e-3);
  for (const char* precision : {"bf16", "fp16"}) {
    check_ways(*this, sgd + "--precision " + precision, {on(2) + "--shard-weights", on(2) + "--pipeline-stages 2"},
               2e-2);
  }
}

TEST_CASE_FIXTURE(workplace, "every mode starts from the same bits, drawn or read, and skips a step that overflows") {
  const std::string at_start = std::string(narrow) + "--max-steps 0";
  const weights other = train(at_start + " --seed 7");
  std::filesystem::rename(*this / "weights", *this / "start");
  const weights drawn = train(at_start);
  for (const std::string& way : {on(3) + "--shard-weights", on(4) + "--pipeline-stages 2"}) {
    CAPTURE(way);
    CHECK(same_bits(train(at_start + way), drawn));
    CHECK(same_bits(train(at_start + way + " --init start"), other));
    const std::string wild = narrow + way + " --optimizer sgd --lr 1e6 --precision fp16 ";
    CHECK(same_bits(train(wild + "--max-steps 1"), train(wild + "--max-steps 3")));
  }
}

TEST_CASE_FIXTURE(workplace, "a checkpoint of each mode resumes in each other, on another number of ranks") {
  const std::array<std::array<std::string, 2>, 4> modes{{
      {on(2), on(1)},
      {on(3) + "--shard-optimizer", on(2) + "--shard-optimizer"},
      {on(4) + "--shard-weights --shard-group 2", on(3) + "--shard-weights"},
      {on(3) + "--pipeline-stages 3", on(4) + "--pipeline-stages 2 --shard-optimizer"},
  }};
  const std::string recipe = std::string(narrow) + "--max-steps 4 ";
  const weights start = train(recipe + "--max-steps 0");
  const weights right = train(recipe);
  for (const auto& saving : modes) {
    shell("rm -rf saved");
    train(recipe + saving[0] + " --checkpoint saved --checkpoint-every 1 --max-steps 2");
    for (const auto& resuming : modes) {
      CAPTURE(saving[0] + " to" + resuming[1]);
      const weights resumed = train(recipe + resuming[1] + " --checkpoint state", "rm -rf state; cp -r saved state;");
      CHECK(test::read_file(*this / "stderr").find("resumed from state after step 2") != std::string::npos);
      CHECK(distance(resumed, right) < 1e-3 * distance(start, right));
    }
  }
}

TEST_CASE_FIXTURE(workplace, "in every mode, weights that are not finite are neither read nor saved") {
  train(std::string(narrow) + "--max-steps 0");
  std::string file = test::read_file(*this / "weights");
  test::write_file(*this / "spoilt", file.replace(file.size() - 4, 4, 4, '\xff'));
  for (const std::string& way : {on(3) + "--shard-weights", on(2) + "--pipeline-stages 2"}) {
    CAPTURE(way);
    const outcome read = mlp(narrow + way + " --init spoilt");
    CHECK(read.status == 1);
    CHECK_MESSAGE(read.mentions("holds NaN or infinity") == 1, read.err);
    for (const char* steps : {"1", "3"}) {
      const outcome wild = mlp(narrow + way + " --optimizer sgd --lr 1e30 --save lost --max-steps " + steps);
      CHECK(wild.status == 1);
      CHECK_MESSAGE(wild.mentions("diverged") == 1, wild.err);
      CHECK_FALSE(std::filesystem::exists(*this / "lost"));
    }
  }
}

TEST_CASE_FIXTURE(workplace, "the default number of ranks is a multiple of the stages") {
  const outcome run =
      shell(std::string("\"$MLP\" --device cpu --json --data data --max-steps 1 --batch-size 8 --pipeline-stages 3") +
            narrow);
  REQUIRE_MESSAGE(run.status == 0, run.err);
  CHECK(run.lines().back().at("world_size") == 3);
}

TEST_CASE_FIXTURE(workplace, "weights of a deeper model are refused, though its first layers fit") {
  train("--hidden '16, 10, 10' --max-steps 0");
  const outcome run = mlp("--hidden 16,10 --init weights --max-steps 0");
  CHECK(run.status == 1);
  CHECK_MESSAGE(run.mentions("has \"fc4.weight\", and this model has no such layer") == 1, run.err);
}
