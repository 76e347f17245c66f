// Makes ratings with a structure that the model can find, and the model's starting weights.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

#include "embedding/hash.hpp"
#include "embedding/ratings.hpp"
#include "embedding/text.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

/// What each seed derived from --seed is for. The sampler keys its own by the epoch, with no second key.
enum seed_use : std::uint8_t { for_pairs = 1, for_tastes, for_noise, for_split, for_weights };

inline std::uint64_t seed_for(seed_use use, std::uint64_t seed) noexcept { return lockstep::derive_seed(seed, 0, use); }

/// Two independent standard normals from 64 random bits.
inline std::array<float, 2> normal_pair(std::uint64_t bits) noexcept {
  const float radius = std::sqrt(-2 * std::log(static_cast<float>((bits >> 40U) + 1) * 0x1p-24F));
  const float angle = static_cast<float>(bits & 0xffffffU) * (0x1p-23F * static_cast<float>(M_PI));
  return {radius * std::cos(angle), radius * std::sin(angle)};
}

/// A row depends on the seed and its number alone, so no rank needs the whole table.
inline void starting_row(std::uint64_t seed, std::uint64_t row, float* out, std::size_t width) noexcept {
  const std::uint64_t key = lockstep::derive_seed(seed_for(for_weights, seed), row);
  std::array<float, 2> pair{};
  for (std::size_t column = 0; column < width; ++column) {
    if (column % 2 == 0) pair = normal_pair(mix(key + column));
    const float normal = pair[column % 2];
    out[column] = 0.01F * (normal - 2 * static_cast<float>(static_cast<int>(normal / 2)));
  }
}

struct generated_size {
  std::uint32_t users = 1000;
  std::uint32_t items = 1700;
  std::uint32_t ratings = 100000;

  /// From "USERS,ITEMS,RATINGS".
  static generated_size parse(const std::string& text) {
    generated_size size;
    const char* at = text.data();
    const char* const end = at + text.size();
    for (std::uint32_t* field : {&size.users, &size.items, &size.ratings}) {
      const auto [stop, status] = std::from_chars(at, end, *field);
      const bool ends_right = field == &size.ratings ? stop == end : stop != end && *stop == ',';
      if (status != std::errc() || !ends_right || *field == 0 || *field > max_ratings) {
        throw std::invalid_argument(
            concat("--generate ", text, ": give USERS,ITEMS,RATINGS, three whole numbers from 1 to ", max_ratings));
      }
      at = stop + 1;
    }
    return size;
  }
};

/// Users and items are drawn evenly. Each has a hidden bias and three hidden factors; a rating is 3.5 plus the biases,
/// the factors' product and noise of deviation 0.3, held within 0.5 to 5.
inline ratings generate_ratings(const generated_size& size, std::uint64_t seed) {
  const auto hidden = [key = seed_for(for_tastes, seed)](std::uint64_t row) {
    const std::uint64_t bits = lockstep::derive_seed(key, row);
    std::array<float, 4> values{};
    for (std::size_t i = 0; i < 4; ++i) values[i] = static_cast<float>(bits >> (16 * i) & 0xffffU) * 0x1p-15F - 1;
    return values;
  };
  ratings result;
  result.users = size.users;
  result.items = size.items;
  result.rows.reserve(size.ratings);
  const std::uint64_t pair_key = seed_for(for_pairs, seed);
  const std::uint64_t noise_key = seed_for(for_noise, seed);
  for (std::uint32_t i = 0; i < size.ratings; ++i) {
    const auto user = static_cast<std::uint32_t>(lockstep::derive_seed(pair_key, i, 0) % size.users);
    const auto item = static_cast<std::uint32_t>(lockstep::derive_seed(pair_key, i, 1) % size.items);
    const std::array<float, 4> a = hidden(user);
    const std::array<float, 4> b = hidden(std::uint64_t{size.users} + item);
    const float noise = 0.3F * normal_pair(lockstep::derive_seed(noise_key, i))[0];
    const float value = 3.5F + 0.8F * (a[0] + b[0]) + 0.8F * (a[1] * b[1] + a[2] * b[2] + a[3] * b[3]) + noise;
    result.rows.push_back({user, item, std::clamp(value, 0.5F, 5.0F)});
  }
  return result;
}

}  // namespace embedding
