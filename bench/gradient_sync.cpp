// Times one whole synchronisation of a real model's gradients, each in an allocation of its own.
#include "model_shapes.hpp"
#include "ranks.hpp"

namespace {

double time_model(const lockstep::host::communicator& world, const std::vector<std::size_t>& sizes, const char* memory,
                  std::size_t bucket_bytes) {
  std::vector<std::vector<float>> values;
  std::vector<bench::buffer> gradients;
  for (const std::size_t size : sizes) {
    values.emplace_back(size);
    gradients.emplace_back(size, bench::allocator_for(memory, world));
  }
  lockstep::parameters parameters;
  for (std::size_t i = 0; i < sizes.size(); ++i) parameters.add(std::to_string(i), values[i], gradients[i]);
  lockstep::data_parallel_options options;
  options.bucket_bytes = bucket_bytes;
  lockstep::data_parallel replica(world, parameters, options);

  const auto rewrite = [&] {
    for (bench::buffer& gradient : gradients)
      bench::write_input(gradient.data(), gradient.size(), world.rank().value());
  };
  const double seconds =
      bench::median_seconds(world, 9, rewrite, [&] { replica.synchronize(lockstep::mean_over(32)); });
  for (const bench::buffer& gradient : gradients) bench::require_mean(gradient.data(), gradient.size(), world.size());
  return seconds;
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App flags("Times the synchronisation of BERT-base's and ResNet-50's gradients");
  std::size_t bucket_bytes = 0;
  flags.add_option("--bucket-bytes", bucket_bytes, "0 lets the library choose");
  return bench::run(flags, argc, argv, [&](lockstep::job& job, bool json) {
    const auto world = lockstep::host::connect(job);
    for (const auto& [model, sizes] :
         {std::pair("bert-base", bench::bert_base_sizes()), std::pair("resnet-50", bench::resnet50_sizes())}) {
      for (const char* memory : {"caller", "library"}) {
        const double seconds = time_model(world, sizes, memory, bucket_bytes);
        if (world.rank() != 0) continue;
        std::printf(json ? "{\"model\":\"%s\",\"memory\":\"%s\",\"median_ms\":%.3f}\n" : "%-10s %-7s %9.3f ms\n", model,
                    memory, seconds * 1e3);
      }
    }
  });
}
