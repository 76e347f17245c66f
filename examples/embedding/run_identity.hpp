// What a resumed run must share with the one that saved the checkpoint.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "embedding/data_set.hpp"
#include "embedding/hash.hpp"
#include "embedding/text.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

class run_identity {
 public:
  run_identity(const settings& chosen, const data_set& data) : folder_(chosen.shared.checkpoint) {
    const trainer::options& shared = chosen.shared;
    // Adam's place in its cycle is counted in steps. SGD has no schedule, so its batch may change.
    const std::uint64_t batch = shared.optimizer == "adam" ? shared.batch_size : 0;
    saved_ = now_ = {data.all.users, data.all.items, shared.seed, batch, folder_.empty() ? 0 : hash_of(data.train)};
  }

  /// `state` borrows this object.
  void add_to(lockstep::checkpoint& state) { state.add({"ratings.identity", saved_}); }

  /// Call it after a checkpoint has been loaded. Throws if that is of another run.
  void check() const {
    const std::array<const char*, 4> names{"a user count of ", "an item count of ", "--seed ", "--batch-size "};
    for (std::size_t i = 0; i < names.size(); ++i) {
      // A checkpoint of Adam may go on with SGD.
      if (saved_[i] == now_[i] || (i == 3 && now_[i] == 0)) continue;
      refuse(concat(names[i], saved_[i], ", and this run has ", now_[i]));
    }
    if (saved_.back() != now_.back()) refuse("other training ratings than this run's, or the same in another order");
  }

 private:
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
  std::array<std::uint64_t, 5> now_{};
  std::array<std::uint64_t, 5> saved_{};
};

}  // namespace embedding
