// Habits that would give each rank a model of its own are named. Other tests check that right programs hear nothing.
#include <torch/nn/utils/clip_grad.h>

#include "libtorch/support.hpp"

namespace libtorch_tests {

inline Tensor own_samples(const world_type& world) { return pattern({3, 4}, world.rank().value()); }

TEST_CASE("a plain backward that the optimizer applies is named, wherever it comes") {
  struct loop {
    std::string steps;  // d: distributed.backward; p: a plain one; s: the optimizer's step; z: zero_grad
    bool is_wrong;
  };
  for (const loop& each : {loop{"zpszpszps", true},
                           {"ps", true},
                           {"psps", true},
                           {"zdszpszds", true},
                           {"zdps", true},
                           {"psd", true},
                           {"zppdszppds", false},
                           {"zdspzdspz", false},
                           {"pzds", false}}) {
    INFO(each.steps);
    const std::string printed = printed_by(2, [&](const world_type& world) {
      nn::Sequential model = perceptron();
      adapter::distributed_module distributed(world, *model);
      optim::SGD optimizer(model->parameters(), 0.1);
      for (const char what : each.steps) {
        if (what == 'd') distributed.backward(mean_loss(model, own_samples(world)), mean_over(3));
        if (what == 'p') mean_loss(model, own_samples(world)).backward();
        if (what == 's') optimizer.step();
        if (what == 'z') optimizer.zero_grad();
      }
    });
    CHECK_MESSAGE(test::occurrences(printed, "updated with this rank's gradient alone") == (each.is_wrong ? 2 : 0),
                  printed);
  }
}

TEST_CASE("with on_drift::fail, the second step of separate models fails the job") {
  int steps = 0;
  const std::string printed = printed_by(2, [&](const world_type& world) {
    nn::Embedding table(nn::EmbeddingOptions(50, 2).sparse(true));
    lockstep::data_parallel_options options;
    options.replica_check = lockstep::on_drift::fail;
    adapter::distributed_module distributed(world, *table, options);
    optim::SGD optimizer(table->parameters(), 0.1);
    for (int step = 0; step < 100 && world.rank() == 1; ++step, ++steps) {
      optimizer.zero_grad();
      table(torch::tensor({40 - step})).sum().backward();
      optimizer.step();
    }
    world.barrier();
  });
  check_says(printed, "failed: rank 1: parameter 'weight' was updated");
  CHECK(steps == 1);
}

TEST_CASE("a step that the program makes on the replica itself counts as synchronised") {
  run_silently(2, [](const world_type& world) {
    nn::Sequential model = perceptron();
    adapter::distributed_module distributed(world, *model);
    optim::Adam optimizer(model->parameters());
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      mean_loss(model, own_samples(world)).backward();
      distributed.replica().synchronize(mean_over(3));
      optimizer.step();
    }
  });
}

TEST_CASE("a trained tensor that the module did not list is named, and an input is not") {
  const auto train = [](const std::function<Tensor(nn::Sequential&)>& late) {
    return printed_by(2, [&](const world_type& world) {
      nn::Sequential model = perceptron();
      model->parameters()[1].requires_grad_(false);
      adapter::distributed_module distributed(world, *model);
      std::vector<Tensor> trained = model->parameters();
      const Tensor factor = late(model);
      trained.push_back(factor);
      optim::SGD optimizer(trained, 0.1);
      for (int step = 0; step < 3; ++step) {
        optimizer.zero_grad();
        const Tensor input = own_samples(world).requires_grad_();
        distributed.backward(mean_loss(model, input * factor), mean_over(3));
        input.detach().add_(input.grad());
        optimizer.step();
      }
    });
  };
  CHECK(!test::contains(train([](nn::Sequential& /*model*/) { return torch::ones({4}); }), "warning"));
  check_says(train([](nn::Sequential& /*model*/) { return torch::ones({4}).requires_grad_(); }),
             "a tensor of shape [4] is trained");
  check_says(train([](nn::Sequential& model) { return model->parameters()[1].requires_grad_(), torch::ones({4}); }),
             "parameter '0.bias' is trained");
}

TEST_CASE("stock batch-norm is named once, unless it is frozen, and a converted one needs a loss") {
  const auto train = [](const std::function<void(const world_type&, nn::Sequential&)>& prepare, bool has_loss = true) {
    return printed_by(2, [&](const world_type& world) {
      nn::Sequential model = convolutional();
      adapter::distributed_module distributed(world, *model);
      prepare(world, model);
      for (int step = 0; step < 2; ++step)
        distributed.backward(has_loss ? mean_loss(model, pattern({2, 2, 5, 5}, world.rank().value())) : Tensor(),
                             mean_over(2));
    });
  };
  CHECK(test::occurrences(train([](const world_type& /*world*/, nn::Sequential& /*model*/) {}),
                          "batch-norm '1' takes") == 1);
  CHECK(!test::contains(train([](const world_type& /*world*/, nn::Sequential& model) { model->eval(); }), "warning"));
  check_says(
      train([](const world_type& world, nn::Sequential& model) { adapter::convert_sync_batch_norm(world, *model); },
            false),
      "a batch of no rows");
}

