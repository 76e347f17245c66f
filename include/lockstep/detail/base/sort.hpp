// Sorting for set-up code. Each use of std::sort would add a tenth of a second to the compilation of every program.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <type_traits>
#include <vector>

namespace lockstep::detail {

struct keyed_index {
  std::uint64_t key;
  std::size_t index;

  bool operator<(const keyed_index& other) const noexcept {
    return key != other.key ? key < other.key : index < other.index;
  }
};

/// By `T`'s `operator<`.
template <class T>
void sort_for_set_up(std::vector<T>& values) noexcept {
  static_assert(std::is_trivially_copyable_v<T>);
  if (values.empty()) return;
  std::qsort(values.data(), values.size(), sizeof(T), [](const void* left, const void* right) {
    const T& a = *static_cast<const T*>(left);
    const T& b = *static_cast<const T*>(right);
    return a < b ? -1 : b < a ? 1 : 0;
  });
}

}  // namespace lockstep::detail
