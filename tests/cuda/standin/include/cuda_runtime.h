// Stands in for CUDA's language extensions, so that a C++ compiler builds the kernels' own source.
// A launch runs its blocks in turn, and a block's threads from the last to the first. There is no
// __syncthreads and no shuffle: a kernel that needs one does not compile. A thread may make one __reduce_max_sync.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

#include "cuda_runtime_api.h"
#include "support/allocation_count.hpp"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned wide = 1, unsigned high = 1, unsigned deep = 1) noexcept : x(wide), y(high), z(deep) {}
};

/// Its alignment lets UBSan catch a misaligned vector access.
struct __attribute__((aligned(16), may_alias)) uint4 {
  unsigned x, y, z, w;
};

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

inline thread_local uint3 threadIdx{};
inline thread_local uint3 blockIdx{};
inline thread_local dim3 blockDim;
inline thread_local dim3 gridDim;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace lockstep::detail {
struct segment_table;
}  // namespace lockstep::detail

namespace standin {

/// Heap allocations made while one lives are the stand-ins', and are not counted against the program.
class runtime_scope {
 public:
  runtime_scope() noexcept = default;
  ~runtime_scope() { test::allocations_of_this_thread() = before_; }
  runtime_scope(const runtime_scope&) = delete;
  runtime_scope& operator=(const runtime_scope&) = delete;

 private:
  std::size_t before_ = test::allocations_of_this_thread();
};

/// Whether a kernel on the current GPU could follow the pointers in an argument.
bool is_reachable(const void* data, std::size_t bytes);
bool is_reachable_argument(const lockstep::detail::segment_table& table);

/// Looks at each word of an object for an address in host memory, in another GPU's, or in freed memory.
bool holds_no_stray_pointer(const void* object, std::size_t bytes);

template <class T>
bool is_reachable_argument([[maybe_unused]] T argument) {
  if constexpr (std::is_pointer_v<T>) {
    return argument == nullptr || is_reachable(argument, 0);
  } else if constexpr (std::is_class_v<T> && alignof(T) >= alignof(void*) && std::is_trivially_copyable_v<T>) {
    // Padding holds what the stack held before, often addresses.
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&argument);
#else
    if (!std::has_unique_object_representations_v<T>) return true;
#endif
    return holds_no_stray_pointer(&argument, sizeof argument);
  } else {
    return true;
  }
}

/// `kernel` is any address that stands for it. One that is not `foreign` is taken for lockstep's if its stream has
/// high priority, and must then have been preloaded.
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, bool foreign, bool reachable,
                   std::function<void()> thread);

}  // namespace standin

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((0 + ... + sizeof(Parameters)) <= 4096);  // NOLINT(*-sizeof-expression)
  const standin::runtime_scope scope;
  return [&](Parameters... copies) {
    return standin::launch(*config, reinterpret_cast<const void*>(kernel), false,
                           (standin::is_reachable_argument(copies) && ...), [=] { kernel(copies...); });
  }(arguments...);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel* kernel) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}

template <class T>
cudaError_t cudaMalloc(T** data, std::size_t bytes) {
  return cudaMalloc(reinterpret_cast<void**>(data), bytes);
}

template <class T>
cudaError_t cudaMallocHost(T** data, std::size_t bytes) {
  return cudaMallocHost(reinterpret_cast<void**>(data), bytes);
}

template <class T>
T atomicAdd(T* address, T value) {
  const T before = *address;
  *address = before + value;
  return before;
}

/// Of a whole warp. It runs the lanes that have yet to get there, each to its end.
unsigned __reduce_max_sync(unsigned mask, unsigned value);

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((std::uint64_t{high} << 32U | low) >> (shift & 31U));
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __double2loint(double value) { return static_cast<int>(__builtin_bit_cast(std::uint64_t, value)); }
inline int __double2hiint(double value) { return static_cast<int>(__builtin_bit_cast(std::uint64_t, value) >> 32U); }
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, std::uint64_t{static_cast<unsigned>(high)} << 32U | static_cast<unsigned>(low));
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __frcp_rn(float a) { return 1 / a; }
inline int __float2int_rn(float a) { return std::isnan(a) ? 0 : static_cast<int>(std::lrint(a)); }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __fma_rn(double a, double b, double c) { return std::fma(a, b, c); }
