// Six ranks in two groups fit two linear models at once. A plain loop in fp64 on the whole batches is the reference.
#pragma once

#include <cmath>
#include <cstdint>

#include "lockstep/lockstep.hpp"
#include "support/tensor.hpp"

namespace test::two_models {

struct task {
  std::size_t width;
  std::uint64_t samples;
  std::uint64_t global_batch;
  std::uint64_t epochs;

  /// Adds the gradient of one sample's squared error, and returns that error.
  double add_gradient(const numbers& weights, numbers& gradient, std::uint64_t sample) const {
    const auto feature = [&](std::size_t k) { return std::sin(static_cast<double>(sample * (k + 1) + width)); };
    double error = 0;
    for (std::size_t k = 0; k < width; ++k) error += (weights[k] - static_cast<double>(k)) * feature(k);
    for (std::size_t k = 0; k < width; ++k) gradient[k] += 2 * error * feature(k);
    return error * error;
  }
};

/// They differ in size and in their number of steps. The last batches leave ranks without a sample.
inline task task_of(int colour) { return colour == 0 ? task{8, 97, 16, 3} : task{5, 61, 10, 4}; }

/// The largest difference between this rank's weights or mean loss and those of one rank that trains alone.
template <class World>
double distance_from_one_rank(const World& world) {
  const int colour = world.rank().value() % 3 == 1 ? 1 : 0;
  const task job = task_of(colour);
  const World group = world.split(colour, -world.rank().value());

  tensor weights(group, numbers(job.width, group.rank().value()), lockstep::dtype::f64);
  tensor gradient(group, numbers(job.width), lockstep::dtype::f64);
  lockstep::parameters parameters;
  parameters.add("w", weights, gradient);
  lockstep::data_parallel replica(group, parameters);
  const lockstep::batch_sampler sampler(group, job.samples, job.global_batch);
  lockstep::mean_metric loss;

  numbers alone(job.width);
  double loss_alone = 0;
  for (std::uint64_t epoch = 0; epoch < job.epochs; ++epoch) {
    for (const auto& batch : sampler.epoch(epoch)) {
      numbers values = weights.get();
      numbers sum(job.width);
      for (const std::uint64_t sample : batch) loss.add(job.add_gradient(values, sum, sample));
      gradient.set(sum);
      replica.synchronize(lockstep::sum_over(batch.size()));
      const numbers mean = gradient.get();
      for (std::size_t k = 0; k < job.width; ++k) values[k] -= 0.1 * mean[k];
      weights.set(values);

      numbers whole(job.width);
      for (std::size_t i = 0; i < batch.global_size(); ++i)
        loss_alone += job.add_gradient(alone, whole, batch.global(i));
      for (std::size_t k = 0; k < job.width; ++k) alone[k] -= 0.1 * whole[k] / static_cast<double>(batch.global_size());
    }
  }
  loss_alone /= static_cast<double>(job.samples * job.epochs);
  return std::max(distance(weights.get(), alone), std::abs(loss.result(group) - loss_alone));
}

}  // namespace test::two_models
