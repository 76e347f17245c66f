// Ratings in memory, with users and items numbered from 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace embedding {

inline constexpr std::uint64_t max_ratings = 500'000'000;

struct rating {
  std::uint32_t user;
  std::uint32_t item;
  float value;
};

/// Numbers ids in the order in which they first appear. An id is text, so any size of number will do.
class id_table {
 public:
  std::uint32_t size() const noexcept { return static_cast<std::uint32_t>(starts_.size() - 1); }
  std::string_view operator[](std::uint32_t number) const noexcept {
    return std::string_view(text_).substr(starts_[number], starts_[number + 1] - starts_[number]);
  }

  std::uint32_t number_of(std::string_view id) {
    if (size() != 0 && (*this)[last_] == id) return last_;  // files are often sorted by user
    std::uint32_t& slot = slot_of(id);
    if (slot != vacant) return last_ = slot;
    last_ = slot = size();
    text_ += id;
    starts_.push_back(text_.size());
    if (std::size_t{size()} * 2 > slots_.size()) {
      slots_.assign(slots_.size() * 2, vacant);
      for (std::uint32_t number = 0; number < size(); ++number) slot_of((*this)[number]) = number;
    }
    return last_;
  }

 private:
  static constexpr std::uint32_t vacant = UINT32_MAX;

  std::uint32_t& slot_of(std::string_view id) noexcept {
    for (std::size_t at = std::hash<std::string_view>()(id);; ++at) {
      std::uint32_t& slot = slots_[at & (slots_.size() - 1)];
      if (slot == vacant || (*this)[slot] == id) return slot;
    }
  }

  std::string text_;
  std::vector<std::size_t> starts_{0};
  std::vector<std::uint32_t> slots_ = std::vector<std::uint32_t>(16, vacant);
  std::uint32_t last_ = 0;
};

struct ratings {
  std::vector<rating> rows;
  std::uint32_t users = 0;
  std::uint32_t items = 0;
  id_table user_ids;  ///< Empty where the numbers are the ids.
  id_table item_ids;
  std::vector<std::string> notes;  ///< What the reader assumed or passed over.

  /// Numbers the ids again, as if that row had never been there.
  void drop_first_row() {
    id_table kept_users;
    id_table kept_items;
    rows.erase(rows.begin());
    for (rating& row : rows)
      row = {kept_users.number_of(user_ids[row.user]), kept_items.number_of(item_ids[row.item]), row.value};
    user_ids = std::move(kept_users);
    item_ids = std::move(kept_items);
  }

  double mean() const noexcept {
    double sum = 0;
    for (const rating& row : rows) sum += row.value;
    return sum / static_cast<double>(rows.size());
  }
};

}  // namespace embedding
