// Stands in for CUB's prefix sum.
#pragma once

#include "queued_algorithm.hpp"

namespace cub {

struct DeviceScan {
  template <class Input, class Sum>
  static cudaError_t InclusiveSum(void* scratch, std::size_t& bytes, Input in, Sum* out, int items,
                                  cudaStream_t stream) {
    const bool reachable = standin::is_reachable(out, static_cast<std::size_t>(items) * sizeof(Sum));
    return standin::queue_algorithm(scratch, bytes, items, stream, reachable, [=] {
      Sum sum = 0;
      for (int i = 0; i < items; ++i) out[i] = sum += in[i];
    });
  }
};

}  // namespace cub
