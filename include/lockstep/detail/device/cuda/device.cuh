// A GPU as a Device: memory, a queue of the library's own, and the fused kernels.
#pragma once

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>

#include "lockstep/detail/base/task.hpp"
#include "lockstep/detail/control/monitor.hpp"
#include "lockstep/detail/device/cuda/convert.cuh"
#include "lockstep/detail/device/cuda/memory.hpp"
#include "lockstep/detail/device/cuda/pointer_check.hpp"
#include "lockstep/detail/device/cuda/poll.hpp"
#include "lockstep/detail/device/cuda/quantise.cuh"
#include "lockstep/detail/device/cuda/small_kernels.cuh"

namespace lockstep::detail {

/// Defined in reductions.cuh. If the compiler calls it incomplete, include "lockstep/cuda/cuda.cuh".
struct cuda_reductions;

class nvtx_range {
 public:
  explicit nvtx_range(const char* name) noexcept { nvtxRangePushA(name); }
  ~nvtx_range() { nvtxRangePop(); }
  nvtx_range(const nvtx_range&) = delete;
  nvtx_range& operator=(const nvtx_range&) = delete;
};

/// A task runs at once on the calling thread, and only queues work. Any call makes this GPU the thread's current one.
class cuda_device {
 public:
  using stream_type = cudaStream_t;
  using memory = cuda_memory;
  using event = cuda_owner<cudaEvent_t>;
  using range = nvtx_range;
  static constexpr memory_kind kind = memory_kind::cuda;
  static constexpr std::size_t slices_per_launch = segment_table::capacity;

  /// `shares_process` says that other ranks are threads of this process.
  cuda_device(detail::monitor& job, global_rank rank, int gpu, bool shares_process)
      : monitor_(job), rank_(rank), heap_(std::make_shared<cuda_heap>(gpu, shares_process)) {
    const relaxed_capture_mode relaxed;
    preload_entry::load_all();
  }

  int gpu() const noexcept { return heap_->gpu(); }
  const std::shared_ptr<cuda_heap>& heap() const noexcept { return heap_; }
  cudaStream_t queue() const noexcept { return heap_->stream(); }

  void make_current_here() const { make_current(gpu()); }

  void submit(stream_type after, task work) {
    const std::lock_guard lock(mutex_);
    follow(after);
    run_or_cancel(work);
  }

  void join(stream_type later) {
    const std::lock_guard lock(mutex_);
    make_current(gpu());
    join_side_stream();
    // A capture cannot depend on work outside it, and need not: replays are launched on the queue.
    if (is_capturing(later) && !is_capturing(queue())) return;
    check_cuda(cudaEventRecord(queue_reached_.get(), queue()), "record an event");
    check_cuda(cudaStreamWaitEvent(later, queue_reached_.get(), 0), "make the program's stream wait for lockstep's");
  }

  template <class Work>
  void enqueue(stream_type stream, Work&& work) {
    const std::lock_guard lock(mutex_);
    follow(stream);
    run_or_cancel(work);
    join(stream);
  }

  /// Inside a task: a second stream, for a collective that the queue's next kernels need not wait for. Each of the two
  /// streams now follows what the other holds.
  cudaStream_t fork_side_stream() {
    check_cuda(cudaEventRecord(queue_reached_.get(), queue()), "record an event");
    join_side_stream();
    check_cuda(cudaStreamWaitEvent(heap_->side_stream(), queue_reached_.get(), 0), "order lockstep's two streams");
    is_forked_ = true;
    return heap_->side_stream();
  }

  /// The queue follows all that the second stream holds. `join` and `wait` see to this.
  void join_side_stream() {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(is_forked_, false)) return;
    check_cuda(cudaEventRecord(side_reached_.get(), heap_->side_stream()), "record an event");
    check_cuda(cudaStreamWaitEvent(queue(), side_reached_.get(), 0), "order lockstep's two streams");
  }

  void wait() {
    refuse_under_capture("reading a result on the host");
    make_current(gpu());
    join_side_stream();
    const relaxed_capture_mode relaxed;
    poll_until([&] { return monitor_.failed() || is_complete(cudaStreamQuery(queue())); });
    monitor_.throw_if_failed();  // An aborted collective ends too, with nothing of use.
  }

  /// For a process that goes on after a failure, in which lockstep's abort ends every collective.
  void outlive_failures() noexcept { outlives_failures_ = true; }

