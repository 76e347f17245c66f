#include "lockstep/data/loader.hpp"

#include <chrono>
#include <functional>
#include <memory>

#include "data/support.hpp"
#include "lockstep/data/batch_sampler.hpp"

namespace data_test {

using fetcher = std::function<std::uint64_t(std::uint64_t)>;
using collater = std::function<indices(indices&&)>;

auto load(
    place at, std::uint64_t samples, fetcher fetch, lockstep::loader_options options,
    collater collate = [](indices&& all) { return std::move(all); }) {
  return lockstep::loader(at, lockstep::batch_sampler(at, samples, 4, {0, false}).epoch(0), std::move(fetch),
                          std::move(collate), options);
}

std::uint64_t itself(std::uint64_t index) { return index; }

TEST_CASE("the loader keeps the order, however long each sample takes") {
  const auto uneven = [](std::uint64_t index) {
    std::this_thread::sleep_for(std::chrono::microseconds(lockstep::detail::mix(index) % 300));
    return index;
  };
  for (const std::size_t workers : indices{0, 1, 4}) {
    for (const std::uint64_t samples : indices{0, 1, 101}) {
      steps seen;
      auto loader = load({}, samples, uneven, {workers, {}});
      for (auto& [batch, data] : loader) {
        CHECK(indices(batch.begin(), batch.end()) == data);
        seen.push_back(data);
      }
      CHECK(flattened(seen) == up_to(samples));
      CHECK(loader.next() == nullptr);
    }
  }
}

TEST_CASE("workers stay within the rank's budget") {
  CHECK(load({0, 1, 1}, 9, itself, {}).workers() == 0);
  CHECK(load({0, 1, 3}, 9, itself, {}).workers() == 2);
  CHECK_THROWS_WITH(load({}, 9, itself, {1, 0}), doctest::Contains("a depth from 1"));
}

TEST_CASE("the loader runs ahead by its depth and no further, and stops when it is left") {
  std::atomic<int> fetched{0};
  {
    auto loader = load({}, 4000, [&](std::uint64_t index) { return ++fetched, index; }, {3, 5});
    CHECK(loader.next()->data == up_to(4));
    while (fetched < 24) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  CHECK(fetched == 24);
}

TEST_CASE("a rank without samples still gets a batch, and data may be move-only") {
  const place at{0, 3, 2};
  lockstep::loader loader(at, lockstep::batch_sampler(at, 2, 2).epoch(0), itself,
                          [](const indices& all) { return std::make_unique<std::size_t>(all.size()); });
  CHECK(*loader.next()->data == 0);
  CHECK(loader.next() == nullptr);
}

TEST_CASE("an exception arrives in its turn, with the sample's index") {
  const auto fetch = [](std::uint64_t index) { return index == 6 ? throw std::out_of_range("bad JPEG") : index; };
  const auto collate = [](indices&& all) { return all.at(0) == 14 ? throw 7 : std::move(all); };
  for (const std::size_t workers : indices{0, 3}) {
    auto loader = load({1, 2}, 20, fetch, {workers, {}}, collate);
    CHECK(loader.next()->data == indices{2, 3});
    try {
      loader.next();
      FAIL("nothing was thrown");
    } catch (const lockstep::error& failure) {
      CHECK(std::string(failure.what()) == "rank 1: sample 6 could not be loaded: bad JPEG");
      CHECK(failure.kind() == lockstep::error_kind::data);
      CHECK_THROWS_AS(std::rethrow_if_nested(failure), std::out_of_range);
    }
    CHECK(loader.next()->data == indices{10, 11});
    CHECK_THROWS_WITH(loader.next(), doctest::Contains("from sample 14, could not be collated"));
  }
}

}  // namespace data_test
