// Sorts, merges and gathers rows on a GPU, for sparse rows and sharded tables. No sum uses atomics, so results repeat.
#pragma once

#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cstddef>
#include <cstdint>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <type_traits>

#include "lockstep/detail/base/buffer.hpp"
#include "lockstep/detail/device/cuda/device.cuh"
#include "lockstep/detail/device/cuda/dtypes.hpp"
#include "lockstep/detail/rows/row_engine.hpp"

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wattributes"  // see LOCKSTEP_DETAIL_HIDDEN

namespace lockstep::detail {

struct write_sort_pairs {
  row_keys source;
  std::uint64_t* keys;
  std::uint32_t* positions;

  __device__ void operator()(std::size_t i) const {
    keys[i] = source(i);
    positions[i] = static_cast<std::uint32_t>(i);
  }
};

struct starts_group {
  const std::uint64_t* sorted;

  LOCKSTEP_DETAIL_HOST_DEVICE std::uint32_t operator()(std::uint32_t i) const {
    return i == 0 || sorted[i] != sorted[i - 1] ? 1 : 0;
  }
};

struct write_groups {
  const std::uint64_t* sorted;
  const std::uint32_t* groups_so_far;
  std::uint32_t n;
  row_groups out;

  __device__ void operator()(std::size_t place) const {
    const auto i = static_cast<std::uint32_t>(place);
    const std::uint32_t group = groups_so_far[i] - 1;
    out.group_of[out.members[i]] = group;
    if (starts_group{sorted}(i) != 0) {
      out.keys[group] = sorted[i];
      out.starts[group] = i;
    }
    if (i + 1 == n) {
      out.starts[group + 1] = n;
      *out.count = group + 1;
    }
  }
};

/// One element of one merged row. Neighbouring threads take neighbouring columns, so their accesses coalesce.
template <class Value, class Sum>
struct merge_element {
  row_merge job;

  __device__ static Sum widened(Value value) {
    if constexpr (std::is_same_v<Value, float16>) {
      return __half2float(__ushort_as_half(value.bits));
    } else if constexpr (std::is_same_v<Value, bfloat16>) {
      return bit_cast<float>(std::uint32_t{value.bits} << 16U);
    } else {
      return static_cast<Sum>(value);
    }
  }

  __device__ void operator()(std::size_t element) const {
    const std::size_t row = element / job.width;
    const std::size_t column = element % job.width;
    const auto scale = static_cast<Sum>(job.scale != nullptr ? *job.scale : 1);
    const std::uint32_t* starts = job.groups.starts + job.first + row;
    Sum& out = static_cast<Sum*>(job.out)[(job.places != nullptr ? job.places[row] : row) * job.width + column];
    const bool resident = job.groups.members[starts[1] - 1] >= job.first_resident;
    const std::uint32_t end = scale != 0 ? starts[1] - (resident ? 1 : 0) : 0;
    Sum sum = resident ? out : 0;
    for (std::uint32_t member = starts[0]; member < end; ++member) {
      sum += widened(static_cast<const Value*>(job.values)[job.groups.members[member] * job.width + column]) * scale;
    }
    out = sum;
  }
};

template <class Source, class Word>
struct gather_word {
  Source source;
  std::size_t row_words;
  Word* out;

  __device__ void operator()(std::size_t word) const {
    out[word] = reinterpret_cast<const Word*>(source(word / row_words))[word % row_words];
  }
};

template <class Word>
struct copy_row_word {
  row_copy job;

  __device__ void operator()(std::size_t word) const {
    const std::size_t row_words = job.row_bytes / sizeof(Word);
    const std::size_t row = word / row_words;
    const std::size_t column = word % row_words;
    reinterpret_cast<Word*>(job.target(row))[column] = reinterpret_cast<const Word*>(job.source(row))[column];
  }
};

template <>
class row_engine<cuda_device> {
 public:
  explicit row_engine(cuda_device& device) noexcept : device_(&device) {}

