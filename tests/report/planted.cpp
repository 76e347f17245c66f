// A training loop with one bottleneck planted in it, for the report to find: planted KIND [RANKS [STEPS [RECORDING]]].
// It never calls `report`, so it also shows what LOCKSTEP_REPORT does for any program. For that there are
// also the kinds `hangs`, `stops`, `returns-3` and `never-starts`.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/data/loader.hpp"
#include "lockstep/lockstep.hpp"
#include "report/recording.hpp"
#include "support/internals.hpp"

namespace {

/// Arithmetic and not a sleep, so that a thread which loses its core takes longer. A unit is about a millisecond.
void work(double units) {
  volatile float value = 1;
  for (int turn = static_cast<int>(units * 2e5); turn > 0; --turn) value = value * 0.5F + 1;
}

/// As a BLAS does that takes the whole machine for its own.
class crowd {
 public:
  explicit crowd(int threads) {
    for (int made = 0; made < threads; ++made) {
      threads_.emplace_back([this] {
        while (!done_) work(0.1);
      });
    }
  }
  crowd(const crowd&) = delete;
  crowd& operator=(const crowd&) = delete;
  ~crowd() {
    done_ = true;
    for (std::thread& each : threads_) each.join();
  }

 private:
  std::atomic<bool> done_{false};
  std::vector<std::thread> threads_;
};

void train(lockstep::job& job, const std::string& mode, std::size_t steps) {
  const auto world = lockstep::host::connect(job);
  const bool is_last = job.rank() == job.size() - 1;
  const bool is_large = mode == "communication-bound" || mode == "sparse-gradients";
  std::vector<float> weights(is_large ? 4U << 20U : 256U << 10U);
  std::vector<float> gradient(weights.size(), 1);
  if (mode == "sparse-gradients") std::fill(gradient.begin() + 4096, gradient.end(), 0.F);
  lockstep::parameters parameters;
  parameters.add("<b>\"table\"</b>", weights, gradient);
  lockstep::data_parallel replica(world, parameters);

  const crowd others(mode == "oversubscribed" ? 2 * lockstep::available_cores() : 0);
  constexpr std::size_t global_batch = 64;
  const lockstep::batch_sampler sampler(world, steps * global_batch, global_batch);
  const auto collate = [&](std::vector<std::uint64_t>&& samples) {
    if (mode == "loader-starved") std::this_thread::sleep_for(std::chrono::milliseconds(4));
    return samples.size() * (mode == "unequal-work" && is_last ? 2 : 1);
  };
  lockstep::loader batches(job, sampler.epoch(0), [](std::uint64_t index) { return index; }, collate, {0, {}});
  for (const auto& [batch, tokens] : batches) {
    work(static_cast<double>(tokens) / 8 * (mode == "straggler" && is_last ? 2 : 1));
    replica.synchronize(lockstep::mean_over(tokens));
    const lockstep::timed_section section(world, lockstep::activity::optimizer);
    work(mode == "replicated-optimizer" ? 6 : 0.3);
  }
  if (mode != "hangs" && mode != "stops") return;
  if (mode == "stops") job.catch_sigterm();
  std::printf("rank %d is process %d\n", job.rank().value(), static_cast<int>(::getpid()));
  std::fflush(stdout);
  while (is_last && !job.sigterm_received()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  world.barrier();
}

/// The last steps are kept: the first ones fault their memory in.
void record(lockstep::job& job, const std::string& path) {
  namespace reporting = lockstep::detail::reporting;
  const std::string own = reporting::encode(lockstep::detail::access::state(job)->recorder().records(), false);
  test::rank_records records = reporting::break_down_groups(test::side_channel(job).all_gather(own)).at(0).records;
  for (auto& each : records) {
    if (each.samples.size() > 24) each.samples.erase(each.samples.begin(), each.samples.end() - 24);
  }
  if (job.rank() == 0) test::save_recording(path, records);
}

}  // namespace

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "healthy";
  if (mode == "never-starts" && std::getenv("RANK") != nullptr) return 1;
  lockstep::job_options options;
  options.ranks = argc > 2 ? std::stoi(argv[2]) : 2;
  options.note = "planted: " + mode;
  const auto steps = static_cast<std::size_t>(argc > 3 ? std::stoi(argv[3]) : 80);
  return lockstep::run(argc, argv, options, [&](lockstep::job& job) {
    train(job, mode, steps);
    if (argc > 4) record(job, argv[4]);
    if (mode == "returns-3" && job.rank() == job.size() - 1) return 3;
    return mode == "stops" ? 143 : 0;
  });
}
