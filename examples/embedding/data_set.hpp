// The ratings that a run uses, split into those to learn from and those held out.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "embedding/ratings.hpp"
#include "embedding/settings.hpp"

namespace embedding {

struct data_set {
  ratings all;  ///< Its rows have moved to `train` and `valid`, which keep their order.
  std::vector<rating> train;
  std::vector<rating> valid;
  double mean_rating = 0;
};

/// Every rank reads or makes all the ratings.
data_set load_data_set(const lockstep::job& job, const settings& chosen);

/// An id as the file had it, fit for a terminal.
std::string display_id(const id_table& ids, std::uint32_t number);

}  // namespace embedding
