// Picks, for the first few users, the items with the best predicted ratings among those that they have not rated.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "embedding/data_set.hpp"

namespace embedding {

class recommender {
 public:
  explicit recommender(const data_set& data) : data_(data), users_(std::min<std::size_t>(3, data.all.users)) {
    for (user& each : users_) each.rated.resize(data.all.items);
    for (const std::vector<rating>* part : {&data.train, &data.valid}) {
      for (const rating& row : *part) {
        if (row.user < users_.size()) users_[row.user].rated[row.item] = true;
      }
    }
  }

  std::size_t users() const noexcept { return users_.size(); }
  void set_user(std::size_t number, const float* row, std::size_t width) {
    users_[number].row.assign(row, row + width);
  }

  void consider(std::uint32_t item, const float* row) {
    for (user& each : users_) {
      if (each.rated[item]) continue;
      const float biases = each.row.back() + row[each.row.size() - 1];
      const float score = std::inner_product(each.row.begin(), each.row.end() - 1, row, biases);
      const auto worse =
          std::find_if(each.best.begin(), each.best.end(), [&](const auto& other) { return other.first < score; });
      each.best.emplace(worse, score, item);
      if (each.best.size() > 3) each.best.pop_back();
    }
  }

  std::string line_for(std::uint32_t number) const {
    std::string line = "user " + display_id(data_.all.user_ids, number);
    const char* joint = " may like item ";
    for (const auto& [score, item] : users_[number].best) {
      std::array<char, 64> digits{};
      std::snprintf(digits.data(), digits.size(), " (%.2f)", static_cast<double>(score));
      line += std::exchange(joint, ", ") + display_id(data_.all.item_ids, item) + digits.data();
    }
    return users_[number].best.empty() ? line + " has rated every item" : line;
  }

 private:
  struct user {
    std::vector<float> row;
    std::vector<bool> rated;
    std::vector<std::pair<float, std::uint32_t>> best;
  };

  const data_set& data_;
  std::vector<user> users_;
};

}  // namespace embedding
