// The ratings that a run uses, split into those to learn from and those held out.
#pragma once

#include <cstdint>
#include <vector>

#include "embedding/rating_range.hpp"
#include "embedding/ratings.hpp"
#include "embedding/settings.hpp"

namespace embedding {

/// What decides, with the seed, whether a rating is held out: its place in the file, or its user's and its item's ids.
enum class split_by : std::uint8_t { position, ids };

struct data_set {
  ratings all;  ///< Its rows have moved to `train` and `valid`, which keep their order.
  std::vector<rating> train;
  std::vector<rating> valid;
  split_by split = split_by::position;
  double mean_rating = 0;
  float lowest = 0;
  float highest = 0;

  /// Throws if a rating is outside the range, where no prediction can reach it.
  void require_within(rating_range range, const settings& chosen) const;

  /// The mean squared error on the held-out ratings of always predicting the mean.
  double loss_of_mean() const noexcept;
};

/// Every rank reads or makes all the ratings.
data_set load_data_set(const lockstep::job& job, const settings& chosen, split_by split);

inline lockstep::tensor_view view_of(const id_table& ids) noexcept {
  return lockstep::host_view(ids.text().data(), ids.text().size(), lockstep::dtype::u8);
}

}  // namespace embedding
