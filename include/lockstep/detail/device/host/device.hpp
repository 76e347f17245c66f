// The host as a Device: memory, one ordered queue, and fused pack and unpack. docs/architecture.md
// gives the contract, which the CUDA device meets too.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#include "lockstep/detail/base/arguments.hpp"
#include "lockstep/detail/device/host/quantise.hpp"
#include "lockstep/detail/device/host/reduce.hpp"
#include "lockstep/detail/device/host/stream.hpp"

namespace lockstep::detail {

class host_memory {
 public:
  host_memory() = default;
  explicit host_memory(std::size_t bytes) : data_(::operator new(bytes, alignment), release{bytes}) {}

  void* data() const noexcept { return data_.get(); }
  std::size_t size() const noexcept { return data_ ? data_.get_deleter().bytes : 0; }

 private:
  static constexpr std::align_val_t alignment{256};

  struct release {
    std::size_t bytes;
    void operator()(void* data) const noexcept { ::operator delete(data, alignment); }
  };

  std::unique_ptr<void, release> data_;
};

class host_device {
 public:
  using stream_type = no_stream;
  using memory = host_memory;
  using event = std::chrono::steady_clock::time_point;
  struct range {
    ~range() {}  // NOLINT(*-use-equals-default): not trivial, so that an unused range draws no warning
  };
  static constexpr memory_kind kind = memory_kind::host;

  explicit host_device(bool progress_thread) noexcept : queue_(progress_thread) {}

  void submit(stream_type /*after*/, task work) { queue_.submit(work); }
  void join(stream_type /*later*/) { queue_.join(); }
  void wait() { queue_.join(); }
  bool drop_waiting() noexcept { return queue_.drop_waiting(); }
  void cancel() noexcept { queue_.cancel(); }
  bool capturing(stream_type /*stream*/) const noexcept { return false; }

  template <class Work>
  void enqueue(stream_type /*stream*/, Work&& work) {
    queue_.join();
    work();
  }

  memory allocate(std::size_t bytes) const { return memory(bytes); }
  memory allocate_host(std::size_t bytes) const { return memory(bytes); }
  std::size_t memory_in_use() const noexcept { return 0; }

  void fill(void* to, std::uint8_t byte, std::size_t bytes) const noexcept {
    if (bytes != 0) std::memset(to, byte, bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes) const noexcept { copy_bytes(to, from, bytes); }
  void store(void* to, const void* from, std::size_t bytes) const noexcept { copy_bytes(to, from, bytes); }
  void load(void* to, const void* from, std::size_t bytes) const noexcept { copy_bytes(to, from, bytes); }

  template <class Program>
  void run(Program program) const {
    program();
  }

  template <class Program>
  void run_each(std::size_t count, Program program) const {
    for (std::size_t index = 0; index < count; ++index) program(index);
  }

  void pack(slice_list from, slice flat, const double* scale, pack_mode mode) const noexcept {
    std::size_t offset = 0;
    for (const slice& each : from) {
      convert_elements({each, flat.part(offset, each.count), scale != nullptr ? *scale : 1, mode == pack_mode::add});
      offset += each.count;
    }
  }

  void unpack(slice flat, slice_list to, unpack_options options) const noexcept {
    if (options.condition != nullptr && *options.condition == 0) return;
    const double scale = options.scale != nullptr ? *options.scale : 1;
    std::size_t offset = 0;
    for (const slice& each : to) {
      if (each.data != nullptr &&
          convert_elements({flat.part(offset, each.count), each, scale}, options.non_finite != nullptr)) {
        *options.non_finite = 1;
      }
      offset += each.count;
    }
  }

  void scale(slice_list slices, const double* factor, std::uint32_t* non_finite = nullptr) const noexcept {
    for (const slice& each : slices) {
      if (each.data != nullptr && convert_elements({each, each, *factor}, non_finite != nullptr)) *non_finite = 1;
    }
  }

  void quantise(slice_list slices, const int8_terms& terms, carried_error error, int8_block* out) const noexcept {
    quantise_slices(slices, terms, error, out);
  }

  void dequantise(const int8_terms& terms, slice_list to, std::uint32_t* non_finite) const noexcept {
    if (dequantise_slices(terms, to)) *non_finite = 1;
  }

  void sum_of_squares(slice_list slices, double* out) const noexcept { *out = detail::sum_of_squares(slices); }

  void checksum(slice_list slices, std::uint64_t* out) const noexcept {
    for (std::size_t i = 0; i < slices.size(); ++i) out[i] = checksum_of(slices[i]);
  }

  event make_event() const noexcept { return {}; }
  void record(event& moment, stream_type /*stream*/ = {}) const noexcept { moment = std::chrono::steady_clock::now(); }
  bool reached(const event& /*moment*/) const noexcept { return true; }
  double seconds_between(const event& from, const event& to) const noexcept {
    return std::chrono::duration<double>(to - from).count();
  }
  range mark(const char* /*name*/) const noexcept { return {}; }

 private:
  host_stream queue_;
};

}  // namespace lockstep::detail
