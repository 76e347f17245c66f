// What the step report costs a step: the same tiny steps with the timer attached and without, in turns.
// A young job times every step, and an old one hardly any, so both are measured.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

#include "lockstep/detail/group/any_comm.hpp"
#include "lockstep/lockstep.hpp"

namespace {

double median_of(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// Nanoseconds a step, on rank 0 of a new job, after `age` steps.
double step_nanoseconds(int ranks, bool timed, int age) {
  constexpr int steps = 240;
  double nanoseconds = 0;
  lockstep::job_options options;
  options.quiet = true;
  lockstep::detail::run_on_threads(ranks, options, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<float> weights(16);
    std::vector<float> gradient(16);
    lockstep::parameters parameters;
    parameters.add("w", weights, gradient);
    lockstep::data_parallel replica(world, parameters);
    const auto step = [&] {
      {
        const lockstep::timed_section section(world, lockstep::activity::data);
      }
      replica.synchronize(lockstep::mean_over(1));
      const lockstep::timed_section section(world, lockstep::activity::optimizer);
    };
    for (int done = 0; done < age; ++done) step();
    if (!timed) lockstep::detail::access::state(world)->record().timer().detach();
    const auto start = std::chrono::steady_clock::now();
    for (int done = 0; done < steps; ++done) step();
    const std::chrono::duration<double, std::nano> passed = std::chrono::steady_clock::now() - start;
    if (job.rank() == 0) nanoseconds = passed.count() / steps;
  });
  return nanoseconds;
}

}  // namespace

int main() {
  for (const int ranks : {1, 2}) {
    for (const int age : {8, 10000}) {
      std::vector<double> with;
      std::vector<double> without;
      for (int round = 0; round < 21; ++round) {
        with.push_back(step_nanoseconds(ranks, true, age));
        without.push_back(step_nanoseconds(ranks, false, age));
      }
      std::printf("{\"world_size\": %d, \"after_steps\": %d, \"step_ns\": %.0f, \"untimed_step_ns\": %.0f}\n", ranks,
                  age, median_of(with), median_of(without));
    }
  }
}
