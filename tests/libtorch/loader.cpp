// libtorch's loader over shares.
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "libtorch/support.hpp"

namespace libtorch_tests {

struct numbered : torch::data::datasets::Dataset<numbered> {
  explicit numbered(std::size_t count, int milliseconds = 0) : samples(count), delay(milliseconds) {}

  torch::data::Example<> get(std::size_t index) override {
    std::this_thread::sleep_for(delay);
    const auto number = static_cast<std::int64_t>(index);
    return {pattern({4}, static_cast<double>(number)), torch::scalar_tensor(number, torch::kLong)};
  }
  std::optional<std::size_t> size() const override { return samples; }

  std::size_t samples;
  std::chrono::milliseconds delay;
};

TEST_CASE("each of 1,001 samples is loaded once at a batch of 100, and an empty share has no rows") {
  for (const std::size_t workers : {0U, 2U}) {
    run_silently(3, [&](const world_type& world) {
      const auto loader = adapter::make_data_loader(world, numbered(1001).map(torch::data::transforms::Stack<>()),
                                                    torch::data::DataLoaderOptions(100).workers(workers));
      std::vector<Tensor> seen;
      for (auto& batch : *loader) {
        CHECK(batch.data.sizes() == torch::IntArrayRef{static_cast<std::int64_t>(batch.share.size()), 4});
        seen.push_back(adapter::all_gather(world, batch.target));
      }
      CHECK(seen.size() == 11);
      CHECK(std::get<0>(torch::cat(seen).sort()).equal(torch::arange(1001)));
      CHECK(loader->position() == lockstep::sampler_position{1, 0});
    });
  }
}

TEST_CASE("each walk is the next epoch, or goes on from a position that was set, however far its workers were ahead") {
  run_silently(2, [](const world_type& world) {
    const auto loader = adapter::make_data_loader(world, numbered(21), torch::data::DataLoaderOptions(5).workers(2));
    const lockstep::batch_sampler reference(world, 21, 5);
    const auto check_walk = [&](std::uint64_t epoch, std::uint64_t consumed, int batches) {
      auto expected = reference.epoch(epoch, consumed).begin();
      for (auto& batch : *loader) {
        REQUIRE(batch.size() == expected->size());
        for (std::size_t i = 0; i < batch.size(); ++i) CHECK(batch[i].target.item<std::int64_t>() == (*expected)[i]);
        ++expected;
        if (--batches == 0) break;
      }
      CHECK(batches == 0);
    };
    check_walk(0, 0, 2);
    CHECK(loader->position() == lockstep::sampler_position{0, 10});
    check_walk(1, 0, 5);
    check_walk(2, 0, 1);
    loader->position() = {7, 15};
    check_walk(7, 15, 2);
  });
}

TEST_CASE("the report counts the wait for libtorch's loader") {
  run_silently(1, [](const world_type& world) {
    nn::Sequential model = perceptron();
    adapter::distributed_module distributed(world, *model);
    const auto loader = adapter::make_data_loader(world, numbered(12, 30).map(torch::data::transforms::Stack<>()), 1);
    for (auto& batch : *loader) distributed.backward(mean_loss(model, batch.data), mean_over(batch.share.size()));
    const lockstep::step_report report = distributed.replica().report();
    CHECK(std::any_of(report.findings().begin(), report.findings().end(),
                      [](const lockstep::finding& each) { return each.kind == "loader-starved"; }));
  });
}

}  // namespace libtorch_tests
