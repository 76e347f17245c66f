#include "embedding/data_set.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common/progress.hpp"
#include "embedding/generate.hpp"
#include "embedding/held_out.hpp"
#include "embedding/read_ratings.hpp"
#include "embedding/text.hpp"

namespace embedding {

data_set load_data_set(const lockstep::job& job, const settings& chosen, split_by split) {
  const trainer::options& shared = chosen.shared;
  data_set data;
  if (shared.data.empty()) {
    data.all = generate_ratings(chosen.generate.empty() ? generated_size{} : generated_size::parse(chosen.generate),
                                shared.seed);
  } else {
    data.all = read_ratings(shared.data, chosen.skip_bad_rows ? bad_rows::skip : bad_rows::refuse);
  }
  data.mean_rating = data.all.mean();

  const std::vector<rating> rows = std::move(data.all.rows);
  const auto [lowest, highest] =
      std::minmax_element(rows.begin(), rows.end(), [](const rating& a, const rating& b) { return a.value < b.value; });
  data.lowest = lowest->value;
  data.highest = highest->value;

  data.split = split;
  const std::vector<bool> held_out = split == split_by::ids ? held_out_by_ids(rows, data.all, shared.seed)
                                                            : held_out_by_position(rows.size(), shared.seed);
  const auto count = static_cast<std::size_t>(std::count(held_out.begin(), held_out.end(), true));
  data.valid.reserve(count);
  data.train.reserve(rows.size() - count);
  for (std::size_t i = 0; i < rows.size(); ++i) (held_out[i] ? data.valid : data.train).push_back(rows[i]);

  for (const std::string& note : data.all.notes) trainer::say(job, shared, shared.data + ": " + printable(note));
  trainer::say(job, shared,
               concat(counted(rows.size(), shared.data.empty() ? "generated rating" : "rating"), " by ",
                      counted(data.all.users, "user"), " of ", counted(data.all.items, "item"), ", ", count,
                      " held out; ", chosen.tables, " tables"));
  return data;
}

void data_set::require_within(rating_range range, const settings& chosen) const {
  if (!range.is_set() || (lowest >= range.low && highest <= range.high)) return;
  throw std::invalid_argument(
      concat("the ratings run from ", digits_of(lowest), " to ", digits_of(highest), ", outside ", range.text(),
             chosen.y_range.empty() ? " of the starting weights; train afresh with a wider range"
                                    : "; widen it, best to a little beyond both ends"));
}

double data_set::loss_of_mean() const noexcept {
  double sum = 0;
  for (const rating& row : valid) sum += (row.value - mean_rating) * (row.value - mean_rating);
  return sum / static_cast<double>(valid.size());
}

}  // namespace embedding
