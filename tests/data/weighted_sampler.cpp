#include "lockstep/data/weighted_sampler.hpp"

#include <limits>

#include "data/support.hpp"

namespace data_test {

auto weighted(const std::vector<double>& weights, std::uint64_t draws, std::size_t batch) {
  return [=](place at) { return lockstep::weighted_sampler(at, weights, draws, batch); };
}

TEST_CASE("weighted draws follow the weights, at any scale") {
  for (const double scale : {1.0, 1e-300, 1e300}) {
    std::vector<double> counts(5);
    for (const std::uint64_t sample : flattened(joined(weighted({0, scale, 3 * scale, 0, 6 * scale}, 20000, 500), 2))) {
      ++counts.at(sample);
    }
    CHECK(counts[0] + counts[3] == 0);
    CHECK(std::abs(counts[1] - 2000) < 200);
    CHECK(std::abs(counts[2] - 6000) < 300);
  }
}

TEST_CASE("weighted draws do not depend on the world size, and differ between epochs") {
  const auto make = weighted({1, 2, 3, 4}, 23, 5);
  check_independent_of_ranks(make);
  check_independent_of_ranks(weighted({1}, 2, 5));
  CHECK(joined(make, 1, {0, 0}) != joined(make, 1, {1, 0}));
  CHECK(joined(make, 1).front() == indices{3, 2, 2, 1, 2});
}

TEST_CASE("bad weights are named") {
  using doctest::Contains;
  CHECK_THROWS_WITH(weighted({1, -2}, 4, 2)({}), Contains("sample 1 is -2"));
  CHECK_THROWS_WITH(weighted({std::numeric_limits<double>::quiet_NaN()}, 4, 2)({}), Contains("sample 0 is nan"));
  CHECK_THROWS_WITH(weighted({0, 0}, 4, 2)({}), Contains("nothing can be drawn"));
}

}  // namespace data_test
