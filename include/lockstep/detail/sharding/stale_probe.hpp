// Notices when a shard has changed between the gather of its unit ahead of time and its use. It never waits for a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/engine/readback.hpp"

namespace lockstep::detail {

struct stale_state {
  std::uint64_t digest;
  std::uint64_t stale_unit;  ///< From 1.
};

/// It looks at a few words only: an update, or a swap of weights, changes nearly all of them.
struct sample_shard_program {
  static constexpr std::size_t samples = 32;

  const unsigned char* bytes;
  std::size_t count;  ///< Of words of four bytes.
  stale_state* state;
  std::uint64_t compared_unit;  ///< From 1; 0 only notes the digest.

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    std::uint64_t digest = 0;
    for (std::size_t i = 0; count != 0 && i < samples; ++i) {
      const unsigned char* const word = bytes + mix(i + 1) % count * 4;
      digest = mix(digest + word[0] + word[1] * 0x100ULL + word[2] * 0x10000ULL + word[3] * 0x1000000ULL);
    }
    if (compared_unit != 0 && digest != state->digest) state->stale_unit = compared_unit;
    state->digest = digest;
  }
};

template <class Device>
class stale_probe {
 public:
  stale_probe(Device& device, typename Device::stream_type stream)
      : device_(device), state_(device, sizeof(stale_state)) {
    device.enqueue(stream, [&] { device.fill(state_.data(), 0, sizeof(stale_state)); });
  }

  // These two run inside tasks, on the same shard of fp32 or fp64.
  void note(const slice& own) { sample(own, 0); }
  void compare(const slice& own, std::size_t unit) {
    sample(own, unit + 1);
    state_.request();
  }

  /// Outside a task, and not while `compare` may run. The unit, once the device has found one that changed.
  std::optional<std::size_t> found() {
    const void* const arrived = state_.take();
    const std::uint64_t unit = arrived != nullptr ? load_unaligned<stale_state>(arrived).stale_unit : 0;
    return unit != 0 ? std::optional<std::size_t>(unit - 1) : std::nullopt;
  }

 private:
  void sample(const slice& own, std::uint64_t compared_unit) {
    device_.run(sample_shard_program{static_cast<const unsigned char*>(own.data), own.bytes() / 4,
                                     static_cast<stale_state*>(state_.data()), compared_unit});
  }

  Device& device_;
  readback<Device> state_;
};

}  // namespace lockstep::detail
