#include "failure/process_scenarios.hpp"

// NOLINTNEXTLINE(bugprone-exception-escape): one scenario is a program that cannot catch
int main(int argc, char** argv) {
  if (const auto status = scenario::play_with_processes(argc, argv)) return *status;
  return scenario::main(argc, argv, [](lockstep::job& job) { return lockstep::host::connect(job); });
}
