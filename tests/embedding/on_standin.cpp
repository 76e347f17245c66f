#include "cuda/standin/backend.hpp"
#include "embedding/cuda_math.cuh"
#include "embedding/reference.hpp"
#include "support/scratch_folder.hpp"

namespace embedding_test {

TEST_CASE("the GPU's kernels train the table that one process would, on the stand-ins") {
  for_each_recipe([](const recipe& plan) {
    test::standin_backend::run(3, [&](auto& world) { plan.train<embedding::cuda_math>(world); });
  });
  const test::scratch_folder folder;
  const recipe plan("sharded", "adam", true);
  test::standin_backend::run(2, [&](auto& world) { plan.train<embedding::cuda_math>(world, 0, 3, folder / "state"); });
  test::standin_backend::run(
      1, [&](auto& world) { plan.train<embedding::cuda_math>(world, 3, recipe::steps, folder / "state"); });
}

TEST_CASE("the GPU's kernels apply a range and a decay as one process would, on the stand-ins") {
  for_each_ranged_recipe([](const recipe& plan) {
    test::standin_backend::run(2, [&](auto& world) { plan.train<embedding::cuda_math>(world); });
  });
}

TEST_CASE("a batch goes to the GPU without a wait for the step before") {
  embedding::cuda_math::array<float> targets(2);
  std::vector<float> values{1, 2};
  const std::size_t waits = standin::this_thread().host_waits;
  targets.write(0, values.data(), 2);
  CHECK(standin::this_thread().host_waits == waits);
  values = {0, 0};
  targets.read(values.data(), 2);
  CHECK(values == std::vector<float>{1, 2});
}

}  // namespace embedding_test
