// What lockstep's own benchmarks share: their flags, their job, and the harness on a communicator.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdio>

#include "harness.hpp"
#include "lockstep/lockstep.hpp"

namespace bench {

using buffer = std::vector<float, lockstep::host::allocator<float>>;

/// "caller" is ordinary memory; "library" is reduced in place.
inline lockstep::host::allocator<float> allocator_for(const std::string& memory,
                                                      const lockstep::host::communicator& world) {
  return memory == "library" ? lockstep::host::allocator<float>(world) : lockstep::host::allocator<float>();
}

template <class Transport, class Prepare, class Work>
double median_seconds(const lockstep::communicator<Transport>& world, std::size_t runs, const Prepare& prepare,
                      const Work& work) {
  return median_seconds(
      runs, prepare, [&] { world.barrier(); }, work,
      [&](std::vector<double>& times) { world.all_reduce(times, lockstep::reduce_op::max); });
}

/// Adds --nproc-per-node and --json to `flags`, parses, and calls `body(job, json)` on each rank.
template <class Body>
int run(CLI::App& flags, int argc, char** argv, const Body& body, int default_ranks = 2) {
  lockstep::job_options options;
  options.ranks = default_ranks;
  bool json = false;
  flags.add_option("--nproc-per-node", options.ranks, "How many ranks to start")->check(CLI::Range(1, 1024));
  flags.add_flag("--json", json, "Print JSON lines");
  CLI11_PARSE(flags, argc, argv);
  return lockstep::run(argc, argv, options, [&](lockstep::job& job) { body(job, json); });
}

}  // namespace bench
