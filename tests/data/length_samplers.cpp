#include "lockstep/data/length_samplers.hpp"

#include "data/support.hpp"

namespace data_test {

/// Sorted, from 100 to 1000 tokens: the worst case for even shares of samples.
indices rising_lengths(std::uint64_t count) {
  indices lengths = up_to(count);
  for (std::uint64_t& length : lengths) length = 100 + length * 901 / count;
  return lengths;
}

auto grouped(const indices& lengths, std::size_t batch, lockstep::sampler_options options = {}, std::size_t group = 3) {
  return [=](place at) { return lockstep::length_grouped_sampler(at, lengths, batch, options, group); };
}

auto budgeted(const indices& lengths, std::uint64_t tokens, lockstep::token_budget_options options = {}) {
  return [=](place at) { return lockstep::token_budget_sampler(at, lengths, tokens, options); };
}

indices lengths_of(const indices& samples, const indices& lengths) {
  indices result;
  for (const std::uint64_t sample : samples) result.push_back(lengths[sample]);
  return sorted(result);
}

std::uint64_t sum_of(const indices& values) { return std::accumulate(values.begin(), values.end(), std::uint64_t{0}); }

TEST_CASE("samplers by length use each sample once, at any world size") {
  for (const std::uint64_t samples : indices{0, 1, 2, 30, 41}) {
    const indices lengths = rising_lengths(samples);
    check_independent_of_ranks(grouped(lengths, 5));
    check_independent_of_ranks(grouped(lengths, 5, {0, true, false, true}));
    check_independent_of_ranks(budgeted(lengths, 2500, {0, true, true, 16}));
    CHECK(sorted(flattened(joined(grouped(lengths, 5), 4))) == up_to(samples));
    CHECK(sorted(flattened(joined(budgeted(lengths, 2500), 4))) == up_to(samples));
  }
  check_independent_of_ranks(grouped(rising_lengths(41), 5, {0, true, true}));
  CHECK(flattened(joined(grouped(rising_lengths(41), 5, {0, true, true}), 2)).size() == 40);
  CHECK(flattened(joined(grouped(rising_lengths(41), 5, {0, true, false, true}), 2)).size() == 45);
  CHECK(sorted(flattened(joined(budgeted({0, 0, 0}, 2), 2))) == up_to(3));
}

TEST_CASE("the order by length is a stored format") {
  CHECK(flattened(joined(grouped(rising_lengths(13), 3), 1)) == indices{12, 10, 11, 8, 6, 7, 4, 0, 1, 9, 3, 5, 2});
}

TEST_CASE("ranks get about equal work in each step") {
  const indices lengths = rising_lengths(1280);
  for (const bool shuffle : {false, true}) {
    for (const std::size_t group : indices{1, 50}) {
      steps work(20);
      for (int rank = 0; rank < 4; ++rank) {
        std::size_t step = 0;
        for (const auto& batch : grouped(lengths, 64, {0, shuffle}, group)({rank, 4}).epoch(0)) {
          work.at(step++).push_back(sum_of(lengths_of({batch.begin(), batch.end()}, lengths)));
        }
      }
      for (const indices& step : work) CHECK(sorted(step).back() * 4 < sum_of(step) * 11 / 10);
    }
  }
}

TEST_CASE("grouping saves padding, and the longest batch comes first") {
  const indices lengths = rising_lengths(1280);
  const steps epoch = joined(grouped(lengths, 32, {}, 50), 1);
  std::uint64_t padded = 0;
  indices longest;
  for (const indices& batch : epoch) {
    longest.push_back(lengths_of(batch, lengths).back());
    padded += longest.back() * batch.size();
  }
  CHECK(padded < sum_of(lengths) * 103 / 100);
  CHECK(longest.front() == lengths.back());
  CHECK_FALSE(std::is_sorted(longest.rbegin(), longest.rend()));
}

TEST_CASE("batches fill their budget of tokens and never pass it") {
  const indices lengths = rising_lengths(500);
  for (const bool count_padding : {false, true}) {
    const auto make = budgeted(lengths, 8000, {1, true, count_padding});
    const steps epoch = joined(make, 2);
    CHECK(make({}).steps(0) == epoch.size());
    int loose = 0;
    for (const indices& batch : epoch) {
      const indices sizes = lengths_of(batch, lengths);
      const std::uint64_t cost = count_padding ? sizes.back() * sizes.size() : sum_of(sizes);
      CHECK(cost <= 8000);
      loose += cost + sizes.back() <= 8000 ? 1 : 0;
    }
    CHECK(loose <= 1);
  }
}

TEST_CASE("samplers by length name what is wrong") {
  using doctest::Contains;
  CHECK_THROWS_WITH(budgeted({5, 11}, 10)({}), Contains("sample 1 has 11 tokens, more than the budget of 10"));
  CHECK_THROWS_WITH(grouped(rising_lengths(20), 5)({}).epoch(0, 7), Contains("no batch begins after 7"));
  CHECK_THROWS_WITH(lockstep::length_grouped_sampler(place{}, std::vector<int>{3, -1}, 2), Contains("sample 1 is -1"));
}

}  // namespace data_test
