// The job layer's parsers under libFuzzer:
//   clang++ -std=c++17 -O1 -fsanitize=fuzzer,address,undefined -Iinclude -Itests tests/job/fuzz.cpp && ./a.out
#include "job/parser_targets.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace fuzzing = lockstep::detail::fuzzing;
  if (size > 0) fuzzing::feed(data[0] % fuzzing::targets.size(), {reinterpret_cast<const char*>(data) + 1, size - 1});
  return 0;
}
