// Times an fp32 mean, in place, in the caller's memory and in the library's.
#include "ranks.hpp"

int main(int argc, char** argv) {
  CLI::App flags("Times all-reduce over shared memory");
  std::vector<std::size_t> sizes(bench::all_reduce_bytes.begin(), bench::all_reduce_bytes.end());
  flags.add_option("--bytes", sizes, "The sizes to time")->check(CLI::Range(std::size_t{4}, std::size_t{1} << 36U));
  return bench::run(flags, argc, argv, [&](lockstep::job& job, bool json) {
    const auto world = lockstep::host::connect(job);
    for (const std::size_t bytes : sizes) {
      for (const char* memory : {"caller", "library"}) {
        // The caller's memory is aligned as malloc leaves it.
        const bool is_callers = memory == std::string("caller");
        std::vector<float> own(is_callers ? bytes / 4 : 0);
        bench::buffer shared(is_callers ? 0 : bytes / 4, bench::allocator_for(memory, world));
        float* const data = is_callers ? own.data() : shared.data();
        const double seconds = bench::median_seconds(
            world, bench::runs_for(bytes), [&] { bench::write_input(data, bytes / 4, world.rank().value()); },
            [&] { world.all_reduce(lockstep::host_view(data, bytes / 4), lockstep::reduce_op::mean); });
        bench::require_mean(data, bytes / 4, world.size());
        if (world.rank() != 0) continue;
        std::printf(json ? "{\"bytes\":%zu,\"memory\":\"%s\",\"median_us\":%.3f}\n" : "%10zu bytes  %-7s %12.3f us\n",
                    bytes, memory, seconds * 1e6);
      }
    }
  });
}
