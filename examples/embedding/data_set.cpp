#include "embedding/data_set.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "common/progress.hpp"
#include "embedding/generate.hpp"
#include "embedding/hash.hpp"
#include "embedding/read_ratings.hpp"
#include "embedding/text.hpp"

namespace embedding {

data_set load_data_set(const lockstep::job& job, const settings& chosen) {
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
  const std::size_t held_out = rows.size() / 5;
  const permutation order(rows.size(), seed_for(for_split, shared.seed));
  data.valid.reserve(held_out);
  data.train.reserve(rows.size() - held_out);
  for (std::size_t i = 0; i < rows.size(); ++i) (order(i) < held_out ? data.valid : data.train).push_back(rows[i]);

  for (const std::string& note : data.all.notes) trainer::say(job, shared, shared.data + ": " + note);
  trainer::say(job, shared,
               concat(counted(rows.size(), shared.data.empty() ? "generated rating" : "rating"), " by ",
                      counted(data.all.users, "user"), " of ", counted(data.all.items, "item"), ", ", held_out,
                      " held out; ", chosen.tables, " tables"));
  return data;
}

std::string display_id(const id_table& ids, std::uint32_t number) {
  std::string text = ids.size() == 0 ? std::to_string(number) : std::string(ids[number]);
  std::replace_if(text.begin(), text.end(), [](unsigned char letter) { return letter < ' '; }, ' ');
  return text;
}

}  // namespace embedding
