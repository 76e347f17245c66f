#include "workplace.hpp"

using namespace mlp_test;

TEST_CASE_FIXTURE(workplace, "the mlp learns, and prints a JSON line for each epoch and for a stop within one") {
  const outcome run = mlp(on(3) + "--max-steps 14");
  const auto lines = run.lines();
  REQUIRE_MESSAGE(lines.size() == 5, run.err);
  for (std::size_t epoch = 1; epoch <= 5; ++epoch) {
    CHECK(lines[epoch - 1].at("epoch") == epoch);
    CHECK(lines[epoch - 1].at("steps") == std::min<std::size_t>(3 * epoch, 14));
    CHECK(lines[epoch - 1].at("world_size") == 3);
    CHECK(lines[epoch - 1].at("valid_samples") == 11);
    CHECK(lines[epoch - 1].at("seconds") > 0);
  }
  CHECK(lines[0].at("train_loss") > 2);
  CHECK(lines[4].at("train_loss") < 1);
  CHECK(lines[4].at("accuracy") > 0.8);
  const auto alone = mlp("--max-steps 14").lines();
  for (const char* figure : {"train_loss", "valid_loss", "accuracy"}) {
    CHECK(lines[4].at(figure).get<double>() == doctest::Approx(alone.at(4).at(figure).get<double>()).epsilon(1e-3));
  }
}

TEST_CASE_FIXTURE(workplace, "ranks, threads, micro-batches and shards all give one rank's weights") {
  const weights start = train("--max-steps 0");
  const auto check_all = [&](const std::string& recipe, const std::vector<std::string>& ways, double tolerance) {
    const weights right = train(recipe);
    for (const std::string& way : ways) {
      CAPTURE(recipe + way);
      CHECK(distance(train(recipe + way), right) < tolerance * distance(start, right));
    }
  };
  const std::string sgd = "--optimizer sgd --lr 0.05 --max-steps 4 ";
  check_all(sgd, {on(2), on(3) + "--threads", on(5), on(2) + "--accumulate 3", on(3) + "--reproducible"}, 1e-4);
  check_all(sgd + "--batch-size 2", {on(3), on(5) + "--accumulate 4 --shard-optimizer", on(4) + "--reproducible"},
            1e-4);
  check_all("--max-steps 4 --clip-norm 0.1", {on(3) + "--shard-optimizer --accumulate 2 --threads"}, 1e-3);
}

TEST_CASE_FIXTURE(workplace, "one step of SGD moves the weights by the rate times the clipped norm") {
  const weights start = train("--max-steps 0");
  for (const char* flags : {"", "--shard-optimizer --precision fp16", "--reproducible --precision bf16"}) {
    const weights moved = train(on(2) + "--optimizer sgd --lr 2 --max-steps 1 --clip-norm 0.125 " + flags);
    CHECK(distance(start, moved) == doctest::Approx(0.25).epsilon(1e-4));
  }
}

TEST_CASE_FIXTURE(workplace, "half precisions come near fp32's step, and fp16 skips a step that overflows") {
  const weights start = train("--max-steps 0");
  const std::string recipe = "--optimizer sgd --lr 0.05 --max-steps 1 --accumulate 2" + on(2);
  const weights right = train(recipe);
  const auto error_of = [&](const char* flag) {
    return distance(train(recipe + flag), right) / distance(start, right);
  };
  const double fp16 = error_of("--precision fp16");
  const double bf16 = error_of("--precision bf16");
  CHECK(fp16 > 1e-5);
  CHECK(fp16 < bf16);
  CHECK(bf16 < 0.15);

  // After one wild step the activations leave fp16's range, so the later steps must change nothing.
  const std::string wild = "--optimizer sgd --lr 1e6 --precision fp16 --shard-optimizer" + on(2);
  CHECK(same_bits(train(wild + "--max-steps 1"), train(wild + "--max-steps 3")));
}

TEST_CASE_FIXTURE(workplace, "--init gives the starting weights, and the seed the order of samples") {
  const weights start = train("--max-steps 0 --seed 7");
  std::filesystem::rename(*this / "weights", *this / "start");
  CHECK(same_bits(train(on(2) + "--max-steps 0 --init start"), start));
  const std::string step = "--max-steps 1 --init start ";
  CHECK(same_bits(train(step + "--no-shuffle --seed 1"), train(step + "--no-shuffle --seed 2")));
  CHECK_FALSE(same_bits(train(step + "--seed 1"), train(step + "--seed 2")));
}

TEST_CASE_FIXTURE(workplace, "--hidden gives the layers their widths, and a weight of one row stays a matrix") {
  CHECK(train("--hidden 5,1,3 --max-steps 1" + on(2)).size() == 785 * 5 + 6 * 1 + 2 * 3 + 4 * 10);
  CHECK(test::read_file(*this / "weights").find("[1,5]") != std::string::npos);
  CHECK(mlp("--hidden 5,2,3 --init weights").mentions("fc2.") == 1);
}

TEST_CASE_FIXTURE(workplace, "--reproducible gives the same bits at every world size, and across a resume") {
  for (const std::string more : {"", "--precision fp16 --clip-norm 0.5 "}) {
    CAPTURE(more);
    const std::string recipe = "--reproducible --max-steps 5 " + more;
    const weights right = train(recipe);
    CHECK(same_bits(train(recipe + on(2)), right));
    CHECK(same_bits(train(recipe + on(4) + "--shard-optimizer --threads"), right));

    std::filesystem::remove_all(*this / "state");
    train(recipe + on(2) + "--shard-optimizer --checkpoint state --max-steps 2");
    train(recipe + on(4) + "--shard-optimizer --checkpoint state --max-steps 4");
    CHECK(same_bits(train(recipe + on(3) + "--checkpoint state"), right));
  }
}
