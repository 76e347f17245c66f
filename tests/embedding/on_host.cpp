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

TEST_CASE("a range and a decay train the table that one process would") {
  for_each_ranged_recipe([](const recipe& plan) {
    test::on_threads(2, [&](lockstep::job& job) { plan.train<host_math>(lockstep::host::connect(job)); });
  });
}

TEST_CASE("a score far outside the range gives its end, and no NaN") {
  const embedding::rating_range range{1, 5};
  CHECK(range.predict(-1e4F).rating == 1);
  CHECK(range.predict(-1e4F).slope == 0);
  CHECK(range.predict(1e4F).rating == 5);
  CHECK(range.predict(1e4F).slope == 0);
}

TEST_CASE("a range is two finite numbers that rise") {
  CHECK(embedding::rating_range::parse("-0.1,5.5").text() == "--y-range -0.1,5.5");
  for (const char* text : {"5", "5,", ",5", "5,0", "1,1", "0;5", "0,5,5", "0,inf", "nan,5", "-3e38,3e38"}) {
    CAPTURE(text);
    CHECK_THROWS_WITH(embedding::rating_range::parse(text), doctest::Contains("give LOW,HIGH"));
  }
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
