#include "lockstep/detail/data/permutation.hpp"

#include <map>

#include "data/support.hpp"
#include "lockstep/data/batch_sampler.hpp"

namespace data_test {

using lockstep::detail::permutation;

TEST_CASE("the permutation is a stored format") {
  const std::map<std::uint64_t, indices> golden{
      {10, {3, 8, 2, 6, 9}},
      {1000, {568, 759, 555, 482, 320}},
      {60000, {32324, 51757, 36325, 22374, 41038}},
      {320000000, {48692094, 68042096, 183751076, 127933744, 164981998}},
      {5000000000, {2717666709, 649824127, 4867890851, 852972754, 1760149404}},
      {permutation::max_size,
       {7339020427598679251, 5690326662108234349, 5526267555857101590, 2023031109361912803, 5300108981756887174}}};
  for (const auto& [samples, expected] : golden) {
    const auto first = *lockstep::batch_sampler(place{}, samples, 5, {7}).epoch(3).begin();
    CHECK(indices(first.begin(), first.end()) == expected);
  }
}

TEST_CASE("the permutation is a bijection at every size") {
  indices sizes = up_to(300);
  sizes.insert(sizes.end(), {1023, 1024, 1025, 65535, 65536, 65537, 100003});
  for (const std::uint64_t size : sizes) {
    const permutation order(size, size * 31);
    std::vector<char> seen(size);
    for (std::uint64_t i = 0; i < size; ++i) seen.at(order(i)) = 1;
    CHECK(std::find(seen.begin(), seen.end(), 0) == seen.end());
  }
}

TEST_CASE("every order of a few samples is equally likely") {
  std::size_t orders = 1;
  for (std::uint64_t size = 2; size <= 6; ++size) {
    orders *= size;
    std::map<std::uint64_t, double> seen;
    for (std::uint64_t key = 0; key < 20000; ++key) {
      const permutation order(size, key);
      std::uint64_t code = 0;
      for (std::uint64_t i = 0; i < size; ++i) code = code * size + order(i);
      ++seen[code];
    }
    std::vector<double> counts;
    counts.reserve(seen.size());
    for (const auto& entry : seen) counts.push_back(entry.second);
    CHECK(counts.size() == orders);
    CHECK(unevenness(counts) < 5);
  }
}

TEST_CASE("over keys, a place gets any sample, and two places any distance") {
  for (const std::uint64_t size : indices{9, 17, 100, 256, 257, 1000, 65537}) {
    for (const std::uint64_t other : indices{1, size / 2, 8}) {
      std::vector<double> first(size);
      std::vector<double> distance(size - 1);
      for (std::uint64_t key = 0; key < std::max<std::uint64_t>(20000, 2 * size); ++key) {
        const permutation order(size, key);
        const std::uint64_t sample = order(0);
        ++first[sample];
        ++distance[(order(other) + size - sample) % size - 1];
      }
      CAPTURE(size);
      CHECK(unevenness(first) < 5);
      CHECK(unevenness(distance) < 5);
    }
  }
}

TEST_CASE("within a large epoch, a sample says nothing of the next") {
  constexpr std::uint64_t size = 320000000;
  const permutation order(size, 1);
  for (const std::uint64_t stride : indices{1, 32768}) {
    std::vector<double> high(1024);
    std::vector<double> low(1024);
    for (std::uint64_t i = 0; i < 20000; ++i) {
      const std::uint64_t at = stride == 1 ? 2 * i : i;
      const std::uint64_t a = order(at);
      const std::uint64_t b = order(at + stride);
      ++high[a * 32 / size * 32 + b * 32 / size];
      ++low[a % 32 * 32 + b % 32];
    }
    CHECK(unevenness(high) < 5);
    CHECK(unevenness(low) < 5);
  }
}

}  // namespace data_test
