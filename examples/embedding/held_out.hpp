// Chooses the fifth of the ratings that is held out. Stored weights depend on both ways, so neither may change.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "embedding/generate.hpp"
#include "embedding/hash.hpp"
#include "embedding/ratings.hpp"

namespace embedding {

/// Exactly a fifth, but another one as soon as a rating is added or moved.
inline std::vector<bool> held_out_by_position(std::size_t count, std::uint64_t seed) {
  const permutation order(count, seed_for(for_split, seed));
  std::vector<bool> held_out(count);
  for (std::size_t i = 0; i < count; ++i) held_out[i] = order(i) < count / 5;
  return held_out;
}

/// Each pair of a user and an item with a chance of one in five, whatever else the file holds.
inline std::vector<bool> held_out_by_ids(const std::vector<rating>& rows, const ratings& named, std::uint64_t seed) {
  const auto hashes_of = [key = seed_for(for_split, seed)](const id_table& ids) {
    std::vector<std::uint64_t> hashes(ids.size());
    for (std::uint32_t i = 0; i < ids.size(); ++i) hashes[i] = fold_text(key, ids[i]);
    return hashes;
  };
  const std::vector<std::uint64_t> users = hashes_of(named.user_ids);
  const std::vector<std::uint64_t> items = hashes_of(named.item_ids);
  std::vector<bool> held_out(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) held_out[i] = fold(users[rows[i].user], items[rows[i].item]) % 5 == 0;
  // A tiny file must keep something to learn from.
  if (std::find(held_out.begin(), held_out.end(), false) == held_out.end()) held_out.flip();
  return held_out;
}

}  // namespace embedding