TEST_CASE("a second backward without zero_grad adds up means, and is named where it would not") {
  const auto twice = [](const lockstep::weight& own, bool scales, const std::function<void(const Tensor&)>& between) {
    return printed_by(2, [&](const world_type& world) {
      nn::Sequential model = perceptron();
      adapter::distributed_module distributed(world, *model);
      lockstep::loss_scaler scaler;
      if (scales) distributed.use_loss_scaler(scaler);
      distributed.backward(mean_loss(model, own_samples(world)), own);
      for (const Tensor& parameter : model->parameters()) between(parameter.grad());
      distributed.backward(mean_loss(model, own_samples(world)), own);
    });
  };
  const auto keep = [](const Tensor& /*gradient*/) {};
  const std::string named = "parameter '0.weight' still has";
  CHECK(!test::contains(twice(mean_over(3), false, keep), named));
  check_says(twice(sum_over(3), false, keep), "warning: rank 0: " + named);
  check_says(twice(mean_over(3), true, keep), "failed: rank ");
  CHECK(!test::contains(twice(mean_over(3), true, [](const Tensor& gradient) { gradient.data().zero_(); }), named));
}

TEST_CASE("clip_grad_norm_ and torch::save are refused with a sharded optimizer") {
  const std::string printed = printed_by(2, [](const world_type& world) {
    nn::Sequential model = perceptron();
    adapter::distributed_module distributed(world, *model);
    adapter::sharded_optimizer<optim::Adam> optimizer(distributed, model->parameters());
    torch::serialize::OutputArchive archive;
    check_says(test::message_of([&] { archive << optimizer; }), "add_training_state");
    distributed.backward(mean_loss(model, own_samples(world)), mean_over(3));
    nn::utils::clip_grad_norm_(model->parameters(), 100);
    optimizer.step();
  });
  check_says(printed, "failed: rank ");
  check_says(printed, "distributed.clip_norm");
}

TEST_CASE("a sharded optimizer needs its module, all of its parameters, and one learning rate") {
  using distributed_type = adapter::distributed_module<lockstep::host::transport>;
  using change = std::function<void(std::optional<distributed_type>&, optim::Optimizer&)>;
  const auto train = [](std::size_t left_out, const change& after_backward) {
    return printed_by(2, [&](const world_type& world) {
      nn::Sequential model = perceptron();
      std::optional<distributed_type> distributed(std::in_place, world, *model);
      std::vector<Tensor> trained = model->parameters();
      trained.resize(trained.size() - left_out);
      adapter::sharded_optimizer<optim::SGD> optimizer(*distributed, trained, 0.1);
      distributed->backward(mean_loss(model, own_samples(world)), mean_over(3));
      if (world.rank() == 1) after_backward(distributed, optimizer);
      optimizer.step();
    });
  };
  check_says(train(1, [](auto& /*distributed*/, auto& /*optimizer*/) {}),
             "parameter '4.bias' is in no sharded_optimizer");
  check_says(train(0, [](auto& distributed, auto& /*optimizer*/) { distributed.reset(); }), "is gone");
  check_says(
      train(0, [](auto& /*distributed*/, auto& optimizer) { optimizer.param_groups()[0].options().set_lr(0.2); }),
      "the learning rate of the sharded optimizer");
}

TEST_CASE("once its sharded optimizer is gone, a module gives whole gradients again") {
  run_silently(2, [](const world_type& world) {
    nn::Sequential model = perceptron();
    nn::Sequential reference = perceptron();
    adapter::distributed_module distributed(world, *model);
    {
      const adapter::sharded_optimizer<optim::Adam> optimizer(distributed, model->parameters());
    }
    distributed.backward(mean_loss(model, share_of(world, pattern({4, 4}))), mean_over(2));
    mean_loss(reference, pattern({4, 4})).backward();
    check_same_gradients(*model, *reference);
  });
}

TEST_CASE("a rank that waits in backward is located at the caller's line") {
  int line = 0;
  const std::string printed = printed_by(2, [&](const world_type& world) {
    nn::Sequential model = perceptron();
    adapter::distributed_module distributed(world, *model);
    if (world.rank() == 1) return world.barrier();
    line = __LINE__ + 1;
    distributed.backward(Tensor(), mean_over(0));
  });
  check_says(printed, "habits.cpp:" + std::to_string(line));
}

}  // namespace libtorch_tests
