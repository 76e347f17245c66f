// The libtorch adapter on CUDA tensors.
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

// c10 has macros of the same names as doctest's.
#define DOCTEST_CONFIG_NO_SHORT_MACRO_NAMES
#include "cuda/support.hpp"
#include "lockstep/adapters/libtorch.hpp"
#include "lockstep/cuda/rows.cuh"

namespace libtorch_tests {

struct network : torch::nn::Module {
  torch::nn::Linear first = register_module("first", torch::nn::Linear(16, 32));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(32, 1));

  at::Tensor loss(const at::Tensor& samples) { return second(first(samples).tanh()).square().mean(); }
};

/// Rank 0 has three of the eight samples.
void compare_with_whole_batch(const test::gpu_world& world, const at::Device& device) {
  network net;
  net.to(device, at::kDouble);
  lockstep::libtorch::distributed_module replica(world, net);
  for (int step = 1; step <= 3; ++step) {
    const at::Tensor batch = (at::arange(8 * 16, at::device(device).dtype(at::kDouble)) * step).sin().view({8, 16});
    net.zero_grad();
    net.loss(batch).backward();
    std::vector<at::Tensor> expected;
    for (const at::Tensor& parameter : net.parameters()) expected.push_back(parameter.grad().clone());

    net.zero_grad();
    const at::Tensor own = world.rank() == 0 ? batch.slice(0, 0, 3) : batch.slice(0, 3, 8);
    const at::Tensor loss = net.loss(own);
    // A reduction that did not follow this stream would find the gradients unfinished.
    test::delay(c10::cuda::getCurrentCUDAStream());
    replica.backward(loss, lockstep::mean_over(own.size(0)));
    auto wanted = expected.begin();
    for (const at::Tensor& parameter : net.parameters()) DOCTEST_CHECK(parameter.grad().allclose(*wanted++, 1e-9));
  }
}

DOCTEST_TEST_CASE("a module gets the whole batch's gradients, on the default stream and on another") {
  test::cuda_backend::run(2, [](test::gpu_world& world) {
    const at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(lockstep::cuda::device_of(world)));
    compare_with_whole_batch(world, device);
    const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool(false, device.index()));
    compare_with_whole_batch(world, device);
  });
}

DOCTEST_TEST_CASE("converted batch-norm, a gather and a sharded optimizer follow one process") {
  test::cuda_backend::run(2, [](test::gpu_world& world) {
    namespace nn = torch::nn;
    const at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(lockstep::cuda::device_of(world)));
    const auto make = [&] {
      nn::Sequential made(nn::Linear(nn::LinearOptions(16, 8).bias(false)), nn::BatchNorm1d(8));
      made->to(device, at::kDouble);
      made->parameters()[0].detach().copy_(
          at::arange(8 * 16, at::device(device).dtype(at::kDouble)).square().cos().view({8, 16}));
      return made;
    };
    nn::Sequential reference = make();
    nn::Sequential model = make();
    lockstep::libtorch::convert_sync_batch_norm(world, *model);
    lockstep::libtorch::distributed_module replica(world, *model);
    torch::optim::SGD plain(reference->parameters(), 0.1);
    lockstep::libtorch::sharded_optimizer<torch::optim::SGD> sharded(replica, model->parameters(), 0.1);
    for (int step = 1; step <= 3; ++step) {
      const at::Tensor batch =
          (at::arange(8 * 16, at::device(device).dtype(at::kDouble)).square() * step).sin().view({8, 16});
      plain.zero_grad();
      reference->forward(batch).logsumexp(0).mean().backward();
      plain.step();
      sharded.zero_grad();
      const at::Tensor own = world.rank() == 0 ? batch.slice(0, 0, 3) : batch.slice(0, 3, 8);
      replica.backward(lockstep::libtorch::all_gather(world, model->forward(own)).logsumexp(0).mean(),
                       lockstep::mean_over(own.size(0)));
      sharded.step();
    }
    DOCTEST_CHECK(model->parameters()[0].allclose(reference->parameters()[0], 1e-9));
    DOCTEST_CHECK(model->buffers()[1].allclose(reference->buffers()[1], 1e-9));
  });
}

}  // namespace libtorch_tests
