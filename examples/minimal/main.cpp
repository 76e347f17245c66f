// Fits a linear model on any number of ranks, with a tensor type of its own and no autograd.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <lockstep/lockstep.hpp>
#include <vector>

struct my_tensor {
  std::vector<float> values = std::vector<float>(8);
};

template <>
struct lockstep::tensor_traits<my_tensor> {
  static auto view(my_tensor& t) { return lockstep::host_view(t.values.data(), t.values.size()); }
};

float feature(std::uint64_t sample, std::size_t k) { return std::sin(static_cast<float>(sample * (k + 1))); }

// Adds to the gradient of the squared error. The weights that made the data are 0, 1, 2 and so on.
void add_gradient(const my_tensor& w, my_tensor& dw, std::uint64_t sample) {
  float error = 0;
  for (std::size_t k = 0; k < 8; ++k) error += (w.values[k] - static_cast<float>(k)) * feature(sample, k);
  for (std::size_t k = 0; k < 8; ++k) dw.values[k] += 2 * error * feature(sample, k);
}

int main(int argc, char** argv) {
  return lockstep::run(argc, argv, [](lockstep::job& job) {  // alone, or under lockstep-run, torchrun, mpirun or srun
    auto world = lockstep::host::connect(job);
    my_tensor w;
    my_tensor dw;
    lockstep::parameters parameters;
    parameters.add("w", w, dw);
    lockstep::data_parallel replica(world, parameters);  // after the last add; checks sizes, copies rank 0's weights
    const lockstep::batch_sampler sampler(world, /*samples=*/1000, /*global_batch=*/64);

    for (std::uint64_t epoch = 0; epoch < 5; ++epoch) {
      for (const auto& batch : sampler.epoch(epoch)) {
        dw.values.assign(8, 0);
        for (const std::uint64_t sample : batch) add_gradient(w, dw, sample);
        // Every rank calls this, even with no samples. It turns dw into the mean over the global batch.
        replica.synchronize(lockstep::sum_over(batch.size()));
        for (std::size_t k = 0; k < 8; ++k) w.values[k] -= 0.2F * dw.values[k];
      }
    }
    if (job.rank().value() != 0) return;
    for (const float weight : w.values) std::printf("%.3f\n", weight);
  });
}
