// Picks the items with the best predicted ratings among those that a user has not rated, and prints them: for the user
// of --recommend, or else a few for the first few users.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "embedding/data_set.hpp"
#include "embedding/rating_range.hpp"
#include "embedding/settings.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

class recommender {
 public:
  /// Throws for an unknown user, and on rank 0 for a bad file of --items, so make it before training.
  recommender(const lockstep::job& job, const settings& chosen, const data_set& data);

  /// Every rank must call it.
  template <class Model>
  void run(Model& net) {
    net.get_rows(first_user_, first_user_ + users_.size(), [&](std::size_t row, const float* values) {
      users_[row - first_user_].row.assign(values, values + net.width());
    });
    net.get_rows(all_.users, std::size_t{all_.users} + all_.items, [&](std::size_t row, const float* values) {
      consider(static_cast<std::uint32_t>(row - all_.users), values);
    });
    if (job_.rank() == 0) print(net.range());
  }

 private:
  /// A score and an item. Scores decide, because a sigmoid rounds the best ones to the same rating.
  using pick = std::pair<float, std::uint32_t>;

  struct user {
    std::vector<float> row;
    std::vector<bool> rated;
    std::vector<pick> best;  ///< A heap with the worst on top, until it is printed.
  };

  void read_titles();
  void consider(std::uint32_t item, const float* row);
  void print(rating_range range);
  std::string title_of(std::uint32_t item) const { return titles_.empty() ? "" : titles_[item]; }
  std::string as_text(std::uint32_t number, const std::vector<pick>& best, rating_range range) const;
  std::string as_json(const std::vector<pick>& best, rating_range range) const;

  const lockstep::job& job_;
  const settings& chosen_;
  const ratings& all_;
  std::uint32_t first_user_ = 0;
  std::size_t count_ = 3;
  std::vector<user> users_;
  std::vector<std::string> titles_;
};

}  // namespace embedding
