#include "embedding/host_math.hpp"
#include "embedding/reference.hpp"
#include "lockstep/lockstep.hpp"
#include "support/scratch_folder.hpp"

namespace embedding_test {

using embedding::host_math;

TEST_CASE("any number of ranks trains the table that one process would") {
  for_each_recipe([](const recipe& plan) {
    for (const int ranks : {1, 2, 5}) {
      test::on_threads(ranks, [&](lockstep::job& job) { plan.train<host_math>(lockstep::host::connect(job)); });
    }
  });
}

TEST_CASE("a table and its moments resume at another world size, sharded or not") {
  const test::scratch_folder folder;
  const auto stage = [&](const char* tables, int ranks, std::uint64_t begin, std::uint64_t end) {
    test::on_threads(ranks, [&](lockstep::job& job) {
      recipe(tables, "adam", false).train<host_math>(lockstep::host::connect(job), begin, end, folder / "state");
    });
  };
  stage("sharded", 2, 0, 2);
  stage("sharded", 3, 2, 4);
  stage("replicated", 2, 4, 6);
  stage("sharded", 4, 6, recipe::steps);
}

}  // namespace embedding_test
