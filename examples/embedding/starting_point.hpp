// What a run starts from: a checkpoint, else --init, else the seed. That decides its split, its range and its rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "embedding/data_set.hpp"
#include "embedding/rating_range.hpp"
#include "embedding/settings.hpp"
#include "embedding/weight_file.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

class starting_point {
 public:
  /// `saved` is what --checkpoint holds. Throws if --init contradicts the flags.
  starting_point(const lockstep::job& job, const settings& chosen,
                 const std::optional<lockstep::checkpoint_contents>& saved);

  split_by split() const noexcept { return split_; }
  /// A checkpoint's own is known only once it has been loaded.
  rating_range range() const noexcept { return range_; }

  /// Reads the tables of --init, if the run starts from it, and finds the rows of these users and items there.
  /// Returns what it read, for the ranks to compare.
  std::vector<lockstep::named_view> match(const data_set& data);

  /// Writes a row of the model's table.
  void get(std::size_t row, float* out) const;

 private:
  static constexpr std::size_t new_row = SIZE_MAX;

  void adopt(const weight_labels& labels);
  std::string match_ids(const std::string& stored, std::size_t first_stored, const id_table& ids, std::size_t first);
  std::string about_init(const std::string& text) const { return "--init " + chosen_.shared.init + ": " + text; }
  void say(const std::string& text) const;

  const lockstep::job& job_;
  const settings& chosen_;
  split_by split_;
  rating_range range_;
  std::optional<weight_labels> labels_;
  std::optional<weight_tables> tables_;
  std::vector<std::size_t> stored_rows_;  ///< For each of the model's rows. Empty where rows go by position.
};

}  // namespace embedding
