// The count that allocations.hpp keeps, in a program that includes it.
#pragma once

#include <cstddef>

namespace test {

inline std::size_t& allocations_of_this_thread() {
  thread_local std::size_t count = 0;
  return count;
}

}  // namespace test
