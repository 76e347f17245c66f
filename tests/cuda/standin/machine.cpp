// GPUs, errors, NVTX and kernel launches.
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "cuda/standin/internals.hpp"

namespace standin {
namespace {
thread_local cudaError_t last_error = cudaSuccess;

/// The block that this host thread is running.
struct running_block {
  const std::function<void()>* thread = nullptr;
  unsigned waiting = 0;  ///< The threads that have not begun.
  unsigned lanes_met = 0;
  unsigned warp_most = 0;

  void run_next() {
    const unsigned t = --waiting;
    threadIdx = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
    (*thread)();
  }
};
thread_local running_block running;
}  // namespace

cudaError_t outcome(cudaError_t status) {
  if (status != cudaSuccess && status != cudaErrorNotReady) last_error = status;
  return status;
}

std::uint64_t draw() {
  const api_call call;
  return lockstep::detail::fold(runtime().settings.seed, ++runtime().draws);
}

scoped_machine::scoped_machine(const machine& settings) {
  const api_call call;
  runtime().settings = settings;
  runtime().draws = 0;
  runtime().loaded_kernels.clear();
}

scoped_machine::~scoped_machine() {
  const api_call call;
  runtime().settings = {};
  runtime().faulty_gpus.clear();
}

activity& this_thread() {
  thread_local activity counts;
  return counts;
}

void fault_gpu() {
  const api_call call;
  runtime().faulty_gpus.insert(current_gpu);
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, bool foreign, bool reachable,
                   std::function<void()> thread) {
  const api_call call;
  if (const cudaError_t status = enter_driver(current_gpu); status != cudaSuccess) return status;
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  const unsigned threads = block.x * block.y * block.z;
  const std::size_t blocks = std::size_t{grid.x} * grid.y * grid.z;
  if (blocks == 0 || grid.x > 0x7fffffffU || threads == 0 || threads > 1024)
    return outcome(cudaErrorInvalidConfiguration);
  if (resolve(config.stream)->gpu != current_gpu) return outcome(cudaErrorInvalidResourceHandle);
  if (!reachable) return outcome(cudaErrorIllegalAddress);
  if (!foreign && resolve(config.stream)->urgent && runtime().loaded_kernels.count({current_gpu, kernel}) == 0) {
    std::fputs("a kernel on a stream of high priority, as lockstep's are, must be launched as `preloaded`\n", stderr);
    return outcome(cudaErrorInvalidDeviceFunction);
  }
  if (load_kernel(kernel)) ++this_thread().lazy_loads;
  ++this_thread().kernels;
  return enqueue(config.stream, [=, thread = std::move(thread)] {
    gridDim = grid;
    blockDim = block;
    for (std::size_t b = 0; b < blocks; ++b) {
      blockIdx = {static_cast<unsigned>(b % grid.x), static_cast<unsigned>(b / grid.x % grid.y),
                  static_cast<unsigned>(b / grid.x / grid.y)};
      for (running = {&thread, threads}; running.waiting != 0; running.lanes_met = 0) running.run_next();
    }
  });
}

}  // namespace standin

unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  using standin::running;
  constexpr unsigned lanes = 32;
  const unsigned lane = running.waiting % lanes;
  const uint3 own = threadIdx;
  const bool is_in_turn = mask == ~0U && running.lanes_met++ == lanes - 1 - lane;
  running.warp_most = lane == lanes - 1 ? value : std::max(running.warp_most, value);
  if (is_in_turn && lane != 0) running.run_next();
  if (!is_in_turn || running.lanes_met != lanes) {
    std::fputs("every lane of a warp must call __reduce_max_sync, and only once\n", stderr);
    std::abort();
  }
  threadIdx = own;
  return running.warp_most;
}

const char* cudaGetErrorName(cudaError_t status) {
  switch (status) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorInvalidValue: return "cudaErrorInvalidValue";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorInvalidConfiguration: return "cudaErrorInvalidConfiguration";
    case cudaErrorInsufficientDriver: return "cudaErrorInsufficientDriver";
    case cudaErrorInvalidDevice: return "cudaErrorInvalidDevice";
    case cudaErrorInvalidResourceHandle: return "cudaErrorInvalidResourceHandle";
    case cudaErrorIllegalState: return "cudaErrorIllegalState";
    case cudaErrorNotReady: return "cudaErrorNotReady";
    case cudaErrorIllegalAddress: return "cudaErrorIllegalAddress";
    case cudaErrorStreamCaptureUnsupported: return "cudaErrorStreamCaptureUnsupported";
    case cudaErrorStreamCaptureInvalidated: return "cudaErrorStreamCaptureInvalidated";
    case cudaErrorStreamCaptureMerge: return "cudaErrorStreamCaptureMerge";
    case cudaErrorStreamCaptureUnjoined: return "cudaErrorStreamCaptureUnjoined";
    case cudaErrorStreamCaptureIsolation: return "cudaErrorStreamCaptureIsolation";
    case cudaErrorStreamCaptureUnmatched: return "cudaErrorStreamCaptureUnmatched";
    case cudaErrorStreamCaptureImplicit: return "cudaErrorStreamCaptureImplicit";
    case cudaErrorStreamCaptureWrongThread: return "cudaErrorStreamCaptureWrongThread";
    case cudaErrorInitializationError: return "cudaErrorInitializationError";
    case cudaErrorInvalidDeviceFunction: return "cudaErrorInvalidDeviceFunction";
    case cudaErrorCapturedEvent: return "cudaErrorCapturedEvent";
  }
  return "an unknown error";
}

const char* cudaGetErrorString(cudaError_t status) { return cudaGetErrorName(status); }
cudaError_t cudaPeekAtLastError() { return standin::last_error; }
cudaError_t cudaGetLastError() { return std::exchange(standin::last_error, cudaSuccess); }

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int gpu) {
  const standin::api_call call;
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) return status;
  if (gpu < 0 || gpu >= count) return standin::outcome(cudaErrorInvalidDevice);
  const auto& given = standin::runtime().settings.pci_bus_ids;
  const auto index = static_cast<unsigned>(gpu);
  const auto room = static_cast<std::size_t>(length);
  const int written = index < given.size() ? std::snprintf(id, room, "%s", given[index].c_str())
                                           : std::snprintf(id, room, "0000:%02X:00.0", 0x10 + index);
  return written < length ? cudaSuccess : standin::outcome(cudaErrorInvalidValue);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*gpu*/) {
  *properties = {"stand-in GPU", 2};
  return cudaSuccess;
}

int nvtxRangePushA(const char* /*name*/) {
  ++standin::this_thread().ranges;
  return standin::this_thread().open_ranges++;
}

int nvtxRangePop() { return --standin::this_thread().open_ranges; }
