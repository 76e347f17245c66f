// Tracks which gradients are final, and so which buckets may start. Buckets start in plan order on
// every rank, whatever order the gradients arrive in.
#pragma once

#include <cstddef>
#include <vector>

#include "lockstep/detail/engine/bucket_plan.hpp"

namespace lockstep::detail {

class readiness {
 public:
  /// With `keeps_last`, the last bucket never starts here: it carries what only the end of the step knows.
  readiness(const bucket_plan& plan, std::size_t tensors, bool keeps_last = false)
      : kept_(keeps_last ? 1 : 0), first_bucket_(tensors), arrived_(tensors) {
    std::vector<char> seen(tensors);
    // A bucket waits only for the tensors that first appear in it: earlier buckets waited for the rest.
    for (std::size_t index = 0; index < plan.size(); ++index) {
      needed_.push_back(0);
      for (const bucket_piece& piece : plan[index].pieces) {
        if (seen[piece.tensor] != 0) continue;
        seen[piece.tensor] = 1;
        first_bucket_[piece.tensor] = index + 1;
        ++needed_.back();
      }
    }
    reset();
  }

  void reset() {
    missing_ = needed_;
    std::fill(arrived_.begin(), arrived_.end(), 0);
    next_ = 0;
  }

  bool has_arrived(std::size_t tensor) const { return arrived_[tensor] != 0; }

  void arrive(std::size_t tensor) {
    arrived_[tensor] = 1;
    if (first_bucket_[tensor] != 0) --missing_[first_bucket_[tensor] - 1];
  }

  bool can_start() const noexcept { return next_ + kept_ < missing_.size() && missing_[next_] == 0; }

  /// The index of the bucket that starts now.
  std::size_t start() noexcept { return next_++; }
  std::size_t started() const noexcept { return next_; }

 private:
  std::size_t kept_;
  std::vector<std::size_t> first_bucket_;  // its index plus 1; 0 for an empty tensor
  std::vector<char> arrived_;
  std::vector<std::size_t> needed_;
  std::vector<std::size_t> missing_;
  std::size_t next_ = 0;
};

}  // namespace lockstep::detail
