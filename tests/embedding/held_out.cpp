#include "embedding/held_out.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <string>
#include <vector>

namespace embedding_test {

/// Whether each of these pairs is held out. Pair n is of the user n / 50 and the item n % 50.
std::vector<bool> held_out_among(const std::vector<int>& pairs, std::uint64_t seed) {
  embedding::ratings all;
  for (const int pair : pairs) {
    all.rows.push_back(
        {all.user_ids.number_of(std::to_string(pair / 50)), all.item_ids.number_of(std::to_string(pair % 50)), 1});
  }
  return embedding::held_out_by_ids(all.rows, all, seed);
}

TEST_CASE("a fifth is held out, and stays so when ratings are added or reordered") {
  std::vector<int> pairs(5000);
  for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] = static_cast<int>(i);
  const std::vector<bool> before = held_out_among(pairs, 0);
  CHECK(std::abs(std::count(before.begin(), before.end(), true) - 1000) < 100);
  CHECK(held_out_among(pairs, 1) != before);

  pairs.insert(pairs.end(), {7000, 7001});
  std::reverse(pairs.begin(), pairs.end());
  const std::vector<bool> after = held_out_among(pairs, 0);
  CHECK(std::equal(before.begin(), before.end(), after.rbegin()));
}

TEST_CASE("the held-out pairs are those that stored weights were not trained on") {
  std::vector<int> pairs(40);
  for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] = static_cast<int>(17 * i);
  std::string marks;
  for (const bool held : held_out_among(pairs, 3)) marks += held ? 'x' : '.';
  CHECK(marks == "...xxx.xx........x......x.........x.x...");
}

TEST_CASE("a lone rating is never held out") {
  for (int pair = 0; pair < 30; ++pair) CHECK(held_out_among({pair}, 0) == std::vector<bool>{false});
}

}  // namespace embedding_test
