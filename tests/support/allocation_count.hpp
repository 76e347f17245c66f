// The counts that allocations.hpp keeps, in a program that includes it.
#pragma once

#include <cstddef>

namespace test {

inline std::size_t& allocations_of_this_thread() {
  thread_local std::size_t count = 0;
  return count;
}

/// In bytes. A test may reset it.
inline std::size_t& largest_allocation_of_this_thread() {
  thread_local std::size_t largest = 0;
  return largest;
}

}  // namespace test
