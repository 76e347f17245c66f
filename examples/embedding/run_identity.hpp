// What a resumed run must share with the one that saved the checkpoint.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "embedding/data_set.hpp"
#include "embedding/hash.hpp"
#include "embedding/rating_range.hpp"
#include "embedding/text.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

class run_identity {
 public:
  run_identity(const settings& chosen, const data_set& data, rating_range range)
      : folder_(chosen.shared.checkpoint),
        split_(data.split),
        has_ids_(data.all.has_ids()),
        seed_(chosen.shared.seed),
        range_(range),
        ends_{range.low, range.high} {
    const trainer::options& shared = chosen.shared;
    // Adam's place in its cycle is counted in steps. SGD has no schedule, so its batch may change.
    const std::uint64_t batch = shared.optimizer == "adam" ? shared.batch_size : 0;
    saved_ = now_ = {data.all.users, data.all.items, shared.seed, batch, folder_.empty() ? 0 : hash_of(data.train)};
  }

  /// The split is needed before a checkpoint can be loaded, so the name of an entry tells it.
  static split_by split_of(const lockstep::checkpoint_contents& saved) {
    const auto is_mark = [](const lockstep::stored_tensor& tensor) { return tensor.name == seed_name; };
    return std::any_of(saved.tensors.begin(), saved.tensors.end(), is_mark) ? split_by::ids : split_by::position;
  }

  /// `state` borrows this object.
  void add_to(lockstep::checkpoint& state) {
    state.add({"ratings.identity", saved_});
    state.add({range_name, ends_});
    state.make_optional(range_name);
    if (split_ == split_by::ids) state.add_value(seed_name, seed_);
  }

  rating_range range() const noexcept { return {ends_[0], ends_[1]}; }

  /// Call it after `state` has been loaded. Throws if that is of another run. Returns what the user should be told.
  std::vector<std::string> resume(const lockstep::checkpoint& state) {
    check_data();
    const bool records_range = state.was_loaded(range_name);
    if (!records_range) ends_ = {};
    if (range_.is_set() && range() != range_) refuse(range().text() + ", and this run has " + range_.text());
    std::vector<std::string> notes;
    if (split_ == split_by::position && (has_ids_ || !records_range)) {
      notes.push_back("the checkpoint " + folder_ + " holds out ratings by position, and so does this run");
    }
    if (range() != range_) notes.push_back("took " + range().text() + " from the checkpoint " + folder_);
    return notes;
  }

 private:
  static constexpr const char* range_name = "ratings.y_range";
  static constexpr const char* seed_name = "ratings.held_out_seed";

  void check_data() const {
    const std::array<const char*, 4> names{"a user count of ", "an item count of ", "--seed ", "--batch-size "};
    for (std::size_t i = 0; i < names.size(); ++i) {
      // A checkpoint of Adam may go on with SGD.
      if (saved_[i] == now_[i] || (i == 3 && now_[i] == 0)) continue;
      refuse(concat(names[i], saved_[i], ", and this run has ", now_[i]));
    }
    if (saved_.back() != now_.back()) refuse("other training ratings than this run's, or the same in another order");
  }

  static std::uint64_t hash_of(const std::vector<rating>& rows) noexcept {
    std::uint64_t hash = 0;
    for (const rating& row : rows) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &row.value, sizeof bits);
      hash = fold(hash, fold(std::uint64_t{row.user} << 32U | row.item, bits));
    }
    return hash;
  }

  [[noreturn]] void refuse(const std::string& what) const {
    throw std::runtime_error("the checkpoint " + folder_ + " was saved with " + what +
                             "; match them, or use another folder");
  }

  std::string folder_;
  split_by split_;
  bool has_ids_;
  std::uint64_t seed_;
  rating_range range_;  ///< As the run started.
  std::array<float, 2> ends_;
  std::array<std::uint64_t, 5> now_{};
  std::array<std::uint64_t, 5> saved_{};
};

}  // namespace embedding
