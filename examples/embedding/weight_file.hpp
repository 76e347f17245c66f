// The model as --init and --save hold it: four tensors, named as in fastai's EmbeddingDotBias, and what they mean.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "embedding/data_set.hpp"
#include "embedding/rating_range.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

/// Users' rows, and then items'.
class weight_tables {
 public:
  weight_tables(std::size_t users, std::size_t items, std::size_t factors)
      : users_(users), items_(items), factors_(factors), weights_((users + items) * factors), biases_(users + items) {}

  std::vector<lockstep::named_view> tensors();

  void get(std::size_t row, float* out) const { *std::copy_n(&weights_[row * factors_], factors_, out) = biases_[row]; }

  void set(std::size_t row, const float* values) {
    std::copy_n(values, factors_, &weights_[row * factors_]);
    biases_[row] = values[factors_];
  }

 private:
  std::size_t users_;
  std::size_t items_;
  std::size_t factors_;
  std::vector<float> weights_;
  std::vector<float> biases_;
};

/// What a file records beside its tables. Each part is a tensor, because a header has no room for millions of ids, and
/// because Python's load_file and save_file would lose metadata.
struct weight_labels {
  std::string user_ids;  ///< As `id_table::text` has them. Empty if the file has none.
  std::string item_ids;
  std::optional<std::uint64_t> held_out_seed;  ///< Where ratings were held out by their ids.
  rating_range range;
  std::size_t users = 0;
  std::size_t items = 0;

  /// Of --init. Throws if they are damaged, or the file has another number of factors.
  static weight_labels read(const settings& chosen);
};

/// Writes --save. Throws instead if the tables are not finite.
void write_weight_file(const settings& chosen, const data_set& data, rating_range range, weight_tables& tables);

}  // namespace embedding
