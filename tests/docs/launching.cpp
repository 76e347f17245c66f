// The snippets of docs/launching.md. The one on MPI stands in tests/mpi.
#include <doctest/doctest.h>

#include <array>
#include <stdexcept>

#include "lockstep/lockstep.hpp"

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

TEST_CASE("the snippet with a bare job returns a failure") {
  std::string program = "train";
  std::array<char*, 2> arguments{program.data(), nullptr};
  CHECK(main_without_run(1, arguments.data()) == 1);
}

}  // namespace launching_page
