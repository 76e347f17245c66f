#include "failure/scenarios.hpp"
#include "lockstep/mpi/communicator.hpp"

int main(int argc, char** argv) {
  return scenario::main(argc, argv, [](lockstep::job& job) { return lockstep::mpi::connect(job); });
}
