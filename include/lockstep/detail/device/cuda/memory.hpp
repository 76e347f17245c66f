// GPU and pinned memory whose owner may let go of it while the queue still uses it.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "lockstep/detail/device/cuda/poll.hpp"
#include "lockstep/detail/device/cuda/runtime.hpp"

namespace lockstep::detail {

/// Two streams and the allocations used on them. `cudaFree` waits for the whole GPU, which never ends if a
/// collective has lost its peer, so a block is freed only when the streams are idle.
class cuda_heap {
 public:
  /// `cudaFree` also waits for GPUs that this process has mapped, where another rank's collective may be waiting
  /// for this one. So if ranks share the process, the heap `keeps_blocks` for reuse, and frees them only as it ends.
  cuda_heap(int gpu, bool keeps_blocks) : gpu_(gpu), keeps_blocks_(keeps_blocks) {
    make_current(gpu);
    stream_ = make_urgent_stream();
    side_stream_ = make_urgent_stream();
  }
  cuda_heap(const cuda_heap&) = delete;
  cuda_heap& operator=(const cuda_heap&) = delete;

  /// The memory of work that stays stuck is never freed.
  ~cuda_heap() {
    drain();
    keeps_blocks_ = false;
    free_released();
  }

  int gpu() const noexcept { return gpu_; }
  cudaStream_t stream() const noexcept { return stream_.get(); }
  cudaStream_t side_stream() const noexcept { return side_stream_.get(); }

  /// Gives work that was aborted a moment to end. Returns whether the streams are idle.
  bool drain(std::chrono::nanoseconds limit = std::chrono::seconds(1)) const noexcept {
    return poll_until([&] { return is_idle(); }, limit);
  }

  void* allocate(std::size_t bytes, bool pinned) {
    make_current(gpu_);
    const relaxed_capture_mode relaxed;
    const std::lock_guard lock(mutex_);
    free_released();
    for (block& each : blocks_) {
      const bool fits = each.pinned == pinned && each.bytes >= bytes && each.bytes / 2 <= bytes;
      if (!each.spare || !fits) continue;
      each.released = each.spare = false;
      return each.data;
    }
    blocks_.reserve(blocks_.size() + 1);
    void* data = nullptr;
    const cudaError_t status = pinned ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes);
    if (status != cudaSuccess) {
      throw_cuda_error(status,
                       concat("allocate ", bytes, pinned ? " pinned bytes for" : " bytes on", " GPU ", gpu_).c_str());
    }
    blocks_.push_back({data, bytes, pinned, false, false});
    return data;
  }

  void release(void* data) noexcept {
    const std::lock_guard lock(mutex_);
    for (block& each : blocks_) each.released = each.released || each.data == data;
    free_released();
  }

  /// Puts off all freeing until as many calls of `let_go`.
  void hold() noexcept {
    const std::lock_guard lock(mutex_);
    ++holds_;
  }

  void let_go() noexcept {
    const std::lock_guard lock(mutex_);
    --holds_;
    free_released();
  }

 private:
  struct block {
    void* data;
    std::size_t bytes;
    bool pinned;
    bool released;
    bool spare;  // Released, and since then the stream has been idle and no graph has lived.
  };

  bool is_idle() const noexcept {
    const relaxed_capture_mode relaxed;
    return !is_capturing(stream()) && !is_pending(cudaStreamQuery(stream())) &&
           !is_pending(cudaStreamQuery(side_stream()));
  }

  void free_released() noexcept {
    const auto is_released = [this](const block& each) { return each.released && !(keeps_blocks_ && each.spare); };
    if (holds_ != 0 || std::none_of(blocks_.begin(), blocks_.end(), is_released)) return;
    if (!is_idle()) return;
    const relaxed_capture_mode relaxed;
    if (keeps_blocks_) {
      for (block& each : blocks_) each.spare = each.released;
      return;
    }
    cudaSetDevice(gpu_);  // On a new thread, freeing would otherwise create a context on GPU 0.
    std::size_t kept = 0;
    for (const block& each : blocks_) {
      if (!each.released) {
        blocks_[kept++] = each;
      } else if (each.pinned) {
        cudaFreeHost(each.data);
      } else {
        cudaFree(each.data);
      }
    }
    blocks_.resize(kept);
  }

  int gpu_;
  bool keeps_blocks_;
  cuda_owner<cudaStream_t> stream_;
  cuda_owner<cudaStream_t> side_stream_;
  std::mutex mutex_;
  std::vector<block> blocks_;
  std::size_t holds_ = 0;
};

class cuda_memory {
 public:
  cuda_memory() noexcept = default;
  cuda_memory(std::shared_ptr<cuda_heap> heap, std::size_t bytes, bool pinned)
      : heap_(std::move(heap)), data_(bytes == 0 ? nullptr : heap_->allocate(bytes, pinned)), size_(bytes) {}
  cuda_memory(cuda_memory&& other) noexcept { swap(other); }
  cuda_memory& operator=(cuda_memory&& other) noexcept {
    cuda_memory(std::move(other)).swap(*this);
    return *this;
  }
  ~cuda_memory() {
    if (data_ != nullptr) heap_->release(data_);
  }

  void* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }

 private:
  void swap(cuda_memory& other) noexcept {
    heap_.swap(other.heap_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  std::shared_ptr<cuda_heap> heap_;
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace lockstep::detail
