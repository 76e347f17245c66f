// mpi_all_reduce BYTES...: any MPI's side of bench/all_reduce, in place and into a second buffer.
// MPI has no mean, so it sums and then scales. A reader can scale as it goes, so with a read that pass is not timed.
#include <mpi.h>

#include <cstdio>
#include <string>
#include <vector>

#include "all_reduce_method.hpp"

namespace {

void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

void keep_slowest(std::vector<double>& times) {
  MPI_Allreduce(MPI_IN_PLACE, times.data(), static_cast<int>(times.size()), MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const float share = 1 / static_cast<float>(ranks);
  const bench::latency_probe probe(rank, ranks);

  for (int argument = 1; argument < argc; ++argument) {
    const std::size_t bytes = std::stoul(argv[argument]);
    const std::size_t count = bytes / sizeof(float);
    std::vector<float> input(count);
    std::vector<float> second(count);
    for (const bool in_place : {true, false}) {
      float* const result = in_place ? input.data() : second.data();
      const auto scale = [&] {
        std::transform(result, result + count, result, [share](float sum) { return sum * share; });
      };
      for (const bool reads : {false, true}) {
        const double before = probe.nanoseconds(barrier);
        const double seconds = bench::median_seconds(
            bench::runs_for(bytes), [&] { bench::write_input(input.data(), count, rank); }, barrier,
            [&] {
              MPI_Allreduce(in_place ? MPI_IN_PLACE : input.data(), result, static_cast<int>(count), MPI_FLOAT, MPI_SUM,
                            MPI_COMM_WORLD);
              reads ? bench::read_result(result, count) : scale();
            },
            keep_slowest);
        const double after = probe.nanoseconds(barrier);
        if (reads) scale();
        bench::require_mean(result, count, ranks);
        if (rank != 0) continue;
        std::printf("{\"bytes\":%zu,\"in_place\":%s,\"read\":%s,\"median_us\":%.3f,\"latency_ns\":[%.0f,%.0f]}\n",
                    bytes, in_place ? "true" : "false", reads ? "true" : "false", seconds * 1e6, before, after);
      }
    }
  }
  MPI_Finalize();
}
