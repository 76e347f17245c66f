// Counts calls to operator new. It replaces that operator, so one file of a program may include it.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <new>

#include "support/allocation_count.hpp"

// NOLINTBEGIN(misc-definitions-in-headers)
void* operator new(std::size_t bytes) {
  ++test::allocations_of_this_thread();
  if (bytes > test::largest_allocation_of_this_thread()) test::largest_allocation_of_this_thread() = bytes;
  if (void* memory = std::malloc(bytes == 0 ? 1 : bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes == 0 ? 1 : bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(misc-definitions-in-headers)
