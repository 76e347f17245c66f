// Kernels that move too little data to need tuning.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "lockstep/cuda/launch.cuh"

namespace lockstep::detail {

template <class Functor>
LOCKSTEP_DETAIL_HIDDEN __global__ void run_once_kernel(Functor functor) {
  functor();
}

template <class Functor>
LOCKSTEP_DETAIL_HIDDEN void run_once(const Functor& functor, cudaStream_t stream) {
  launch(run_once_kernel<Functor>, 1, 1, stream, functor);
}

struct byte_parcel {
  static constexpr std::size_t capacity = 1024;
  unsigned char bytes[capacity];  // NOLINT(*-avoid-c-arrays)
};

template <class Parcel>
LOCKSTEP_DETAIL_HIDDEN __global__ void store_kernel(const __grid_constant__ Parcel parcel, unsigned char* to) {
  to[threadIdx.x] = parcel.bytes[threadIdx.x];
}

/// Sends host bytes as kernel parameters, which CUDA copies at the launch and a capture keeps.
LOCKSTEP_DETAIL_HIDDEN inline void store_by_value(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  byte_parcel parcel{};
  for (std::size_t done = 0; done < bytes; done += byte_parcel::capacity) {
    const std::size_t part = std::min(byte_parcel::capacity, bytes - done);
    std::memcpy(&parcel, static_cast<const unsigned char*>(from) + done, part);
    launch(store_kernel<byte_parcel>, 1, static_cast<unsigned>(part), stream, parcel,
           static_cast<unsigned char*>(to) + done);
  }
}

}  // namespace lockstep::detail
