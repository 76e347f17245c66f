// What a step timer gives for a span of time that has begun, and takes back to end it.
#pragma once

#include <cstdint>

namespace lockstep::detail {

/// The default one names no span, as when the step is not being timed.
struct open_span {
  std::uint64_t step = 0;
  std::uint32_t index = 0;
};

}  // namespace lockstep::detail
