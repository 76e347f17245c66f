// A copy of all gradients in fp32 (fp64 for fp64), laid out by bucket, for sums that the library keeps.
#pragma once

#include <vector>

#include "lockstep/detail/engine/bucket_plan.hpp"

namespace lockstep::detail {

template <class Device>
class gradient_sums {
 public:
  gradient_sums(Device& device, const bucket_plan& plan) {
    const auto room_for = [](const bucket& each) {
      return round_up<std::size_t>(each.count * size_of(arithmetic_type(each.type)), 256);
    };
    std::size_t bytes = 256;
    for (const bucket& each : plan) bytes += room_for(each);
    memory_ = device.allocate(bytes);
    auto* next = static_cast<std::byte*>(memory_.data());
    for (const bucket& each : plan) {
      buckets_.push_back({next, each.count, arithmetic_type(each.type)});
      next += room_for(each);
    }
  }

  const slice& operator[](std::size_t bucket_index) const noexcept { return buckets_[bucket_index]; }
  std::size_t memory_bytes() const noexcept { return memory_.size(); }

 private:
  typename Device::memory memory_;
  std::vector<slice> buckets_;
};

}  // namespace lockstep::detail
