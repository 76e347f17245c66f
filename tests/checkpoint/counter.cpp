// counter FOLDER MODE STEPS: resumes a count that fills every kind of entry, checks it, and saves after each step.
//   save, async  count on           load  only load, STEPS times           fork  leave a child behind, and count on
#include <unistd.h>

#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/host.hpp"

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const std::string mode = argv[2];
  lockstep::job_options options;
  options.quiet = true;
  return lockstep::run(argc, argv, options, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const auto ranks = static_cast<std::size_t>(world.size());
    const auto rank = static_cast<std::size_t>(world.rank().value());
    const auto say = [&](const char* what, int number) {
      if (rank == 0) std::printf("%s %d\n", what, number);
      std::fflush(stdout);
    };
    int count = 0;
    std::vector<int> whole(4000);
    std::vector<int> rows((4000 - rank + ranks - 1) / ranks);
    std::string text = "0";
    lockstep::checkpoint state(world, argv[1], {2});
    state.add_value("count", count);
    state.add({"whole", whole});
    state.add_rows({"rows", rows}, {4000, 1, rank, ranks});
    state.add_rank_state("text", text);
    if (mode != "load") state.prepare();
    if (mode == "fork") {
      const pid_t child = ::fork();
      if (child == 0) ::_exit(static_cast<int>(::sleep(60)));
      say("child", child);
    }
    const int steps = std::stoi(argv[3]);
    for (int round = 0; round < (mode == "load" ? steps : 1); ++round) {
      const auto loaded = state.load();
      const bool has_text = loaded && rank < static_cast<std::size_t>(loaded->world_size);
      if (whole != std::vector<int>(whole.size(), count) || rows != std::vector<int>(rows.size(), count) ||
          (has_text && text != std::to_string(count))) {
        throw std::runtime_error("the entries are of different steps");
      }
    }
    say("resumed", count);
    for (int step = 0; mode != "load" && step < steps; ++step) {
      whole.assign(whole.size(), ++count);
      rows.assign(rows.size(), count);
      text = std::to_string(count);
      mode == "async" ? state.save_async() : state.save();
      say("on disk", mode == "async" ? count - 1 : count);
    }
  });
}
