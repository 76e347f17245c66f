// Looks now and then at a few elements of the largest gradients, to find those that are nearly all zero.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "lockstep/detail/engine/bound_model.hpp"
#include "lockstep/detail/engine/readback.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

struct zero_count {
  std::uint32_t seen;
  std::uint32_t zeros;
};

struct count_zeros_program {
  const std::uint8_t* elements;
  std::size_t count;
  std::size_t width;
  std::uint64_t seed;
  zero_count* out;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    std::uint64_t state = seed;
    for (int draw = 0; draw < 128; ++draw) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      const std::uint8_t* const element = elements + (state >> 16U) % count * width;
      unsigned bits = element[width - 1] & 0x7FU;  // all but the sign
      for (std::size_t byte = 0; byte + 1 < width; ++byte) bits |= element[byte];
      out->seen += 1;
      out->zeros += bits == 0 ? 1 : 0;
    }
  }
};

/// It never waits for a GPU: a count is read in a later step, once it has arrived.
template <class Device>
class zero_probe {
 public:
  /// Borrows the model, until the next call.
  void bind(device_comm<Device>& comm, const bound_model& model, typename Device::stream_type stream) {
    comm_ = &comm;
    model_ = &model;
    auto& device = comm.device();
    watched_ = 0;
    for (std::size_t index = 0; index < model.size(); ++index) {
      if (watched_ < most_watched) {
        largest_[watched_++] = index;
      } else if (bytes_of(index) > bytes_of(largest_.back())) {
        largest_.back() = index;
      }
      for (std::size_t at = watched_ - 1; at > 0 && bytes_of(largest_[at]) > bytes_of(largest_[at - 1]); --at) {
        std::swap(largest_[at], largest_[at - 1]);
      }
    }
    counts_.emplace(device, count_bytes);
    device.enqueue(stream, [&] { device.fill(counts_->data(), 0, count_bytes); });
  }

  /// After a step, while the gradients hold its result.
  LOCKSTEP_DETAIL_COLD void look(std::uint64_t seed, typename Device::stream_type stream) {
    if (is_awaited()) return;
    auto& device = comm_->device();
    device.enqueue(stream, [&] {
      for (std::size_t at = 0; at < watched_; ++at) {
        const slice gradient = model_->gradient(largest_[at]);
        if (gradient.data == nullptr) continue;
        device.run(count_zeros_program{static_cast<const std::uint8_t*>(gradient.data), gradient.count,
                                       size_of(gradient.type), mix(seed),
                                       static_cast<zero_count*>(counts_->data()) + at});
      }
      counts_->request();
    });
  }

  bool is_awaited() const noexcept { return counts_ && counts_->is_awaited(); }

  LOCKSTEP_DETAIL_COLD void collect() {
    const auto* const arrived = static_cast<const zero_count*>(counts_->take());
    if (arrived == nullptr) return;
    std::uint64_t sparse_bytes = 0;
    std::string_view name;
    float zero_share = 0;
    for (std::size_t at = watched_; at-- > 0;) {
      const zero_count count = arrived[at];
      if (count.seen == 0 || 10 * count.zeros < 9 * count.seen) continue;
      sparse_bytes += bytes_of(largest_[at]);
      zero_share = static_cast<float>(count.zeros) / static_cast<float>(count.seen);
      name = model_->entry(largest_[at]).name;
    }
    comm_->record().note_sparse(sparse_bytes, name, zero_share);
  }

  /// Of the parameters that it watches.
  std::size_t longest_name() const noexcept {
    std::size_t longest = 0;
    for (std::size_t at = 0; at < watched_; ++at) longest = std::max(longest, model_->entry(largest_[at]).name.size());
    return longest;
  }

 private:
  static constexpr std::size_t most_watched = 4;
  static constexpr std::size_t count_bytes = most_watched * sizeof(zero_count);

  std::size_t bytes_of(std::size_t index) const noexcept {
    return model_->trained()[index].count * size_of(model_->trained()[index].type);
  }

  device_comm<Device>* comm_ = nullptr;
  const bound_model* model_ = nullptr;
  std::array<std::size_t, most_watched> largest_{};
  std::size_t watched_ = 0;
  std::optional<readback<Device>> counts_;
};

}  // namespace lockstep::detail
