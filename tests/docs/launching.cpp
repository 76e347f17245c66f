// The snippets of docs/launching.md. The one on MPI stands in tests/mpi.
#include <doctest/doctest.h>

#include <array>
#include <csignal>
#include <stdexcept>
#include <vector>

#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"

namespace launching_page {

void train(lockstep::job& /*job*/) { throw std::runtime_error("the test expects this failure"); }

// Only compiled: it would start copies of the test program.
int main(int argc, char** argv) {
  lockstep::job_options options;
  options.ranks = lockstep::available_cores();  // ignored under a launcher
  return lockstep::run(argc, argv, options, [](lockstep::job& job) { train(job); });
}

int main_without_run(int argc, char** argv) {
  lockstep::job job(argc, argv);  // removes torch.distributed.launch's --local-rank from argv
  try {
    train(job);
  } catch (const std::exception& failure) {
    job.fail(failure);  // prints the cause once, and stops the other ranks
    return 1;
  }
  return 0;
}

template <class Train, class Save>
int until_preempted(lockstep::job& job, const Train& train_on, const Save& save) {
  const lockstep::batch_sampler sampler(job, 600, 6);
  job.catch_sigterm();
  for (const auto& batch : sampler.epoch(0)) {
    const auto step = train_on(batch);
    if (step.stop_requested()) {
      save();
      return 143;  // from the body of lockstep::run
    }
  }
  return 0;
}

TEST_CASE("the snippet on pre-emption saves on every rank at the same step") {
  std::array<int, 3> saved_at{};
  test::on_threads(3, [&](lockstep::job& job) {
    std::vector<float> weight(4);
    std::vector<float> gradient(4);
    lockstep::parameters parameters;
    parameters.add("w", weight, gradient);
    lockstep::data_parallel replica(lockstep::host::connect(job), parameters);
    int steps = 0;
    const auto train_on = [&](const auto& batch) {
      if (++steps == 5 && job.rank() == 1) std::raise(SIGTERM);
      return replica.synchronize(lockstep::mean_over(batch.size()));
    };
    CHECK(until_preempted(job, train_on, [&] { saved_at.at(static_cast<std::size_t>(job.rank().value())) = steps; }) ==
          143);
  });
  CHECK(saved_at == std::array{5, 5, 5});
}

TEST_CASE("the snippet with a bare job returns a failure") {
  std::string program = "train";
  std::array<char*, 2> arguments{program.data(), nullptr};
  CHECK(main_without_run(1, arguments.data()) == 1);
}

}  // namespace launching_page
