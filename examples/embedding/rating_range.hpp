// The range of --y-range, and how the model's score becomes a rating within it.
#pragma once

#include <charconv>
#include <cmath>
#include <stdexcept>
#include <string>
#include <system_error>

#include "embedding/text.hpp"
#include "embedding/update_rule.hpp"

namespace embedding {

struct prediction {
  float rating;
  float slope;  ///< Of the rating, by the score.
};

/// With both ends 0 there is no range, and the score is the rating.
struct rating_range {
  float low = 0;
  float high = 0;

  /// From "LOW,HIGH". No text gives no range.
  static rating_range parse(const std::string& text) {
    rating_range range;
    if (text.empty()) return range;
    const char* const end = text.data() + text.size();
    const auto [comma, first] = std::from_chars(text.data(), end, range.low);
    if (first == std::errc() && comma != end && *comma == ',') {
      const auto [stop, second] = std::from_chars(comma + 1, end, range.high);
      if (second == std::errc() && stop == end && range.is_sound()) return range;
    }
    throw std::invalid_argument(
        concat("--y-range ", printable(text), ": give LOW,HIGH, two numbers with the lower first, such as 0,5.5"));
  }

  EMBEDDING_ANYWHERE bool is_set() const noexcept { return low < high; }
  bool is_sound() const noexcept { return is_set() && std::isfinite(high - low); }
  bool operator!=(const rating_range& other) const noexcept { return low != other.low || high != other.high; }

  /// As the flag, with digits enough to give the same range again.
  std::string text() const { return is_set() ? "--y-range " + digits_of(low) + "," + digits_of(high) : "no --y-range"; }

  EMBEDDING_ANYWHERE prediction predict(float score) const noexcept {
    if (!is_set()) return {score, 1};
    const float share = 1 / (1 + expf(-score));
    return {low + (high - low) * share, (high - low) * share * (1 - share)};
  }
};

}  // namespace embedding
