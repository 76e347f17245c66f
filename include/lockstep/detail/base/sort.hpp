// Sorting for set-up code. Each use of std::sort would add a tenth of a second to the compilation of every program.
#pragma once

#include <algorithm>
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
  // A model's tensors mostly come in order or in reverse, and qsort is no quicker for that.
  if (values.size() > 1 && values.back() < values.front()) std::reverse(values.begin(), values.end());
  if (std::is_sorted(values.begin(), values.end())) return;
  std::qsort(values.data(), values.size(), sizeof(T), [](const void* left, const void* right) {
    const T& a = *static_cast<const T*>(left);
    const T& b = *static_cast<const T*>(right);
    return a < b ? -1 : b < a ? 1 : 0;
  });
}

}  // namespace lockstep::detail
