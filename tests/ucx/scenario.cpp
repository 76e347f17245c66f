#include "failure/scenarios.hpp"
#include "lockstep/ucx/communicator.hpp"
#include "support/played_hosts.hpp"

int main(int argc, char** argv) {
  return scenario::main(argc, argv, [](lockstep::job& job) {
    // On one host UCX would carry nothing.
    if (job.local_size() == job.size()) test::play_hosts(job, "aba");
    return lockstep::ucx::connect(job);
  });
}
