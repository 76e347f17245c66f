// gpu_faults SCENARIO, under a launcher: the job goes wrong while a rank waits for its GPU. A rank that is left exits
// with 0 if it was told the right cause, got through its destructors, and has an idle GPU again.
// gpu_faults survive kills|stall, under lockstep-run --min-ranks: see surviving_rank.hpp.
#define DOCTEST_CONFIG_DISABLE
#include <chrono>
#include <csignal>
#include <cstdio>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "cuda/model.hpp"
#include "cuda/surviving_rank.hpp"

namespace fault_scenarios {

using lockstep::error_kind;
using test::constant_model;
using test::gpu_world;

/// Alive and answering heartbeats, but making no call.
void stall(const gpu_world& world) {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) test::monitor_of(world.job()).throw_if_failed();
}

/// As a program does that knows nothing of failures: only an abort ends this wait.
void wait_for_gpu(const gpu_world& world, const constant_model& model) {
  cudaStreamSynchronize(model.stream());
  world.check();
}

template <int Victim>
void kill_in_training(gpu_world& world) {
  constant_model model(world);
  model.feed(1, 1);
  for (int step = 0; step < 3; ++step) model.step();
  world.barrier();
  world.check();
  if (world.rank() == Victim) {
    // Time for the others to queue their step.
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    std::raise(SIGKILL);
  }
  model.step();
  wait_for_gpu(world, model);
}

/// CUDA has yet to load the kernels of a step.
void stall_before_first_step(gpu_world& world) {
  constant_model model(world);
  model.feed(1, 1);
  if (world.rank() == 1) stall(world);
  model.step();
  wait_for_gpu(world, model);
}

void stall_between_replays(gpu_world& world) {
  constant_model model(world);
  const lockstep::cuda::captured_step step(model.replica, model.stream(), [&] { model.step(); });
  model.feed(1, 1);
  step.replay().total_weight();
  if (world.rank() == 1) stall(world);
  step.replay();
  wait_for_gpu(world, model);
}

void make_different_calls(gpu_world& world) {
  test::gpu_array<float> values(std::vector<float>(1 << 20));
  world.barrier();
  world.rank() == 0 ? world.all_reduce(values, lockstep::reduce_op::sum)
                    : world.broadcast(values, lockstep::global_rank(0));
  world.check();
}

struct scenario {
  std::string name;
  void (*body)(gpu_world&);
  error_kind kind;
  std::vector<std::string> words;
};

const std::vector<scenario> scenarios{
    {"kill-rank-0", kill_in_training<0>, error_kind::rank_lost, {"rank 0"}},
    {"kill-rank-1", kill_in_training<1>, error_kind::rank_lost, {"rank 1: died"}},
    {"stall-before-first-step", stall_before_first_step, error_kind::timeout, {"rank 1: ", "step"}},
    {"stall-between-replays", stall_between_replays, error_kind::timeout, {"rank 1: ", "replay"}},
    {"different-calls", make_different_calls, error_kind::mismatch, {"all_reduce", "broadcast"}},
};

/// What is wrong with the way in which this rank's job ended, or nothing.
std::string judge(const scenario& chosen, int argc, char** argv) {
  std::optional<lockstep::error> cause;
  lockstep::run(argc, argv, [&](lockstep::job& job) {
    try {
      gpu_world world = lockstep::cuda::connect(job);
      chosen.body(world);
    } catch (const lockstep::error& failure) {
      cause = failure;
      throw;
    }
  });
  if (!cause) return "it was told of no failure";
  const std::string message = cause->what();
  const std::string first_line = message.substr(0, message.find('\n'));
  bool is_right = cause->kind() == chosen.kind;
  for (const std::string& word : chosen.words) is_right = is_right && test::contains(first_line, word);
  if (!is_right) return "it was told of another failure: " + message;
  const cudaError_t status = cudaDeviceSynchronize();
  return status == cudaSuccess ? "" : std::string("its GPU is left with ") + cudaGetErrorName(status);
}

}  // namespace fault_scenarios

int main(int argc, char** argv) {
  // CUDA starts here, so that a short deadline does not have to cover that.
  int gpus = 0;
  cudaGetDeviceCount(&gpus);
  if (argc == 3 && std::string(argv[1]) == "survive") {
    test::surviving_rank process(argv[2]);
    return lockstep::run(argc, argv, test::surviving_rank::options(), [&](lockstep::job& job) {
      test::gpu_world world = lockstep::cuda::connect(job);
      process.train(world);
    });
  }
  for (const fault_scenarios::scenario& each : fault_scenarios::scenarios) {
    if (argc != 2 || each.name != argv[1]) continue;
    const std::string wrong = fault_scenarios::judge(each, argc, argv);
    if (!wrong.empty()) std::printf("ERROR: %s: a rank ended wrongly; %s\n", argv[1], wrong.c_str());
    return wrong.empty() ? 0 : 1;
  }
  std::fputs("usage: gpu_faults survive kills|stall, or gpu_faults SCENARIO, which is one of:", stderr);
  for (const auto& each : fault_scenarios::scenarios) std::fprintf(stderr, " %s", each.name.c_str());
  std::fputs("\n", stderr);
  return 2;
}
