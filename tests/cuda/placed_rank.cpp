// Two processes on stand-in GPUs, which print where they run before, during and after their job. See placement.cpp.
// With an argument, each first confines itself to that processor. Under --min-ranks, rank 0 of the two is killed.
#include <csignal>
#include <cstdio>
#include <future>

#include "cuda/standin/control.hpp"
#include "cuda/standin/engine.hpp"

namespace {

std::string own_cpus() { return lockstep::detail::format_cpu_list(lockstep::detail::cpu_mask::allowed()); }

int openmp_threads = 8;

}  // namespace

// In place of OpenMP, which started with more threads than a node has processors.
extern "C" int omp_get_max_threads() { return openmp_threads; }
extern "C" void omp_set_num_threads(int threads) { openmp_threads = threads; }

int main(int argc, char** argv) {
  using lockstep::detail::concat;
  standin::machine gpus;
  gpus.pci_bus_ids = {"0000:BD:00.0", "0000:0F:00.0"};
  const standin::scoped_machine machine(gpus);
  lockstep::job_options options;
  options.ranks = 2;
  options.survive = true;
  std::string text;
  const int status = lockstep::run(argc, argv, options, [&](lockstep::job& job) {
    if (argc > 1) lockstep::detail::cpu_mask(lockstep::detail::parse_cpu_list(argv[1])).apply();
    text = concat("rank ", job.rank().value(), ": ", own_cpus());
    std::promise<void> connected;
    auto helper = std::async(std::launch::async, [moment = connected.get_future()] {
      moment.wait();
      return own_cpus();
    });
    const auto world = standin::connect(job);
    connected.set_value();
    text += concat(" > ", own_cpus(), ", helper ", helper.get(), ", OpenMP ", openmp_threads);
    world.barrier();
    if (job.can_survive() && job.size() == 2 && job.rank() == 0) std::raise(SIGKILL);
  });
  if (!text.empty()) std::printf("%s > %s;\n", text.c_str(), own_cpus().c_str());
  return status;
}
