// Times an fp32 mean, in place, in the caller's memory and in the library's, alone and with a read of the result.
// bench/run also compiles this with the headers of the last release.
#include "all_reduce_method.hpp"
#include "ranks.hpp"

int main(int argc, char** argv) {
  CLI::App flags("Times all-reduce over shared memory");
  std::vector<std::size_t> sizes(bench::all_reduce_bytes.begin(), bench::all_reduce_bytes.end());
  flags.add_option("--bytes", sizes, "The sizes to time")->check(CLI::Range(std::size_t{4}, std::size_t{1} << 36U));
  return bench::run(flags, argc, argv, [&](lockstep::job& job, bool json) {
    const auto world = lockstep::host::connect(job);
    const bench::latency_probe probe(world.rank().value(), world.size());
    const auto barrier = [&] { world.barrier(); };
    for (const std::size_t bytes : sizes) {
      const std::size_t count = bytes / sizeof(float);
      for (const char* memory : {"caller", "library"}) {
        // The caller's memory is aligned as malloc leaves it.
        const bool is_callers = memory == std::string("caller");
        std::vector<float> own(is_callers ? count : 0);
        bench::buffer shared(is_callers ? 0 : count, bench::allocator_for(memory, world));
        float* const data = is_callers ? own.data() : shared.data();
        for (const bool reads : {false, true}) {
          const double before = probe.nanoseconds(barrier);
          const double seconds = bench::median_seconds(
              world, bench::runs_for(bytes), [&] { bench::write_input(data, count, world.rank().value()); },
              [&] {
                world.all_reduce(lockstep::host_view(data, count), lockstep::reduce_op::mean);
                if (reads) bench::read_result(data, count);
              });
          const double after = probe.nanoseconds(barrier);
          bench::require_mean(data, count, world.size());
          if (world.rank() != 0) continue;
          if (json) {
            std::printf("{\"bytes\":%zu,\"memory\":\"%s\",\"read\":%s,\"median_us\":%.3f,\"latency_ns\":[%.0f,%.0f]}\n",
                        bytes, memory, reads ? "true" : "false", seconds * 1e6, before, after);
          } else {
            std::printf("%10zu bytes  %-7s  %-8s %12.3f us\n", bytes, memory, reads ? "and read" : "alone",
                        seconds * 1e6);
          }
        }
      }
    }
  });
}
