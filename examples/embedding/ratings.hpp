// Ratings in memory, with users and items numbered from 0.
#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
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
    return std::string_view(text_).substr(starts_[number], starts_[number + 1] - starts_[number] - 1);
  }

  /// All the ids in order, with a zero byte after each. No id holds one, since no text file may.
  const std::string& text() const noexcept { return text_; }

  std::optional<std::uint32_t> find(std::string_view id) const noexcept {
    const std::uint32_t number = slots_[slot_of(id)];
    return number == vacant ? std::nullopt : std::optional(number);
  }

  std::uint32_t number_of(std::string_view id) {
    if (size() != 0 && (*this)[last_] == id) return last_;  // files are often sorted by user
    std::uint32_t& slot = slots_[slot_of(id)];
    if (slot != vacant) return last_ = slot;
    last_ = slot = size();
    text_.append(id).push_back('\0');
    starts_.push_back(text_.size());
    if (std::size_t{size()} * 2 > slots_.size()) {
      slots_.assign(slots_.size() * 2, vacant);
      for (std::uint32_t number = 0; number < size(); ++number) slots_[slot_of((*this)[number])] = number;
    }
    return last_;
  }

 private:
  static constexpr std::uint32_t vacant = UINT32_MAX;

  std::size_t slot_of(std::string_view id) const noexcept {
    for (std::size_t at = std::hash<std::string_view>()(id);; ++at) {
      const std::size_t slot = at & (slots_.size() - 1);
      if (slots_[slot] == vacant || (*this)[slots_[slot]] == id) return slot;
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

  bool has_ids() const noexcept { return user_ids.size() != 0; }
  std::string user_id(std::uint32_t user) const { return id_in(user_ids, user); }
  std::string item_id(std::uint32_t item) const { return id_in(item_ids, item); }
  std::optional<std::uint32_t> find_user(std::string_view id) const { return find_in(user_ids, users, id); }
  std::optional<std::uint32_t> find_item(std::string_view id) const { return find_in(item_ids, items, id); }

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

 private:
  static std::string id_in(const id_table& ids, std::uint32_t number) {
    return ids.size() == 0 ? std::to_string(number) : std::string(ids[number]);
  }

  static std::optional<std::uint32_t> find_in(const id_table& ids, std::uint32_t count, std::string_view id) {
    if (ids.size() != 0) return ids.find(id);
    std::uint32_t number = count;
    std::from_chars(id.data(), id.data() + id.size(), number);
    return number < count && std::to_string(number) == id ? std::optional(number) : std::nullopt;
  }
};

}  // namespace embedding
