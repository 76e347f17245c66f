// With --wrap=NAME the linker sends the program's calls of NAME here. meson.build lists the names.
#include "gpu_calls.hpp"

#include <cuda_runtime_api.h>
#include <nccl.h>

namespace {

thread_local bench::gpu_calls counted;
thread_local int group_depth = 0;
thread_local bool group_is_counted = false;

void count_collective() {
  ++counted.collectives;
  if (!group_is_counted) ++counted.launches;
  group_is_counted = group_depth > 0;
}

void leave_group() {
  if (--group_depth == 0) group_is_counted = false;
}

}  // namespace

bench::gpu_calls bench::calls_of_this_thread() { return counted; }
bool bench::gpu_is_real() { return true; }

// NOLINTBEGIN(bugprone-macro-parentheses)
#define WRAP(name, action, parameters, arguments)                      \
  extern "C" decltype(name) __real_##name;                             \
  extern "C" auto __wrap_##name parameters->decltype(name arguments) { \
    action;                                                            \
    return __real_##name arguments;                                    \
  }
// NOLINTEND(bugprone-macro-parentheses)

using std::size_t;
using type = ncclDataType_t;

WRAP(ncclGroupStart, ++group_depth, (), ())
WRAP(ncclGroupEnd, leave_group(), (), ())
WRAP(ncclAllReduce, count_collective(),
     (const void* from, void* to, size_t count, type of, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream),
     (from, to, count, of, op, comm, stream))
WRAP(ncclReduceScatter, count_collective(),
     (const void* from, void* to, size_t count, type of, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream),
     (from, to, count, of, op, comm, stream))
WRAP(ncclReduce, count_collective(),
     (const void* from, void* to, size_t count, type of, ncclRedOp_t op, int root, ncclComm_t comm,
      cudaStream_t stream),
     (from, to, count, of, op, root, comm, stream))
WRAP(ncclBroadcast, count_collective(),
     (const void* from, void* to, size_t count, type of, int root, ncclComm_t comm, cudaStream_t stream),
     (from, to, count, of, root, comm, stream))
WRAP(ncclAllGather, count_collective(),
     (const void* from, void* to, size_t count, type of, ncclComm_t comm, cudaStream_t stream),
     (from, to, count, of, comm, stream))
WRAP(ncclSend, count_collective(),
     (const void* from, size_t count, type of, int peer, ncclComm_t comm, cudaStream_t stream),
     (from, count, of, peer, comm, stream))
WRAP(ncclRecv, count_collective(), (void* to, size_t count, type of, int peer, ncclComm_t comm, cudaStream_t stream),
     (to, count, of, peer, comm, stream))

// The library launches every kernel with cudaLaunchKernelEx, a template over this function.
WRAP(cudaLaunchKernelExC, ++counted.kernels, (const cudaLaunchConfig_t* config, const void* kernel, void** arguments),
     (config, kernel, arguments))
// It is what marks a call's end if the driver cannot write a value, and costs more than a kernel.
WRAP(cudaLaunchHostFunc, ++counted.kernels, (cudaStream_t stream, cudaHostFn_t function, void* data),
     (stream, function, data))
WRAP(cudaMemsetAsync, ++counted.kernels, (void* to, int byte, size_t bytes, cudaStream_t stream),
     (to, byte, bytes, stream))
