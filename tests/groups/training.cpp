// What takes a communicator takes a group, on shared memory and on the stand-ins for CUDA.
#include <doctest/doctest.h>

#include <ostream>
#include <stdexcept>
#include <thread>

#include "cuda/standin/backend.hpp"
#include "groups/two_models.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/checkpoint/safetensors.hpp"
#include "support/host_backend.hpp"
#include "support/scratch_folder.hpp"

namespace test {

TEST_CASE_TEMPLATE("six ranks in two groups train two models, and each matches one rank", Backend, shared_memory,
                   standin_backend) {
  const standin::scoped_machine machine({6});
  Backend::run(6, [](auto& world) { CHECK(two_models::distance_from_one_rank(world) < 1e-12); });
}

TEST_CASE("a rank trains in its row and its column of a grid at once, from two threads") {
  shared_memory::run(4, [](auto& world) {
    const int rank = world.rank().value();
    const auto train = [rank](const lockstep::host::communicator& group, int steps, int other) {
      std::vector<float> value(5000);
      std::vector<float> gradient;
      lockstep::parameters parameters;
      parameters.add("w", value, gradient);
      lockstep::data_parallel replica(group, parameters);
      int wrong = 0;
      for (int step = 0; step < steps; ++step) {
        gradient.assign(value.size(), static_cast<float>(2 * rank + step));
        replica.synchronize(lockstep::mean_over(1));
        wrong += gradient.back() == static_cast<float>(rank + other + step) ? 0 : 1;
      }
      CHECK(wrong == 0);
      CHECK(contains(replica.report().summary(), "2 ranks, " + std::to_string(steps) + " steps"));
    };
    const auto row = world.split(rank / 2);
    const auto column = world.split(rank % 2);
    std::thread beside([&] { train(column, 150, rank ^ 2); });
    train(row, 200, rank ^ 1);
    beside.join();
  });
}

TEST_CASE("a group's checkpoint is written by its own first rank, and loads in a group of another size") {
  const scratch_folder folder;
  shared_memory::run(5, [&](auto& world) {
    const int rank = world.rank().value();
    const auto group = world.split(rank < 2 ? 0 : 1, -rank);
    const auto save_or_load = [&](int model, bool saves) {
      const auto index = static_cast<std::size_t>(group.rank().value());
      const std::size_t count = 6 / static_cast<std::size_t>(group.size());
      const numbers expected =
          generate(count, [&](std::size_t i) { return index * count + i + 10 * std::size_t(model); });
      numbers part = saves ? expected : numbers(count);
      numbers whole(2, saves ? model + 1 : 0);
      lockstep::checkpoint state(group, folder / std::to_string(model));
      state.add_part({"part", part}, 6, index * count);
      const std::string weights = folder / (std::to_string(model) + ".safetensors");
      if (saves) {
        state.save();
        return lockstep::save_safetensors(group, weights, {{"whole", whole}});
      }
      CHECK(state.load().value().world_size == 5 - group.size());
      lockstep::load_safetensors(group, weights, {{"whole", whole}});
      CHECK(part == expected);
      CHECK(whole == numbers(2, model + 1));
    };
    save_or_load(rank < 2 ? 0 : 1, true);
    world.barrier();
    save_or_load(rank < 2 ? 1 : 0, false);
  });
}

TEST_CASE("memory from the parent's allocator is reduced correctly in a group") {
  shared_memory::run(4, [](auto& world) {
    std::vector<float, lockstep::host::allocator<float>> values(70'000, 1, world);
    world.split(world.rank().value() % 2).all_reduce(values, lockstep::reduce_op::sum);
    CHECK(std::count(values.begin(), values.end(), 2.F) == 70'000);
  });
}

TEST_CASE("groups that come and go leave no descriptor behind, and no NCCL communicator outlives the job") {
  const auto descriptors = [] { return names_in("/proc/self/fd").size(); };
  shared_memory::run(2, [&](auto& world) {
    const std::size_t before = world.max(descriptors());
    for (int round = 0; round < 100; ++round) CHECK(world.split(0).sum(1) == 2);
    world.barrier();
    CHECK(descriptors() <= before + 4);
  });
  const int before = standin::take_census().communicators;
  standin_backend::run(2, [&](auto& world) {
    for (int round = 0; round < 3; ++round) CHECK(world.split(0).sum(1) == 2);
  });
  CHECK(standin::take_census().communicators == before);
}

TEST_CASE("a job of threads that fails while its ranks connect leaves no descriptor behind") {
  const std::size_t before = names_in("/proc/self/fd").size();
  const auto only_rank_0_connects = [](lockstep::job& job) {
    if (job.rank() == 1) throw std::runtime_error("no data");
    lockstep::host::connect(job);
  };
  CHECK_THROWS_WITH(on_threads(2, only_rank_0_connects), "no data");
  CHECK(names_in("/proc/self/fd").size() == before);
}

TEST_CASE("a rank that drops a GPU group waits for no peer and frees nothing") {
  standin_backend::run(2, [](auto& world) {
    std::optional group(world.split(0));
    CHECK(group->sum(1) == 2);
    world.barrier();
    const standin::census before = standin::take_census();
    if (world.rank() == 0) {
      group.reset();
      CHECK(standin::take_census().communicators == before.communicators);
      CHECK(standin::take_census().allocations == before.allocations);
    }
    world.barrier();
  });
}

}  // namespace test
