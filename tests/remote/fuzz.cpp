// The parser of remote calls' messages under libFuzzer:
//   clang++ -std=c++17 -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Iinclude -Itests
//     tests/remote/fuzz.cpp && ./a.out
#include <sanitizer/allocator_interface.h>

#include "remote/message_targets.hpp"

namespace {

thread_local std::size_t largest_allocation = 0;

}  // namespace

/// The first byte seeds the cuts. The second picks a sound frame, which the rest is laid over by exclusive or, or none.
/// So no corpus is needed to get past the header.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const int hooks = __sanitizer_install_malloc_and_free_hooks(
      [](const volatile void* /*memory*/, std::size_t bytes) {
        largest_allocation = std::max(largest_allocation, bytes);
      },
      [](const volatile void* /*memory*/) {});
  static const std::vector<std::string> sound = message_fuzzing::sound_frames();
  if (size < 2) return 0;
  std::string bytes = data[1] % 8U < sound.size() ? sound[data[1] % 8U] : "";
  bytes.resize(std::max(bytes.size(), size - 2));
  for (std::size_t i = 2; i < size; ++i) bytes[i - 2] = static_cast<char>(bytes[i - 2] ^ data[i]);
  largest_allocation = 0;
  message_fuzzing::feed(bytes, data[0] + 1U);
  // A string that grows may double.
  message_fuzzing::expect(hooks != 0 && largest_allocation <= 2 * message_fuzzing::limit, "too much was allocated");
  return 0;
}
