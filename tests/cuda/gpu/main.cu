// The CUDA suites on a real GPU.
//   gpu_tests [doctest's flags]                  ranks are threads, as many as there are GPUs
//   gpu_tests --processes=N [doctest's flags]    ranks are N processes, on one card if there are too few
//   gpu_tests --processes=N --mismatch           must fail, naming both calls, and not hang
#define DOCTEST_CONFIG_IMPLEMENT
#include <cstdio>
#include <cstdlib>
#include <string>

// One translation unit, because nvcc would compile the kernels and CUB again for each.
#include "cuda/collectives.cpp"
#include "cuda/gpu/thrust.cpp"
#include "cuda/graphs.cpp"
#include "cuda/kernels.cpp"
#include "cuda/large.cpp"
#include "cuda/shared_suites.cpp"

namespace {

/// NCCL refuses two ranks on one card of one host, so each rank claims a host of its own and they talk over loopback.
void share_one_card(const lockstep::job& job) {
  setenv("NCCL_HOSTID", ("rank-" + std::to_string(job.rank().value())).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_MNNVL_ENABLE", "0", 1);
  setenv("NCCL_NVLS_ENABLE", "0", 1);
  setenv("NCCL_MAX_CTAS", "2", 1);
}

void make_different_calls(const test::gpu_world& world) {
  test::gpu_array<float> values(std::vector<float>(1 << 20));
  world.barrier();
  world.rank() == 0 ? world.all_reduce(values, lockstep::reduce_op::sum)
                    : world.broadcast(values, lockstep::global_rank(0));
  world.check();
}

int run_suites(int argc, char** argv, bool jobs_may_fail) {
  using backend = test::gpu_backend;
  doctest::Context context(argc, argv);
  // These two need jobs of their own, of up to three ranks, to make fail.
  if (!jobs_may_fail) context.addFilter("test-case-exclude", "models that differ*,weights that change behind*");
  const int status = context.run();
  std::printf("%d runs made; %d left out, as they need another number of ranks\n", backend::runs_made,
              backend::runs_left_out);
  return backend::runs_made == 0 ? 1 : status;
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::job_options options;
  options.timeout_seconds = 60;
  bool mismatch = false;
  for (const std::string argument : lockstep::detail::span<char*>(argv, static_cast<std::size_t>(argc))) {
    if (argument.rfind("--processes=", 0) == 0) options.ranks = std::stoi(argument.substr(argument.find('=') + 1));
    mismatch = mismatch || argument == "--mismatch";
  }
  const int gpus = lockstep::available_gpus();
  if (gpus == 0) {
    std::puts("skipped: there is no GPU");
    return 77;
  }
  if (options.ranks <= 1) return run_suites(argc, argv, gpus >= 3);

  return lockstep::run(argc, argv, options, [&](lockstep::job& job) {
    lockstep::cuda::options on;
    if (gpus < job.size()) {
      share_one_card(job);
      on.device = 0;
    }
    test::gpu_world world = lockstep::cuda::connect(job, on);
    if (mismatch) make_different_calls(world);
    test::gpu_backend::processes = &world;
    return run_suites(argc, argv, false);
  });
}
