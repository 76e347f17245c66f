#include "cuda/standin/backend.hpp"
#include "embedding/cuda_math.cuh"
#include "embedding/reference.hpp"
#include "embedding/scratch.hpp"

namespace embedding_test {

TEST_CASE("the GPU's kernels train the table that one process would, on the stand-ins") {
  for_each_recipe([](const recipe& plan) {
    test::standin_backend::run(3, [&](auto& world) { plan.train<embedding::cuda_math>(world); });
  });
  const scratch folder;
  const recipe plan("sharded", "adam", true);
  test::standin_backend::run(2,
                             [&](auto& world) { plan.train<embedding::cuda_math>(world, 0, 3, folder.path("state")); });
  test::standin_backend::run(
      1, [&](auto& world) { plan.train<embedding::cuda_math>(world, 3, recipe::steps, folder.path("state")); });
}

}  // namespace embedding_test
