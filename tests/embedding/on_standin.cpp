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

}  // namespace embedding_test
