// Orders lockstep's calls on libtorch's current stream, and names the user's line in them.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdint>
#include <type_traits>

#include "lockstep/communicator.hpp"

namespace lockstep::detail {

/// The cudaStream_t. c10 gives it without CUDA's headers, so a libtorch for the CPU compiles this too.
template <class Stream>
auto native_stream(const Stream& stream, int /*preferred*/) -> decltype(stream.native_handle()) {
  return stream.native_handle();
}

// NOLINTNEXTLINE(readability-redundant-declaration): libtorch declares it only under USE_CUDA
extern "C" std::int32_t aoti_torch_get_current_cuda_stream(std::int32_t gpu, void** stream);

/// For an older libtorch, and only for the current stream.
template <class Stream>
void* native_stream(const Stream& stream, long /*fallback*/) {
  void* handle = nullptr;
  if (aoti_torch_get_current_cuda_stream(stream.device_index(), &handle) == 0) return handle;
  throw error(error_kind::system, "libtorch cannot name its current CUDA stream");
}

inline at::Device torch_device_of(const any_comm& comm) {
  const int gpu = gpu_of(comm);
  return gpu < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(gpu));
}

/// A communicator, as libtorch sees it.
template <class Transport>
struct torch_world : communicator<Transport> {
  using stream_type = typename Transport::stream_type;

  explicit torch_world(const communicator<Transport>& world)
      : communicator<Transport>(world), comm(*access::state(world)), device(torch_device_of(comm)) {}

  /// For a call on the stream where libtorch queues this thread's work.
  call_options<stream_type> at(call_site site) const {
    if constexpr (std::is_pointer_v<stream_type>) {
      const c10::Stream stream = c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(device);
      return {static_cast<stream_type>(native_stream(stream, 0)), site.file, site.line};
    } else {
      return {site.file, site.line};
    }
  }

  template <class... Pieces>
  [[noreturn]] void refuse(const Pieces&... pieces) const {
    throw error(error_kind::usage, this->job().rank(), concat(pieces...));
  }

  template <class... Pieces>
  void warn(const Pieces&... pieces) const {
    detail::warn(comm, concat(pieces...));
  }

  const any_comm& comm;
  at::Device device;
};

}  // namespace lockstep::detail
