// Accumulation, clipping, the loss scaler, recomputation and dropped steps.
#include <torch/nn/utils/clip_grad.h>

#include "libtorch/support.hpp"

namespace libtorch_tests {

struct with_table : nn::Module {
  nn::Embedding table = register_module("table", nn::Embedding(nn::EmbeddingOptions(20, 4).sparse(true)));
  nn::Sequential head = register_module("head", perceptron());

  Tensor loss(const Tensor& tokens) { return mean_loss(head, table(tokens)); }
};

/// Runs `action` when backward reaches this tensor.
inline Tensor with_action(const Tensor& tensor, const std::function<void()>& action) {
  tensor.register_hook([action](const Tensor& /*gradient*/) { action(); });
  return tensor;
}

inline void exhaust_memory() { torch::empty({std::int64_t{1} << 60}, torch::kByte); }

TEST_CASE("unequal micro-batches and a clip give the whole batch's gradients, sparse ones too") {
  run_silently(2, [](const world_type& world) {
    const auto reference = initialised(std::make_shared<with_table>());
    const Tensor tokens = torch::tensor({3, 7, 3, 19, 0, 7, 7, 11, 2});
    reference->loss(tokens).backward();
    for (const Tensor& parameter : reference->parameters()) parameter.mutable_grad() = parameter.grad().to_dense();
    const double norm = nn::utils::clip_grad_norm_(reference->parameters(), 0.01);

    const auto model = initialised(std::make_shared<with_table>());
    adapter::distributed_module distributed(world, *model);
    const std::vector<Tensor> parts = tokens.split_with_sizes({1, 0, 4, 2, 2});
    const std::size_t last = world.rank() == 0 ? 3 : 4;
    for (std::size_t i = 0; world.rank() == 0 && i < last; ++i)
      distributed.accumulate(model->loss(parts[i]), mean_over(parts[i].size(0)));
    CHECK(distributed.backward(model->loss(parts[last]), mean_over(2)).total_weight() == 9);
    CHECK(distributed.clip_norm(0.01) == doctest::Approx(norm).epsilon(1e-9));
    CHECK(model->table->weight.grad().is_sparse());
    check_same_gradients(*model, *reference);
  });
}

TEST_CASE("micro-batches go through batch-norm with their own weights") {
  run_silently(2, [](const world_type& world) {
    nn::Sequential reference = convolutional();
    const Tensor first = pattern({5, 2, 5, 5}, 1);
    const Tensor second = pattern({3, 2, 5, 5}, 2);
    (mean_loss(reference, first) * 5 / 8).backward();
    (mean_loss(reference, second) * 3 / 8).backward();

    nn::Sequential model = convolutional();
    adapter::convert_sync_batch_norm(world, *model);
    adapter::distributed_module distributed(world, *model, small_buckets());
    const Tensor early = share_of(world, first, {4, 1});
    const Tensor late = share_of(world, second, {0, 3});
    distributed.accumulate(mean_loss(model, early), mean_over(early.size(0)));
    distributed.backward(mean_loss(model, late), mean_over(late.size(0)));
    check_same_gradients(*model, *reference);

    // A plain backward is right for sums, and refused for means.
    model->zero_grad();
    (mean_loss(model, early) * early.size(0)).backward();
    distributed.backward((model->forward(late) - 1).square().sum(), sum_over(early.size(0) + late.size(0)));
    check_same_gradients(*model, *reference);
    mean_loss(model, early).backward();
    const Tensor loss = mean_loss(model, late);
    check_says(test::message_of([&] { distributed.backward(loss, mean_over(4)); }), "distributed.accumulate");
  });
}

TEST_CASE("with a loss scaler, an overflow on one rank changes no weight, and the next step is unscaled") {
  run_silently(2, [](const world_type& world) {
    const Tensor batch = pattern({5, 4}).to(torch::kFloat);
    nn::Sequential reference = perceptron(torch::kFloat);
    nn::Sequential model = perceptron(torch::kFloat);
    adapter::distributed_module distributed(world, *model);
    optim::AdamW optimizer(model->parameters());
    lockstep::loss_scaler scaler({1024});
    distributed.use_loss_scaler(scaler);
    const auto step = [&](double factor) {
      optimizer.zero_grad();
      const Tensor own = share_of(world, batch);
      const auto loss_of = [&](const Tensor& samples) {
        const adapter::autocast precision(torch::kCPU, torch::kHalf);
        return torch::mse_loss(model->forward(samples), torch::ones({samples.size(0), 1})) * factor;
      };
      distributed.accumulate(loss_of(own.slice(0, 0, 1)), mean_over(1));
      return distributed.backward(loss_of(own.slice(0, 1)), mean_over(own.size(0) - 1));
    };
    CHECK(!step(world.rank() == 1 ? 1e6 : 1).finite());
    CHECK(distributed.clip_norm(1) == 0);
    optimizer.step();
    check_same_state(*model, *reference, 0);
    CHECK(scaler.scale() == 512);

    CHECK(step(1).finite());
    mean_loss(reference, batch).backward();
    check_same_gradients(*model, *reference, 0.01);
  });
}

TEST_CASE("a loss may be fp16, and a gradient in a flat buffer is there again after an overflow") {
  run_silently(2, [](const world_type& world) {
    nn::LinearImpl layer(nn::LinearOptions(2, 1).bias(false));
    const Tensor flat = torch::zeros({3, 2});
    layer.weight.mutable_grad() = flat.slice(0, 1, 2);
    adapter::distributed_module distributed(world, layer);
    lockstep::loss_scaler scaler;
    distributed.use_loss_scaler(scaler);
    const auto step = [&] {
      return distributed.backward(layer.forward(torch::ones({1, 2})).sum().to(torch::kHalf), mean_over(1));
    };
    CHECK(!step().finite());
    CHECK(!layer.weight.grad().defined());
    CHECK(step().finite());
    CHECK(flat[1].equal(torch::ones({2})));
  });
}

/// Reentrant checkpointing: backward runs the layer again, and a backward of its own through it.
struct recomputed : torch::autograd::Function<recomputed> {
  static Tensor forward(torch::autograd::AutogradContext* saved, const Tensor& input, nn::LinearImpl* layer) {
    saved->save_for_backward({input});
    saved->saved_data["weight"] = layer->weight;
    return input.mm(layer->weight.t());
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* saved,
                                                 const torch::autograd::variable_list& gradients) {
    const Tensor input = saved->get_saved_variables()[0].detach().requires_grad_();
    const torch::AutoGradMode with_gradients(true);
    input.mm(saved->saved_data["weight"].toTensor().t()).backward(gradients[0]);
    return {input.grad(), Tensor()};
  }
};

TEST_CASE("a parameter may grow and shrink between steps") {
  run_silently(3, [](const world_type& world) {
    nn::Module model;
    const Tensor points = model.register_parameter("points", pattern({4, 2}));
    adapter::distributed_module distributed(world, model);
    Tensor loss;
    for (const std::int64_t rows : {4, 900, 3}) {
      points.set_data(pattern({rows, 2}));
      distributed.resize();
      loss = points.square().sum() * world.rank().value();
      distributed.backward(loss, mean_over(1));
      CHECK(is_close(points.grad(), 2 * pattern({rows, 2})));
    }
  });
}

TEST_CASE("a shared layer may be recomputed any number of times, and from any step on") {
  run_silently(2, [](const world_type& world) {
    nn::LinearImpl layer(nn::LinearOptions(1, 1).bias(false));
    layer.weight.detach().fill_(1);
    adapter::distributed_module distributed(world, layer);
    for (const auto& [direct, again] : {std::pair(1, 0), {1, 1}, {0, 2}, {0, 1}, {1, 3}}) {
      Tensor x = torch::full({1, 1}, world.rank() == 0 ? 2.0 : 4.0).requires_grad_();
      for (int i = 0; i < again; ++i) x = recomputed::apply(x, &layer);
      if (direct != 0) x = layer.forward(x);
      layer.zero_grad();
      distributed.backward(x.sum(), mean_over(1));
      CHECK(layer.weight.grad().item<float>() == 3 * (direct + again));
    }
  });
}

TEST_CASE("when one rank runs out of memory between two batch-norms, all drop that step and go on") {
  const std::string printed = printed_by(3, [](const world_type& world) {
    nn::Sequential body = convolutional();
    nn::Sequential stem = initialised(nn::Sequential(nn::BatchNorm2d(2)));
    nn::Sequential reference = convolutional();
    nn::Sequential plain_stem = initialised(nn::Sequential(nn::BatchNorm2d(2)));
    nn::Module model;
    model.register_module("stem", stem);
    model.register_module("body", body);
    adapter::convert_sync_batch_norm(world, model);
    adapter::distributed_module distributed(world, model, small_buckets());
    distributed.drop_steps_when_out_of_memory();
    const Tensor batch = pattern({7, 2, 5, 5});
    const Tensor own = share_of(world, batch);
    const auto loss = [&](bool fails) {
      return mean_loss(body, with_action(stem->forward(own), [&, fails] {
                         if (fails && world.rank() == 1) exhaust_memory();
                       }));
    };
    CHECK(distributed.backward(loss(true), mean_over(own.size(0))).dropped());
    for (const Tensor& parameter : model.parameters()) CHECK(!parameter.grad().defined());
    distributed.accumulate(loss(true), mean_over(own.size(0)));
    CHECK(distributed.backward(loss(false), mean_over(own.size(0))).dropped());

    CHECK(!distributed.backward(loss(false), mean_over(own.size(0))).dropped());
    mean_loss(reference, plain_stem->forward(batch)).backward();
    check_same_gradients(*body, *reference);
    check_same_gradients(*stem, *plain_stem);
  });
  check_says(printed, "rank 1: backward ran out of memory at ");
  CHECK_MESSAGE(!test::contains(printed, "failed"), printed);
}

TEST_CASE("a program may still catch the exception, and finish the step itself") {
  run_silently(2, [](const world_type& world) {
    nn::Sequential first = initialised(nn::Sequential(nn::Linear(4, 4)));
    nn::Sequential rest = perceptron();
    first->register_module("rest", rest);
    adapter::distributed_module distributed(world, *first, small_buckets());
    for (const bool fails : {true, false}) {
      first->zero_grad();
      const Tensor hidden = with_action(first->forward(pattern({3, 4}, world.rank().value())), [&] {
        if (fails && world.rank() == 1) exhaust_memory();
      });
      try {
        distributed.backward(mean_loss(rest, hidden), mean_over(3));
        CHECK((!fails || world.rank() == 0));
      } catch (const c10::Error&) {
        CHECK(distributed.replica().finish().total_weight() == 6);
      }
      for (const Tensor& parameter : first->parameters()) world.require_same("a gradient", parameter.grad());
    }
  });
}

TEST_CASE("two tensors over one weight's memory are tied, if they share a gradient too") {
  run_silently(2, [](const world_type& world) {
    nn::Module model;
    const Tensor first = model.register_parameter("first", torch::ones({2}));
    const Tensor second = model.register_parameter("second", first.detach());
    first.mutable_grad() = second.mutable_grad() = torch::zeros({2});
    adapter::distributed_module distributed(world, model);
    distributed.backward((first + 2 * second).sum() * world.rank().value(), mean_over(1));
    CHECK(first.grad().equal(torch::full({2}, 1.5)));
  });
}

TEST_CASE("a layer that only a rank without samples ran has no gradient there either") {
  run_silently(2, [](const world_type& world) {
    nn::Sequential model = perceptron();
    const Tensor unused = model->register_parameter("unused", torch::ones({1}, torch::kDouble));
    adapter::distributed_module distributed(world, *model);
    const Tensor own = share_of(world, pattern({1, 4}));
    const Tensor loss = mean_loss(model, own);
    distributed.backward(own.size(0) == 0 ? loss * unused.sum() : loss, mean_over(own.size(0)));
    CHECK(!unused.grad().defined());
  });
}

}  // namespace libtorch_tests
