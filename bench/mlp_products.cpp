// The floor of an MLP epoch: its matrix products alone, on every rank at once, with no data and no communication.
#include <cblas.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/host.hpp"
#include "lockstep/job.hpp"

namespace {

constexpr std::size_t samples = 60000;
constexpr std::size_t batch_size = 512;

std::vector<float> ones(int rows, int columns) {
  return std::vector<float>(static_cast<std::size_t>(rows) * static_cast<std::size_t>(columns), 1);
}

/// Its operands are all ones, so each result is the length of a dot product.
struct layer {
  int in;
  int out;
  bool input_needs_gradient;
  std::vector<float> x = ones(batch_size, in);
  std::vector<float> w = ones(out, in);
  std::vector<float> dy = ones(batch_size, out);
  std::vector<float> y = dy;
  std::vector<float> dw = w;
  std::vector<float> dx = x;

  void forward(int n) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, n, out, in, 1, x.data(), in, w.data(), in, 0, y.data(), out);
    require(y, in);
  }

  void backward(int n) {
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, out, in, n, 1, dy.data(), out, x.data(), in, 0, dw.data(), in);
    require(dw, n);
    if (!input_needs_gradient) return;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, n, in, out, 1, dy.data(), out, w.data(), in, 0, dx.data(),
                in);
    require(dx, out);
  }

  static void require(const std::vector<float>& result, int length) {
    if (result[0] != static_cast<float>(length)) throw std::runtime_error("a matrix product is wrong");
  }
};

double median_epoch_seconds(const lockstep::host::communicator& world) {
  std::array<layer, 3> layers{layer{784, 512, false}, layer{512, 256, true}, layer{256, 10, true}};
  const lockstep::batch_sampler sampler(world, samples, batch_size);
  std::array<double, 3> seconds{};
  for (double& epoch : seconds) {
    world.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (const auto& batch : sampler.epoch(0)) {
      if (batch.empty()) continue;
      for (layer& each : layers) each.forward(static_cast<int>(batch.size()));
      for (auto each = layers.rbegin(); each != layers.rend(); ++each) each->backward(static_cast<int>(batch.size()));
    }
    epoch = world.max(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[1];
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::job_options options;
  options.ranks = 2;
  bool json = false;
  CLI::App app("Times the matrix products of one epoch of the mlp example, at batch 512.");
  app.add_option("--nproc-per-node", options.ranks)->check(CLI::Range(1, 1024));
  app.add_flag("--json", json);
  CLI11_PARSE(app, argc, argv);
  return lockstep::run(argc, argv, options, [&](lockstep::job& job) {
    openblas_set_num_threads(job.threads());
    const double seconds = median_epoch_seconds(lockstep::host::connect(job));
    if (job.rank() != 0) return;
    std::printf(
        json ? "{\"world_size\":%d,\"blas_kernel\":\"%s\",\"seconds\":%.4f}\n" : "%d ranks, %s kernel: %.4f s\n",
        job.size(), openblas_get_corename(), seconds);
  });
}
