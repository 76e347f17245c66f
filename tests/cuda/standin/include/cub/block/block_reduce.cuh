// Stands in for CUB's block sum. As in CUB, only thread 0 gets the result; here it is the last to run.
#pragma once

#include <array>
#include <cstddef>

#include "cuda_runtime.h"

namespace cub {

template <class T, int Threads>
class BlockReduce {
 public:
  using TempStorage = std::array<T, static_cast<std::size_t>(Threads)>;

  explicit BlockReduce(TempStorage& storage) : storage_(storage) {}

  T Sum(T mine) {
    storage_.at(threadIdx.x) = mine;
    if (threadIdx.x != 0) return T{0xbad};
    T sum{};
    for (const T each : storage_) sum += each;
    return sum;
  }

 private:
  TempStorage& storage_;
};

}  // namespace cub
