// What rank 0 sends and receives for each rank must not grow with the ranks. LARGE_JOB_RANKS sets the larger size.
#include "support/large_job.hpp"

#include <doctest/doctest.h>

#include "support/ranks.hpp"
#include "support/sanitizers.hpp"

namespace test::large_job {
namespace {

int larger_size() {
  return static_cast<int>(parse_integer(environment_reader().text("LARGE_JOB_RANKS")).value_or(256));
}

}  // namespace

// Under ThreadSanitizer its hundreds of threads take minutes from the other tests, which run the same code.
TEST_CASE("start-up, splits, reports, saves, a load and a failure each cost rank 0 traffic in proportion to the ranks" *
          doctest::skip(races_are_fatal)) {
  // A report shows up to 16 groups, which these hosts fill.
  const int few = 17 * ranks_per_host;
  const int many = larger_size();
  const result small = simulation::run({few});
  const result large = simulation::run({many});
  REQUIRE(large.phases.size() == 10);
  for (std::size_t phase = 0; phase < large.phases.size(); ++phase) {
    INFO(large.phases[phase].name);
    const auto growth = [&](std::uint64_t link_traffic::* count) {
      return static_cast<double>(large.phases[phase].traffic.*count) / many /
             (static_cast<double>(small.phases.at(phase).traffic.*count) / few);
    };
    CHECK(growth(&link_traffic::messages) < 1.1);
    CHECK(growth(&link_traffic::bytes) < 1.1);
  }
  CHECK_MESSAGE(contains(large.cause, concat("rank ", many - 1, ": died")), large.cause);
  CHECK(large.told == many - 1);
}

}  // namespace test::large_job
