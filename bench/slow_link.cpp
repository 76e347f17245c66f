// Times a step over a network: without overlap, with it, and with a half-precision wire. bench/slow-link
// runs it between two network namespaces.
#include "lockstep/mpi/communicator.hpp"
#include "model_shapes.hpp"
#include "ranks.hpp"

namespace {

/// Keeps the core busy, as backward would, for a fixed amount of work.
void compute(std::size_t rounds) {
  volatile std::uint64_t state = 0;
  for (std::size_t round = 0; round < rounds; ++round) state = lockstep::detail::mix(state + round);
}

struct variant {
  const char* name;
  bool communicates;
  bool overlaps;
  lockstep::dtype wire;
};

double time_step(const lockstep::mpi::communicator& world, const variant& chosen, std::size_t bucket_bytes) {
  std::vector<std::vector<float>> values;
  std::vector<std::vector<float>> gradients;
  for (const std::size_t size : bench::resnet50_sizes()) {
    values.emplace_back(size);
    gradients.emplace_back(size);
  }
  lockstep::parameters parameters;
  for (std::size_t i = 0; i < values.size(); ++i) parameters.add(std::to_string(i), values[i], gradients[i]);
  lockstep::data_parallel_options options;
  options.wire_type = chosen.wire;
  options.bucket_bytes = bucket_bytes;
  lockstep::data_parallel replica(world, parameters, options);

  const auto step = [&] {
    if (chosen.overlaps) replica.begin(lockstep::mean_over(32));
    for (std::size_t i = gradients.size(); i-- > 0;) {
      compute(4 * gradients[i].size());
      bench::write_input(gradients[i].data(), gradients[i].size(), world.rank().value());
      if (chosen.overlaps) replica.ready(lockstep::slot(i));
    }
    if (chosen.communicates) chosen.overlaps ? replica.finish() : replica.synchronize(lockstep::mean_over(32));
  };
  const double seconds = bench::median_seconds(world, 3, [] {}, step);
  // fp16 holds these inputs and their mean exactly.
  for (const std::vector<float>& gradient : gradients) {
    if (chosen.communicates) bench::require_mean(gradient.data(), gradient.size(), world.size());
  }
  return seconds;
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App flags("Times a step with ResNet-50's gradients over MPI; start it with mpirun, on two ranks");
  std::size_t bucket_bytes = 0;
  flags.add_option("--bucket-bytes", bucket_bytes, "0 lets the library choose");
  return bench::run(
      flags, argc, argv,
      [&](lockstep::job& job, bool json) {
        const auto world = lockstep::mpi::connect(job);
        using lockstep::dtype;
        for (const variant& each :
             {variant{"compute alone", false, false, dtype::f32}, variant{"no overlap", true, false, dtype::f32},
              variant{"overlap", true, true, dtype::f32}, variant{"fp16 wire", true, false, dtype::f16},
              variant{"overlap and fp16 wire", true, true, dtype::f16}}) {
          const double seconds = time_step(world, each, bucket_bytes);
          if (world.rank() == 0)
            std::printf(json ? "{\"step\":\"%s\",\"median_ms\":%.1f}\n" : "%-22s %8.1f ms\n", each.name, seconds * 1e3);
        }
      },
      1);
}
