// Sorts, merges and gathers rows on the host. Rows lie anywhere in a large table, so every loop prefetches.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/device/host/device.hpp"
#include "lockstep/detail/rows/row_engine.hpp"

namespace lockstep::detail {

template <>
class row_engine<host_device> {
 public:
  explicit row_engine(host_device& /*device*/) noexcept {}

  void group(const row_keys& keys, std::size_t n, const row_groups& out) {
    if (entries_.size() < n) {
      entries_.resize(n + n / 4);
      spare_.resize(entries_.size());
    }
    for (std::size_t i = 0; i < n; ++i) entries_[i] = {keys(i), static_cast<std::uint32_t>(i)};
    sort(n, keys.bits());
    std::uint32_t count = 0;
    std::uint64_t previous = UINT64_MAX;
    for (std::uint32_t i = 0; i < n; ++i) {
      // Written whether or not a group starts here, as a branch on that would often be mispredicted.
      const entry& each = entries_[i];
      out.keys[count] = each.key;
      out.starts[count] = i;
      count += each.key != previous ? 1 : 0;
      previous = each.key;
      out.members[i] = each.position;
      out.group_of[each.position] = count - 1;
    }
    out.starts[count] = static_cast<std::uint32_t>(n);
    *out.count = count;
  }

  void merge(const row_merge& job) const noexcept {
    if (job.count == 0) return;
    visit_merge_types(job, [&](auto value, auto sum) {
      merge_as<typename decltype(value)::type, typename decltype(sum)::type>(job);
    });
  }

  template <class Source>
  void gather(const Source& source, std::size_t n, std::size_t row_bytes, void* out) const noexcept {
    for (std::size_t i = 0; i < n; ++i) {
      if (i + rows_ahead < n) prefetch(source(i + rows_ahead), row_bytes);
      std::memcpy(static_cast<char*>(out) + i * row_bytes, source(i), row_bytes);
    }
  }

  void copy(const row_copy& job) const noexcept {
    for (std::size_t i = 0; i < job.count; ++i) {
      if (i + rows_ahead < job.count) prefetch(job.source(i + rows_ahead), job.row_bytes);
      std::memcpy(job.target(i), job.source(i), job.row_bytes);
    }
  }

 private:
  static constexpr std::size_t rows_ahead = 12;

  struct entry {
    std::uint64_t key;
    std::uint32_t position;
  };

  /// The start of a long row is enough: the hardware follows on from there.
  __attribute__((always_inline)) static void prefetch(const char* row, std::size_t bytes) noexcept {
    const std::size_t last = std::min<std::size_t>(bytes, 512) - 1;
    for (std::size_t at = 0; at < last; at += 64) __builtin_prefetch(row + at);
    __builtin_prefetch(row + last);
  }

  /// A stable radix sort, with fewer buckets for fewer entries.
  void sort(std::size_t n, unsigned key_bits) noexcept {
    constexpr unsigned widest_digit = 11;
    const unsigned passes = divide_rounding_up(key_bits, n < 512 ? 7 : widest_digit);
    const unsigned digit_bits = divide_rounding_up(key_bits, passes);
    const std::size_t mask = (std::size_t{1} << digit_bits) - 1;
    std::array<std::uint32_t, std::size_t{1} << widest_digit> next;  // NOLINT(*-member-init)
    for (unsigned shift = 0; shift < key_bits && n > 1; shift += digit_bits) {
      std::fill_n(next.begin(), mask + 1, 0);
      for (std::size_t i = 0; i < n; ++i) ++next[entries_[i].key >> shift & mask];
      std::uint32_t before = 0;
      for (std::size_t digit = 0; digit <= mask; ++digit) before += std::exchange(next[digit], before);
      for (std::size_t i = 0; i < n; ++i) spare_[next[entries_[i].key >> shift & mask]++] = entries_[i];
      entries_.swap(spare_);
    }
  }

  template <class Value, class Sum, bool Adds>
  static void add_row(const char* from, Sum scale, Sum* to, std::size_t width) noexcept {
    std::size_t column = 0;
    if constexpr (std::is_same_v<Value, float> && std::is_same_v<Sum, float>) {
      using four_floats = float __attribute__((vector_size(16)));
      for (; column + 4 <= width; column += 4) {
        const four_floats term = load_unaligned<four_floats>(from + column * sizeof(float)) * scale;
        store_unaligned(to + column, Adds ? load_unaligned<four_floats>(to + column) + term : term);
      }
    }
    using wide = std::conditional_t<std::is_same_v<Value, double>, double, float>;
    for (; column < width; ++column) {
      const Sum term =
          static_cast<Sum>(static_cast<wide>(load_unaligned<Value>(from + column * sizeof(Value)))) * scale;
      to[column] = Adds ? to[column] + term : term;
    }
  }

  template <class Value, class Sum>
  static void merge_as(const row_merge& job) noexcept {
    const auto scale = static_cast<Sum>(job.scale != nullptr ? *job.scale : 1);
    const std::size_t row_bytes = job.width * sizeof(Value);
    const std::uint32_t* starts = job.groups.starts + job.first;
    // Rows that arrived from other ranks are sorted, and the hardware follows those by itself.
    const std::size_t prefetched_end = job.scale != nullptr ? starts[job.count] : 0;
    const auto row = [&](std::size_t member) {
      return static_cast<const char*>(job.values) + job.groups.members[member] * row_bytes;
    };
    for (std::size_t i = 0; i < job.count; ++i) {
      Sum* out = static_cast<Sum*>(job.out) + (job.places != nullptr ? job.places[i] : i) * job.width;
      if (scale == 0) {
        std::fill_n(out, job.width, Sum{0});
        continue;
      }
      const bool resident = job.groups.members[starts[i + 1] - 1] >= job.first_resident;
      for (std::size_t member = starts[i]; member < starts[i + 1] - (resident ? 1 : 0); ++member) {
        if (member + rows_ahead < prefetched_end) prefetch(row(member + rows_ahead), row_bytes);
        member == starts[i] && !resident ? add_row<Value, Sum, false>(row(member), scale, out, job.width)
                                         : add_row<Value, Sum, true>(row(member), scale, out, job.width);
      }
    }
  }

  std::vector<entry> entries_;
  std::vector<entry> spare_;
};

}  // namespace lockstep::detail
