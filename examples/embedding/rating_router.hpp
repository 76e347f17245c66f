// Hands each rating of a step to the rank that owns its user's row. A rating is 12 bytes, and the row and its
// gradient, which then stay where they are, are 40 times that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include "embedding/ratings.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

class rating_router {
 public:
  /// Replaces `ratings` with those of the global batch whose users this rank owns. Every rank must call it.
  template <class Transport>
  void route(const lockstep::communicator<Transport>& world, std::vector<rating>& ratings) {
    const auto ranks = static_cast<std::uint32_t>(world.size());
    sent_.assign(ranks, 0);
    for (const rating& each : ratings) sent_[each.user % ranks] += sizeof each;
    next_.resize(ranks);
    std::exclusive_scan(sent_.begin(), sent_.end(), next_.begin(), std::size_t{0});
    by_owner_.resize(ratings.size());
    for (const rating& each : ratings) {
      std::size_t& next = next_[each.user % ranks];
      by_owner_[next / sizeof each] = each;
      next += sizeof each;
    }
    received_.resize(ranks);
    world.all_to_all(sent_, received_);
    ratings.resize(std::accumulate(received_.begin(), received_.end(), std::size_t{0}) / sizeof(rating));
    world.all_to_all(bytes_of(by_owner_), sent_, bytes_of(ratings), received_);
  }

 private:
  static lockstep::tensor_view bytes_of(std::vector<rating>& ratings) noexcept {
    return lockstep::host_view(ratings.data(), ratings.size() * sizeof(rating), lockstep::dtype::u8);
  }

  std::vector<rating> by_owner_;
  std::vector<std::size_t> sent_;  // in bytes, as are the next two
  std::vector<std::size_t> received_;
  std::vector<std::size_t> next_;
};

}  // namespace embedding
