// Lets a GPU communicator take tensors in host memory, by carrying them to the device and back.
#pragma once

#include <cstring>

#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

template <class Transport>
class host_bridge {
 public:
  using device_type = typename Transport::device_type;

  /// Runs `work(in, out)` as a task on `stream`, on slices in the device's memory. `in` and `out` may
  /// be the same tensor, or undefined. If either has to be carried, this blocks.
  template <class Work>
  void run(channel<Transport>& link, typename device_type::stream_type stream, const tensor_view& in,
           const tensor_view& out, const Work& work) {
    device_type& device = link.device();
    if constexpr (device_type::kind != memory_kind::host) {
      if (is_carried(in) || is_carried(out)) return carry(link, stream, in, out, work);
    }
    device.enqueue(stream, [&] { work(slice_of(in), slice_of(out)); });
  }

 private:
  static bool is_carried(const tensor_view& view) noexcept {
    return view.defined() && view.memory() == memory_kind::host;
  }

  template <class Work>
  void carry(channel<Transport>& link, typename device_type::stream_type stream, const tensor_view& in,
             const tensor_view& out, const Work& work) {
    device_type& device = link.device();
    if (device.capturing(stream)) {
      link.refuse("a collective on host memory waits for the GPU, so a graph cannot capture it; pass a device_view");
    }
    const bool in_place = &in == &out;
    const std::size_t in_bytes = is_carried(in) ? in.size_bytes() : 0;
    const std::size_t out_bytes = is_carried(out) ? out.size_bytes() : 0;
    const std::size_t out_offset = in_place ? 0 : round_up<std::size_t>(in_bytes, 256);
    const std::size_t bytes = round_up<std::size_t>(out_offset + out_bytes + 1, 4096);
    auto* const on_device = static_cast<std::byte*>(reserve(device, scratch_, bytes));
    if (pinned_.size() < bytes) pinned_ = device.allocate_host(bytes);
    auto* const pinned = static_cast<std::byte*>(pinned_.data());

    slice from = slice_of(in);
    slice to = slice_of(out);
    if (is_carried(in)) from.data = on_device;
    if (is_carried(out)) to.data = on_device + out_offset;
    if (in_bytes != 0) std::memcpy(pinned, in.data(), in_bytes);
    device.enqueue(stream, [&] {
      if (in_bytes != 0) device.copy(on_device, pinned, in_bytes);
      work(from, to);
      if (out_bytes != 0) device.copy(pinned + out_offset, to.data, out_bytes);
    });
    device.wait();
    if (out_bytes != 0 && !out.read_only()) std::memcpy(out.data(), pinned + out_offset, out_bytes);
  }

  typename device_type::memory scratch_;
  typename device_type::memory pinned_;
};

}  // namespace lockstep::detail
