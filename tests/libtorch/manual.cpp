// The C++ blocks of docs/adapters.md.
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>

#include "libtorch/support.hpp"

namespace libtorch_tests {

/// Sample i is the unit vector of its class, i modulo 3.
struct unit_vectors : torch::data::datasets::Dataset<unit_vectors> {
  torch::data::Example<> get(std::size_t index) override {
    const auto label = static_cast<std::int64_t>(index % 3);
    return {torch::eye(3)[label], torch::scalar_tensor(label, torch::kLong)};
  }
  std::optional<std::size_t> size() const override { return 7; }
};

TEST_CASE("the manual's validation and contrastive loss") {
  run_silently(2, [](const world_type& world) {
    nn::Linear model(nn::LinearOptions(3, 3).bias(false));
    model->weight.detach().copy_(torch::diag(torch::tensor({1.0, 1.0, -1.0})));
    adapter::distributed_module distributed(world, *model);
    const auto loader =
        adapter::make_data_loader(world, unit_vectors().map(torch::data::transforms::Stack<>()), 3, {0, false});

    lockstep::mean_metric accuracy;
    for (auto& batch : *loader) {
      const torch::Tensor right = model->forward(batch.data).argmax(1) == batch.target;
      accuracy.add(right.sum().item<double>(), batch.share.size());
    }
    const double over_all_ranks = accuracy.result(world);
    CHECK(over_all_ranks == 5.0 / 7);

    const auto& batch = *loader->begin();
    const Tensor queries = model(batch.data);
    const Tensor keys = model(batch.data * 2);
    const torch::Tensor scores = queries.mm(lockstep::libtorch::all_gather(world, keys).t());
    const torch::Tensor partners = torch::arange(queries.size(0)) + static_cast<std::int64_t>(batch.share.offset());
    distributed.backward(torch::cross_entropy_loss(scores, partners), lockstep::mean_over(queries.size(0)));
    const Tensor weight = model->weight.detach().clone().requires_grad_();
    torch::cross_entropy_loss(2 * weight.t().mm(weight), torch::arange(3)).backward();
    CHECK(is_close(model->weight.grad(), weight.grad(), 1e-5));
  });
}

TEST_CASE("the manual's sharded step in mixed precision") {
  run_silently(2, [](const world_type& world) {
    nn::Sequential model = perceptron(torch::kFloat);
    adapter::distributed_module distributed(world, *model);
    const Tensor first = pattern({3, 4}, world.rank().value()).to(torch::kFloat);
    const Tensor last = first.slice(0, 1) * 2;
    const auto loss_now = [&] { return world.sum(mean_loss(model, first).item<double>()); };
    const double before = loss_now();

    lockstep::libtorch::sharded_optimizer<torch::optim::AdamW> optimizer(distributed, model->parameters(), 0.01);
    lockstep::loss_scaler scaler;
    distributed.use_loss_scaler(scaler);
    const auto loss_of = [&](const torch::Tensor& samples) {
      const lockstep::libtorch::autocast precision(samples.device(), torch::kHalf);
      return mean_loss(model, samples);
    };
    optimizer.zero_grad();
    distributed.accumulate(loss_of(first), lockstep::mean_over(first.size(0)));
    distributed.backward(loss_of(last), lockstep::mean_over(last.size(0)));
    distributed.clip_norm(1.0);
    optimizer.step();

    // The first scales overflow.
    CHECK(loss_now() == before);
    for (int step = 0; step < 8; ++step) {
      optimizer.zero_grad();
      distributed.backward(loss_of(first), mean_over(3));
      optimizer.step();
    }
    CHECK(loss_now() < before);
  });
}

}  // namespace libtorch_tests