  LOCKSTEP_DETAIL_HIDDEN void group(const row_keys& keys, std::size_t n, const row_groups& out) {
    if (n == 0) return device_->fill(out.count, 0, sizeof *out.count);
    auto* unsorted = keys_.fit<std::uint64_t>(*device_, 2 * n);
    auto* sorted = unsorted + n;
    auto* numbers = numbers_.fit<std::uint32_t>(*device_, n);  // first the positions, then the running count of groups
    const auto count = static_cast<int>(n);
    device_->run_each(n, write_sort_pairs{keys, unsorted, numbers});
    with_scratch("sort row indices", [&](void* scratch, std::size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(scratch, bytes, unsorted, sorted, numbers, out.members, count, 0,
                                             static_cast<int>(keys.bits()), device_->queue());
    });
    const auto starts =
        thrust::make_transform_iterator(thrust::counting_iterator<std::uint32_t>(0), starts_group{sorted});
    with_scratch("count different rows", [&](void* scratch, std::size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(scratch, bytes, starts, numbers, count, device_->queue());
    });
    device_->run_each(n, write_groups{sorted, numbers, static_cast<std::uint32_t>(n), out});
  }

  LOCKSTEP_DETAIL_HIDDEN void merge(const row_merge& job) const {
    visit_merge_types(job, [&](auto value, auto sum) {
      device_->run_each(job.count * job.width,
                        merge_element<typename decltype(value)::type, typename decltype(sum)::type>{job});
    });
  }

  template <class Source>
  LOCKSTEP_DETAIL_HIDDEN void gather(const Source& source, std::size_t n, std::size_t row_bytes, void* out) const {
    const std::uintptr_t bits = source.address_bits() | reinterpret_cast<std::uintptr_t>(out) | row_bytes;
    if (bits % sizeof(uint4) == 0) return gather_as<uint4>(source, n, row_bytes, out);
    if (bits % sizeof(std::uint32_t) == 0) return gather_as<std::uint32_t>(source, n, row_bytes, out);
    gather_as<std::uint16_t>(source, n, row_bytes, out);
  }

  LOCKSTEP_DETAIL_HIDDEN void copy(const row_copy& job) const {
    const std::uintptr_t bits =
        reinterpret_cast<std::uintptr_t>(job.from) | reinterpret_cast<std::uintptr_t>(job.to) | job.row_bytes;
    if (bits % sizeof(uint4) == 0) return copy_as<uint4>(job);
    if (bits % sizeof(std::uint32_t) == 0) return copy_as<std::uint32_t>(job);
    copy_as<std::uint8_t>(job);
  }

 private:
  template <class Word>
  LOCKSTEP_DETAIL_HIDDEN void copy_as(const row_copy& job) const {
    device_->run_each(job.count * (job.row_bytes / sizeof(Word)), copy_row_word<Word>{job});
  }

  template <class Word, class Source>
  LOCKSTEP_DETAIL_HIDDEN void gather_as(const Source& source, std::size_t n, std::size_t row_bytes, void* out) const {
    const std::size_t row_words = row_bytes / sizeof(Word);
    device_->run_each(n * row_words, gather_word<Source, Word>{source, row_words, static_cast<Word*>(out)});
  }

  /// CUB's protocol: a call with null scratch only says how much it needs.
  template <class Algorithm>
  void with_scratch(const char* action, const Algorithm& algorithm) {
    std::size_t bytes = 0;
    check_cuda(algorithm(nullptr, bytes), action);
    check_cuda(algorithm(scratch_.fit(*device_, bytes + 1), bytes), action);
  }

  cuda_device* device_;
  growing_buffer<cuda_device> keys_;
  growing_buffer<cuda_device> numbers_;
  growing_buffer<cuda_device> scratch_;
};

}  // namespace lockstep::detail

#pragma GCC diagnostic pop