  /// For work that no stream of the program's has joined. If the process goes on after a failed job, this waits until
  /// the queue has run out: the program is about to free its tensors, perhaps in the order of its own stream.
  void cancel() noexcept {
    if (!outlives_failures_ || !monitor_.failed() || is_capturing(queue())) return;
    const std::chrono::duration<double> limit(std::min(monitor_.timeout_seconds(), 1e9));
    heap_->drain(std::chrono::duration_cast<std::chrono::nanoseconds>(limit));
  }

  bool capturing(stream_type stream) const {
    make_current(gpu());
    return is_capturing(stream);
  }

  /// Whether the handle names a different stream on each thread.
  static bool is_per_thread(stream_type stream) noexcept {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    if (stream == nullptr) return true;
#endif
    return stream == cudaStreamPerThread;
  }

  /// Of a tensor of the user's: see `pointer_check`.
  std::string misplacement(const void* data, memory_kind viewed_as = kind) {
    return pointers_.misplacement(data, viewed_as, queue());
  }

  memory allocate(std::size_t bytes) const { return {heap_, bytes, false}; }
  memory allocate_host(std::size_t bytes) const { return {heap_, bytes, true}; }

  /// While the result lives, no memory is freed: a graph may hold its address.
  std::shared_ptr<void> keep_memory() const {
    heap_->hold();
    return {nullptr, [heap = heap_](void*) { heap->let_go(); }};
  }

