// Moves a tensor's bytes, in row-major order, between host or GPU memory and a file.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/layout.hpp"
#include "lockstep/detail/checkpoint/file.hpp"

namespace lockstep::detail {

/// Blocking copies from and to a communicator's GPU. All are empty where there is none.
struct gpu_copies {
  std::function<std::string(const void* data)> misplacement;
  std::function<void(void* host_to, const void* from, std::size_t bytes)> download;
  std::function<void(void* to, const void* host_from, std::size_t bytes)> upload;
};

inline void require_reachable(const std::string& name, const tensor_view& view, const gpu_copies& gpu, bool written) {
  const auto refuse = [&](const char* why) {
    throw error(error_kind::usage, concat("the tensor \"", name, "\" ", why));
  };
  if (view.data() == nullptr && view.size() != 0) refuse("has no memory; allocate it first");
  if (written && view.read_only()) refuse("is const, so nothing can be loaded into it");
  if (view.memory() != memory_kind::host && !gpu.download) refuse("is in GPU memory; pass a GPU communicator");
  if (view.memory() == memory_kind::host || view.size() == 0) return;
  if (const std::string where = gpu.misplacement(view.data()); !where.empty()) refuse(("is " + where).c_str());
}

/// Calls `visit(row_major_index, index_in_memory)` for each element.
template <class Visit>
void for_each_element(const tensor_view& view, const Visit& visit) {
  std::array<std::size_t, tensor_view::max_dimensions> strides{};
  std::array<std::size_t, tensor_view::max_dimensions> position{};
  for (std::size_t axis = 0; axis < view.dimensions(); ++axis) strides[axis] = view.stride(axis);
  for (std::size_t index = 0, place = 0; index < view.size(); ++index) {
    visit(index, place);
    for (std::size_t axis = view.dimensions(); axis-- > 0;) {
      place += strides[axis];
      if (++position[axis] < view.extent(axis)) break;
      place -= std::exchange(position[axis], 0) * strides[axis];
    }
  }
}

/// Calls `take(host_bytes, size)` for each chunk of a view, in the order of its memory.
template <class Take>
void for_each_chunk(const tensor_view& view, const gpu_copies& gpu, std::size_t chunk, const Take& take) {
  std::vector<std::byte> downloaded;
  for (std::size_t done = 0; done < view.size_bytes(); done += chunk) {
    const std::size_t bytes = std::min(chunk, view.size_bytes() - done);
    const std::byte* from = static_cast<const std::byte*>(view.data()) + done;
    if (view.memory() != memory_kind::host) {
      downloaded.resize(bytes);
      gpu.download(downloaded.data(), from, bytes);
      from = downloaded.data();
    }
    take(from, bytes);
  }
}

/// `file` is anything with an `append(bytes, size)`.
template <class Output>
void append_tensor(Output& file, const tensor_view& view, const gpu_copies& gpu) {
  const bool permuted = !is_row_major(view);
  const std::size_t width = size_of(view.type());
  for_each_chunk(view, gpu, permuted ? view.size_bytes() : file_chunk_bytes,
                 [&](const std::byte* from, std::size_t bytes) {
                   std::vector<std::byte> ordered(permuted ? bytes : 0);
                   if (permuted) {
                     for_each_element(view, [&](std::size_t index, std::size_t place) {
                       std::memcpy(&ordered[index * width], from + place * width, width);
                     });
                   }
                   file.append(permuted ? ordered.data() : from, bytes);
                 });
}

/// Fills a view, a chunk at a time, from `source(host_to, first_element, elements)`.
inline void fill_tensor(const tensor_view& view, const gpu_copies& gpu,
                        const std::function<void(std::byte*, std::size_t, std::size_t)>& source) {
  const bool permuted = !is_row_major(view);
  const bool on_host = view.memory() == memory_kind::host;
  const std::size_t width = size_of(view.type());
  const std::size_t chunk = permuted ? view.size() : file_chunk_bytes / width;
  std::vector<std::byte> staged;
  for (std::size_t done = 0; done < view.size(); done += chunk) {
    const std::size_t count = std::min(chunk, view.size() - done);
    std::byte* const place_in_view = static_cast<std::byte*>(view.data()) + done * width;
    staged.resize(on_host ? 0 : count * width);
    std::byte* const to = on_host ? place_in_view : staged.data();
    std::vector<std::byte> ordered(permuted ? count * width : 0);
    source(permuted ? ordered.data() : to, done, count);
    if (permuted) {
      for_each_element(view, [&](std::size_t index, std::size_t place) {
        std::memcpy(to + place * width, &ordered[index * width], width);
      });
    }
    if (!on_host) gpu.upload(place_in_view, to, count * width);
  }
}

}  // namespace lockstep::detail
