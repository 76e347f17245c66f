// Times the first shuffled index of a large epoch, and each index after it.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "harness.hpp"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/host.hpp"
#include "lockstep/job.hpp"

namespace {

constexpr std::size_t global_batch = 512;
constexpr std::uint64_t runs = 15;
constexpr std::size_t most_indices = 500'000;

double microseconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

void check_shuffled(std::vector<std::uint64_t>& indices, std::uint64_t samples) {
  const bool was_sorted = std::is_sorted(indices.begin(), indices.end());
  std::sort(indices.begin(), indices.end());
  if (was_sorted || indices.back() >= samples || std::adjacent_find(indices.begin(), indices.end()) != indices.end()) {
    throw std::runtime_error("the indices are not part of a shuffle");
  }
}

void measure(lockstep::job& job, std::uint64_t samples, bool json) {
  const auto world = lockstep::host::connect(job);
  std::vector<double> first_us;
  std::vector<double> later_ns;
  std::vector<std::uint64_t> indices(most_indices + global_batch);
  std::size_t state_bytes = 0;
  for (std::uint64_t run = 0; run < runs; ++run) {
    indices.clear();
    world.barrier();
    auto start = std::chrono::steady_clock::now();
    const lockstep::batch_sampler sampler(world, samples, global_batch);
    const auto epoch = sampler.epoch(run);
    auto batch = epoch.begin();
    const volatile std::uint64_t first = batch->global(0);
    const double until_first = microseconds_since(start);

    start = std::chrono::steady_clock::now();
    for (; batch != epoch.end() && indices.size() < most_indices; ++batch) {
      for (const std::uint64_t index : *batch) indices.push_back(index);
    }
    later_ns.push_back(world.max(1000 * microseconds_since(start) / static_cast<double>(indices.size())));
    first_us.push_back(world.max(until_first));
    if (world.rank() == 0 && indices[0] != first) throw std::runtime_error("the first index changed");
    check_shuffled(indices, samples);
    state_bytes = sizeof sampler + sizeof epoch + sizeof batch;  // none of them owns any memory
  }
  if (world.rank() != 0) return;
  std::printf(json ? "{\"samples\":%llu,\"first_index_us\":%.3f,\"ns_per_index\":%.2f,\"state_bytes\":%zu}\n"
                   : "%llu samples: the first index takes %.3f us and each later one %.2f ns, in %zu bytes\n",
              static_cast<unsigned long long>(samples), bench::median(first_us), bench::median(later_ns), state_bytes);
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::job_options options;
  std::uint64_t samples = 320'000'000;
  bool json = false;
  CLI::App flags("Times batch_sampler's shuffle.");
  flags.add_option("--nproc-per-node,--nproc_per_node", options.ranks, "Ranks to start")->check(CLI::Range(1, 256));
  flags.add_option("--samples", samples, "Samples in an epoch")
      ->check(CLI::Range(std::uint64_t{100'000}, lockstep::detail::permutation::max_size));
  flags.add_flag("--json", json, "Print a JSON line");
  CLI11_PARSE(flags, argc, argv);
  return lockstep::run(argc, argv, options, [&](lockstep::job& job) { measure(job, samples, json); });
}
