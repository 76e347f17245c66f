// The floor under bench/all_reduce: every rank copies as many bytes within its own memory, all at once.
#include <cstring>

#include "ranks.hpp"

int main(int argc, char** argv) {
  CLI::App flags("Times memcpy on every rank at once");
  return bench::run(flags, argc, argv, [](lockstep::job& job, bool json) {
    const auto world = lockstep::host::connect(job);
    for (const std::size_t bytes : bench::all_reduce_bytes) {
      std::vector<float> from(bytes / sizeof(float));
      std::vector<float> to(from.size());
      const double seconds = bench::median_seconds(
          world, bench::runs_for(bytes), [&] { bench::write_input(from.data(), from.size(), 0); },
          [&] { std::memcpy(to.data(), from.data(), bytes); });
      bench::require_mean(to.data(), to.size(), 1);
      if (world.rank() != 0) continue;
      std::printf(json ? "{\"bytes\":%zu,\"median_us\":%.3f}\n" : "%10zu bytes %12.3f us\n", bytes, seconds * 1e6);
    }
  });
}