  std::size_t memory_in_use() const {
    make_current(gpu());
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "measure the GPU's memory");
    return total - free;
  }

  void fill(void* to, std::uint8_t byte, std::size_t bytes) const {
    if (bytes != 0) check_cuda(cudaMemsetAsync(to, byte, bytes, queue()), "fill memory");
  }

  void copy(void* to, const void* from, std::size_t bytes) const {
    if (bytes != 0 && to != from)
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue()), "copy memory");
  }

  /// Beyond 16 KiB, and outside a capture, this waits for the queue.
  void store(void* to, const void* from, std::size_t bytes) {
    if (bytes <= largest_store_by_value || is_capturing(queue())) return store_by_value(to, from, bytes, queue());
    through_bounce_buffer(bytes, [&](void* bounce, std::size_t offset, std::size_t part) {
      std::memcpy(bounce, static_cast<const std::byte*>(from) + offset, part);
      copy(static_cast<std::byte*>(to) + offset, bounce, part);
      wait();
    });
  }

  /// Throws a usage error if `from` is misplaced.
  void load(void* to, const void* from, std::size_t bytes) {
    refuse_under_capture("reading a result on the host");
    if (const std::string where = from != nullptr ? misplacement(from) : ""; !where.empty())
      throw error(error_kind::usage, "the data is " + where);
    through_bounce_buffer(bytes, [&](void* bounce, std::size_t offset, std::size_t part) {
      copy(bounce, static_cast<const std::byte*>(from) + offset, part);
      wait();
      std::memcpy(static_cast<std::byte*>(to) + offset, bounce, part);
    });
  }

  /// nvcc needs the functor's type to be in a named namespace, or a public member.
  template <class Functor>
  void run(Functor functor) const {
    static_assert(std::is_trivially_copyable_v<Functor>);
    run_once(functor, queue());
  }

  /// Calls `functor(i)` for each i below `count`, in parallel.
  template <class Functor>
  void run_each(std::size_t count, Functor functor) const {
    static_assert(std::is_trivially_copyable_v<Functor>);
    run_for_each(count, functor, queue());
  }

  // These three also do the work of a rider. One that carries the weights gives the scale itself.
  void pack(slice_list from, slice flat, const double* scale, pack_mode mode, const step_rider& rider = {}) const {
    convert_slices(from, flat, flow::into_flat, {scale, nullptr, nullptr, mode == pack_mode::add, rider}, queue());
  }

  void unpack(slice flat, slice_list to, unpack_options options, const step_rider& rider = {}) const {
    convert_slices(to, flat, flow::out_of_flat, {options.scale, options.non_finite, options.condition, false, rider},
                   queue());
  }

  void scale(slice_list slices, const double* factor, std::uint32_t* non_finite = nullptr,
             const step_rider& rider = {}) const {
    convert_slices(slices, {}, flow::in_place, {factor, non_finite, nullptr, false, rider}, queue());
  }

  void quantise(slice_list slices, const int8_terms& terms, carried_error error, int8_block* out) const {
    launch_quantise(slices, terms, error, out, queue());
  }

  void dequantise(const int8_terms& terms, slice_list to, std::uint32_t* non_finite) const {
    launch_dequantise(terms, to, non_finite, queue());
  }

  // These two are templates so that only a program that calls them has to compile CUB.
  template <class Reductions = cuda_reductions>
  void sum_of_squares(slice_list slices, double* out) const {
    fill(out, 0, sizeof *out);
    Reductions::add_squares(slices, out, {static_cast<double*>(partial_sums_.data()), partial_sum_count}, queue());
  }

  template <class Reductions = cuda_reductions>
  void checksum(slice_list slices, std::uint64_t* out) const {
    fill(out, 0, slices.size() * sizeof *out);
    Reductions::add_checksums(slices, out, queue());
  }

  event make_event() const {
    make_current(gpu());
    return make_cuda_event(cudaEventDefault);
  }

  void record(event& moment) const { record(moment, queue()); }

  /// Under capture the record becomes a node of the graph, so every replay is timed.
  void record(event& moment, stream_type stream) const {
    const unsigned flags = capturing(stream) ? cudaEventRecordExternal : cudaEventRecordDefault;
    check_cuda(cudaEventRecordWithFlags(moment.get(), stream, flags), "record an event");
  }

  bool reached(const event& moment) const {
    const relaxed_capture_mode relaxed;
    return is_complete(cudaEventQuery(moment.get()));
  }

  /// Both events must have been reached.
  double seconds_between(const event& from, const event& to) const {
    const relaxed_capture_mode relaxed;
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, from.get(), to.get()), "time two events");
    return static_cast<double>(milliseconds) / 1000;
  }

  range mark(const char* name) const noexcept { return range(name); }

 private:
  static constexpr std::size_t largest_store_by_value = 16 * 1024;
  static constexpr std::size_t bounce_bytes = 1024 * 1024;
  static constexpr std::size_t partial_sum_count = 2048;  // Fixed, so that every GPU gives the same norm.

  template <class Work>
  void run_or_cancel(Work& work) {
    try {
      work();
    } catch (...) {
      cancel();
      throw;
    }
  }

  void follow(stream_type earlier) {
    make_current(gpu());
    cudaError_t status = cudaEventRecord(caller_reached_.get(), earlier);
    if (status == cudaSuccess) status = cudaStreamWaitEvent(queue(), caller_reached_.get(), 0);
    if (status != cudaSuccess) throw_cuda_error(status, why_not_followed(status));
  }

  LOCKSTEP_DETAIL_COLD static const char* why_not_followed(cudaError_t status) noexcept {
    switch (status) {
      case cudaErrorStreamCaptureInvalidated:
        return "go on with a capture that an earlier call has spoilt, as allocating or waiting for the GPU does";
      case cudaErrorStreamCaptureIsolation:
        return "follow a stream outside the capture; pass the capturing stream, or one that has waited for it";
      default: return "follow the program's stream, which must be alive and have been created after connect";
    }
  }

  void refuse_under_capture(const char* action) const {
    if (!is_capturing(queue())) return;
    throw error(error_kind::usage, rank_,
                concat(action, " waits for the GPU, so a graph cannot capture it; do it after the replay"));
  }

  /// A copy to or from pageable memory would block inside the driver, where no deadline reaches.
  template <class Move>
  void through_bounce_buffer(std::size_t bytes, const Move& move) {
    const std::lock_guard lock(mutex_);
    for (std::size_t offset = 0; offset < bytes; offset += bounce_bytes) {
      move(bounce_.data(), offset, std::min(bounce_bytes, bytes - offset));
    }
  }

  detail::monitor& monitor_;
  global_rank rank_;
  std::shared_ptr<cuda_heap> heap_;
  pointer_check pointers_{gpu()};
  std::recursive_mutex mutex_;
  event caller_reached_ = make_cuda_event();
  event queue_reached_ = make_cuda_event();
  event side_reached_ = make_cuda_event();
  bool is_forked_ = false;
  bool outlives_failures_ = false;
  memory partial_sums_ = allocate(partial_sum_count * sizeof(double));
  memory bounce_ = allocate_host(bounce_bytes);
};

}  // namespace lockstep::detail
