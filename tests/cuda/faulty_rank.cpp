// One rank of a job on the stand-ins, in which rank 1 commits the fault that the argument names.
// With `survive MISHAP`, it is a rank under lockstep-run --min-ranks instead.
#define DOCTEST_CONFIG_DISABLE
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <string>

#include "cuda/support.hpp"
#ifdef TEST_HAS_CHECKPOINTS
#include "cuda/standin_mishaps.hpp"
#endif

namespace {

using lockstep::reduce_op;

/// As a program does that keeps its graph in a plain handle.
void leak_a_graph(const test::gpu_world& world, test::gpu_array<float>& values) {
  const auto stream = test::make_stream();
  test::succeed(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
  world.all_reduce(values, reduce_op::max, stream.get());
  static cudaGraph_t graph = nullptr;
  test::succeed(cudaStreamEndCapture(stream.get(), &graph));
}

int run_rank(lockstep::job& job, const std::string& fault) {
  const test::gpu_world world = standin::connect(job);
  test::gpu_array<float> values(std::vector<float>(8, 1));
  if (fault != "absent") world.barrier();
  if (fault == "graph" || fault == "graph-only") leak_a_graph(world, values);
  world.check();
  if (job.rank() == 1) {
    if (fault == "mismatch") world.broadcast(values, lockstep::global_rank(0));
    if (fault == "kill") std::raise(SIGKILL);
    if (fault == "throw" || fault == "graph") throw std::runtime_error("the disk is full");
    if (fault == "return") return 0;
    if (fault == "fork") {
      const pid_t child = ::fork();
      if (child == 0) return 0;
      if (int status = 0; ::waitpid(child, &status, 0) != child || status != 0) return 2;
    }
    if (fault == "network") standin::break_network(ncclRemoteError);
    if (fault == "stall" || fault == "absent")
      lockstep::detail::poll_until([&] { return test::monitor_of(job).failed(); });
  }
  world.all_reduce(values, reduce_op::sum);
  const float sum = values.read()[0];  // The program waits in the driver, which only an abort can end.
  world.check();
  std::printf("the sum is %g\n", static_cast<double>(sum));
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
#ifdef TEST_HAS_CHECKPOINTS
  if (argc == 3 && std::string(argv[1]) == "survive") return test::survive_on_standins(argc, argv, argv[2]);
#endif
  return lockstep::run(argc, argv, [&](lockstep::job& job) { return run_rank(job, argc > 1 ? argv[1] : ""); });
}
