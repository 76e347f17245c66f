// Checked calls of the CUDA runtime, and owners for its handles.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

#include "lockstep/error.hpp"

namespace lockstep::detail {

[[noreturn]] LOCKSTEP_DETAIL_COLD inline void throw_cuda_error(cudaError_t status, const char* action) {
  cudaGetLastError();  // Otherwise the program's next check of its own launch would report it again.
  throw error(error_kind::system,
              concat("CUDA could not ", action, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")"));
}

/// `action` completes "CUDA could not ...".
inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw_cuda_error(status, action);
}

/// Whether a query of a stream or an event found work still queued. That is no error, so it is not left as the last
/// one.
inline bool is_pending(cudaError_t status) noexcept {
  if (status != cudaErrorNotReady) return false;
  if (cudaPeekAtLastError() == cudaErrorNotReady) cudaGetLastError();
  return true;
}

/// The opposite, but throws if the GPU has faulted.
inline bool is_complete(cudaError_t status) {
  if (is_pending(status)) return false;
  check_cuda(status, "run the queued work, the program's own kernels included");
  return true;
}

/// The previous GPU is not restored: on a new thread that would create a context on GPU 0, which is another rank's.
inline void make_current(int gpu) {
  int current = -1;
  if (cudaGetDevice(&current) != cudaSuccess || current != gpu) check_cuda(cudaSetDevice(gpu), "select the GPU");
}

inline bool is_capturing(cudaStream_t stream) noexcept {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(stream, &status) != cudaSuccess) cudaGetLastError();
  return status != cudaStreamCaptureStatusNone;
}

/// While it lives, this thread's queries and allocations do not spoil a capture that some thread has begun.
class relaxed_capture_mode {
 public:
  relaxed_capture_mode() noexcept { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~relaxed_capture_mode() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  relaxed_capture_mode(const relaxed_capture_mode&) = delete;
  relaxed_capture_mode& operator=(const relaxed_capture_mode&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct cuda_deleter {
  void operator()(cudaEvent_t event) const noexcept { cudaEventDestroy(event); }
  void operator()(cudaStream_t stream) const noexcept { cudaStreamDestroy(stream); }
  void operator()(cudaGraph_t graph) const noexcept { cudaGraphDestroy(graph); }
  void operator()(cudaGraphExec_t graph) const noexcept { cudaGraphExecDestroy(graph); }
};

template <class Handle>
using cuda_owner = std::unique_ptr<std::remove_pointer_t<Handle>, cuda_deleter>;

inline cuda_owner<cudaEvent_t> make_cuda_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, flags), "create an event");
  return cuda_owner<cudaEvent_t>(event);
}

/// A stream that the default stream does not serialise with, and whose blocks go ahead of waiting ones.
inline cuda_owner<cudaStream_t> make_urgent_stream() {
  int lowest = 0;
  int highest = 0;
  check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the stream priorities");
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  return cuda_owner<cudaStream_t>(stream);
}

}  // namespace lockstep::detail
