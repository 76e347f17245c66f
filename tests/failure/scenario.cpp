#include "failure/scenarios.hpp"

int main(int argc, char** argv) {
  return scenario::main(argc, argv, [](lockstep::job& job) { return lockstep::host::connect(job); });
}
