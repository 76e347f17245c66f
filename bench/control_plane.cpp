// What each phase of a large job costs rank 0 in processor time and in bytes. tests/support/large_job.hpp has the job.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <vector>

#include "support/large_job.hpp"

namespace {

using namespace test::large_job;

void print(int ranks, const phase_cost& cost) {
  const nlohmann::ordered_json line{{"phase", cost.name},
                                    {"world_size", ranks},
                                    {"cpu_seconds", cost.cpu_seconds},
                                    {"seconds", cost.seconds},
                                    {"messages", cost.traffic.messages},
                                    {"bytes", cost.traffic.bytes},
                                    {"heartbeat_bytes", cost.traffic.heartbeat_bytes}};
  std::puts(line.dump().c_str());
  std::fflush(stdout);
}

void measure(int ranks, int ranks_per_process) {
  constexpr int steps = 250;  // Nearly as many as a report keeps.
  for (const phase_cost& cost : simulation::run({ranks, ranks_per_process, ending::success, true, steps}).phases) {
    print(ranks, cost);
  }
  for (const ending end : {ending::killed_rank, ending::deadlock}) {
    const result failed = simulation::run({ranks, ranks_per_process, end, false});
    const bool is_killed = end == ending::killed_rank;
    if (failed.told != ranks - (is_killed ? 1 : 0) ||
        failed.cause.find(is_killed ? concat("rank ", ranks - 1, ": died") : "deadlock: ranks") != 0) {
      throw std::runtime_error(concat(failed.told, " of ", ranks, " ranks were told: ", failed.cause));
    }
    print(ranks, failed.phases.back());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<int> sizes{256, 1024, 4096};
  int ranks_per_process = 8;
  CLI::App flags("Prints a line of JSON for each phase of a job, at each size.");
  flags.add_option("--ranks", sizes, "The sizes: multiples of 8")->check(CLI::Range(2 * ranks_per_host, most_ranks));
  flags.add_option("--ranks-per-process", ranks_per_process, "Beyond 1, they are threads")->check(CLI::PositiveNumber);
  CLI11_PARSE(flags, argc, argv);
  for (const int ranks : sizes) {
    if (ranks % ranks_per_host != 0) throw std::runtime_error(concat(ranks, " ranks do not fill hosts of 8"));
    measure(ranks, ranks_per_process);
  }
} catch (const std::exception& failure) {
  std::fprintf(stderr, "control_plane: %s\n", failure.what());
  return 1;
}
