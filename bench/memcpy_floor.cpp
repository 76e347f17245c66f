// The floor under bench/all_reduce: every rank copies as many bytes within its own memory, all at once.
#include <cstring>

#include "ranks.hpp"

int main(int argc, char** argv) {
  CLI::App flags("Times memcpy on every rank at once");
  return bench::run(flags, argc, argv, [](lockstep::job& job, bool json) {
    const auto world = lockstep::host::connect(job);
    for (const std::size_t bytes : bench::all_reduce_bytes) {
      // Whole pages apart: on some CPUs memcpy is many times slower between two neighbours on the heap.
      const std::size_t count = bytes / sizeof(float);
      std::vector<float> both(2 * count);
      float* const from = both.data();
      float* const to = from + count;
      const double seconds = bench::median_seconds(
          world, bench::runs_for(bytes), [&] { bench::write_input(from, count, 0); },
          [&] { std::memcpy(to, from, bytes); });
      bench::require_mean(to, count, 1);
      if (world.rank() != 0) continue;
      std::printf(json ? "{\"bytes\":%zu,\"median_us\":%.3f}\n" : "%10zu bytes %12.3f us\n", bytes, seconds * 1e6);
    }
  });
}
