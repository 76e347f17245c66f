// Open MPI's side of bench/all_reduce: an fp32 mean, in place. MPI has no mean, so it sums and then scales.
#include <mpi.h>

#include <cstdio>

#include "harness.hpp"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const float share = 1 / static_cast<float>(ranks);

  for (const std::size_t bytes : bench::all_reduce_bytes) {
    std::vector<float> data(bytes / sizeof(float));
    const double seconds = bench::median_seconds(
        bench::runs_for(bytes), [&] { bench::write_input(data.data(), data.size(), rank); },
        [] { MPI_Barrier(MPI_COMM_WORLD); },
        [&] {
          MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(data.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
          std::transform(data.begin(), data.end(), data.begin(), [share](float sum) { return sum * share; });
        },
        [](std::vector<double>& times) {
          MPI_Allreduce(MPI_IN_PLACE, times.data(), static_cast<int>(times.size()), MPI_DOUBLE, MPI_MAX,
                        MPI_COMM_WORLD);
        });
    bench::require_mean(data.data(), data.size(), ranks);
    if (rank == 0) std::printf("{\"bytes\":%zu,\"median_us\":%.3f}\n", bytes, seconds * 1e6);
  }
  MPI_Finalize();
}
