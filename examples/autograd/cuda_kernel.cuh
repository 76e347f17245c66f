// The one CUDA kernel: it gives each cell of an extent to a thread.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>

#include "autograd/kernels.hpp"

namespace autograd {

inline constexpr unsigned threads_per_block = 256;

inline unsigned blocks_for(extent size) {
  return static_cast<unsigned>(std::min<std::size_t>((size.size() + threads_per_block - 1) / threads_per_block, 4096));
}

template <class Kernel>
__global__ void visit_cells_on_gpu(std::size_t cells, std::size_t columns, Kernel work) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; index < cells; index += stride) {
    work({index / columns, index % columns, index});
  }
}

}  // namespace autograd
