// What the library costs by itself: on one rank, against the same loop without it; on more, set-up and
// a step as the number of tensors grows, the replica check against a step that only updates, and all checks together.
#include <numeric>

#include "lockstep/detail/device/host/device.hpp"
#include "lockstep/detail/engine/replica_check.hpp"
#include "ranks.hpp"

namespace {

using clock_type = std::chrono::steady_clock;

template <class Work>
double seconds_of(const Work& work) {
  const auto start = clock_type::now();
  work();
  return std::chrono::duration<double>(clock_type::now() - start).count();
}

/// The cheapest step that a trainer could have: a gradient of one pass, and plain SGD.
struct least_model {
  /// Each rank pulls the weights to a target of its own, and the mean of those is 3.
  least_model(const lockstep::host::communicator& world, const std::vector<std::size_t>& sizes)
      : target(3 + static_cast<float>(2 * world.rank().value() + 1 - world.size())) {
    for (const std::size_t size : sizes) {
      values.emplace_back(size, 1.0F);
      gradients.emplace_back(size);
    }
    for (std::size_t i = 0; i < sizes.size(); ++i) parameters.add(std::to_string(i), values[i], gradients[i]);
  }

  // Not inlined, so that both loops run the very same instructions.
  __attribute__((noinline)) void backward() {
    const float own_target = target;
    for (std::size_t p = 0; p < values.size(); ++p) {
      for (std::size_t i = 0; i < values[p].size(); ++i) gradients[p][i] = values[p][i] - own_target;
    }
  }

  __attribute__((noinline)) void update() {
    for (std::size_t p = 0; p < values.size(); ++p) {
      for (std::size_t i = 0; i < values[p].size(); ++i) values[p][i] -= 0.5F * gradients[p][i];
    }
  }

  void require_trained() const {
    if (std::abs(values.back().back() - 3) > 0.1F) throw std::runtime_error("the benchmark's model did not train");
  }

  float target;
  std::vector<std::vector<float>> values;
  std::vector<std::vector<float>> gradients;
  lockstep::parameters parameters;
};

const std::vector<std::size_t> mlp_sizes{512 * 784, 512, 256 * 512, 256, 10 * 256, 10};

void one_rank(const lockstep::host::communicator& world, bool json) {
  least_model model(world, mlp_sizes);
  lockstep::data_parallel replica(world, model.parameters);
  std::array<std::vector<double>, 2> times;
  for (std::size_t step = 0; step < 2000; ++step) {
    times[step % 2].push_back(seconds_of([&] {
      model.backward();
      if (step % 2 == 1) replica.synchronize(lockstep::mean_over(512));
      model.update();
    }));
  }
  model.require_trained();
  std::printf(json ? "{\"case\":\"one-rank\",\"plain_us\":%.3f,\"library_us\":%.3f}\n"
                   : "one rank: a step takes %.3f us plain, %.3f us with the library\n",
              bench::median(times[0]) * 1e6, bench::median(times[1]) * 1e6);
}

void many_tensors(const lockstep::host::communicator& world, std::size_t tensors, bool json) {
  least_model model(world, std::vector<std::size_t>(tensors, 16));
  std::optional<lockstep::data_parallel<lockstep::host::transport>> replica;
  const double set_up =
      bench::median_seconds(world, 3, [&] { replica.reset(); }, [&] { replica.emplace(world, model.parameters); });
  const auto step = [&] { replica->synchronize(lockstep::mean_over(1)); };
  const double per_step = bench::median_seconds(world, 21, [&] { model.update(), model.backward(); }, step);
  model.require_trained();
  if (world.rank() != 0) return;
  std::printf(json ? "{\"case\":\"tensors\",\"tensors\":%zu,\"set_up_ms\":%.3f,\"step_ms\":%.4f}\n"
                   : "%6zu tensors: set-up %.3f ms, step %.4f ms\n",
              tensors, set_up * 1e3, per_step * 1e3);
}

/// The check falls on one step of its period, so its cost is that step's excess over the others.
void replica_check(const lockstep::host::communicator& world, bool json) {
  constexpr std::size_t period = lockstep::detail::replica_check<lockstep::detail::host_device>::period;
  least_model model(world, mlp_sizes);
  lockstep::data_parallel replica(world, model.parameters);
  std::array<std::vector<double>, 2> times;
  for (std::size_t step = 0; step < 20 * period; ++step) {
    times[step % period == 1 ? 1 : 0].push_back(seconds_of([&] {
      model.backward();
      replica.synchronize(lockstep::mean_over(256));
      model.update();
    }));
  }
  model.require_trained();
  const double usual = bench::median(times[0]);
  if (world.rank() != 0) return;
  std::printf(json ? "{\"case\":\"replica-check\",\"step_us\":%.3f,\"check_us_per_step\":%.3f}\n"
                   : "replica check: of a step of %.3f us, %.3f us\n",
              usual * 1e6, (bench::median(times[1]) - usual) / period * 1e6);
}

/// An upper bound on what all checks cost a step of the MLP. Those of every step depend only on the number of tensors,
/// and cannot be turned off, so it counts the whole of a step with tiny ones. The others are the excess of the steps
/// that they fall on, with a sampler in use.
void all_checks(const lockstep::host::communicator& world, bool json) {
  constexpr std::size_t cycle = 256;
  const auto median_steps = [&](const std::vector<std::size_t>& sizes) {
    least_model model(world, sizes);
    lockstep::data_parallel replica(world, model.parameters);
    const lockstep::batch_sampler sampler(world, cycle * 512, 512);
    std::vector<std::vector<double>> times(cycle);
    for (std::uint64_t epoch = 0; epoch < 16; ++epoch) {
      std::size_t step = 0;
      for (const auto& batch : sampler.epoch(epoch)) {
        model.backward();
        world.barrier();
        times[step++].push_back(seconds_of([&] {
          replica.begin(lockstep::mean_over(batch.size()));
          for (std::size_t index = sizes.size(); index-- > 0;) replica.ready(lockstep::slot(index));
          replica.finish();
        }));
        model.update();
      }
    }
    model.require_trained();
    std::vector<double> medians(cycle);
    for (std::size_t step = 0; step < cycle; ++step) medians[step] = bench::median(times[step]);
    return medians;
  };
  const double every_step = bench::median(median_steps(std::vector<std::size_t>(mlp_sizes.size(), 1)));
  const std::vector<double> real = median_steps(mlp_sizes);
  const double periodic = std::accumulate(real.begin(), real.end(), 0.0) / cycle - bench::median(real);
  if (world.rank() != 0) return;
  std::printf(json ? "{\"case\":\"checks\",\"every_step_us\":%.3f,\"periodic_us_per_step\":%.3f}\n"
                   : "all checks: at most %.3f us in every step, and %.3f us a step for the periodic ones\n",
              every_step * 1e6, periodic * 1e6);
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App flags("Times the library's own costs");
  return bench::run(flags, argc, argv, [](lockstep::job& job, bool json) {
    const auto world = lockstep::host::connect(job);
    if (world.size() == 1) return one_rank(world, json);
    for (const std::size_t tensors : {1000U, 10'000U, 100'000U}) many_tensors(world, tensors, json);
    replica_check(world, json);
    all_checks(world, json);
  });
}
