// Synchronised batch-norm, and gathers.
#include "libtorch/support.hpp"

namespace libtorch_tests {

TEST_CASE("converted batch-norm gives one process's gradients and statistics, with uneven and empty shares") {
  for (const std::vector<std::int64_t>& rows : {std::vector<std::int64_t>{7}, {1, 6}, {5, 0, 2}}) {
    run_silently(static_cast<int>(rows.size()), [&](const world_type& world) {
      nn::Sequential reference = convolutional();
      nn::Sequential model = convolutional();
      adapter::convert_sync_batch_norm(world, *model);
      adapter::distributed_module distributed(world, *model, small_buckets());
      for (const double step : {1, 2}) {
        const Tensor batch = pattern({7, 2, 5, 5}, step) + 3;
        const Tensor own = share_of(world, batch, rows);
        reference->zero_grad();
        mean_loss(reference, batch).backward();
        model->zero_grad();
        if (step == 1) distributed.backward(mean_loss(model, own), mean_over(own.size(0)));
        if (step == 2) distributed.backward((model->forward(own) - 1).square().sum(), sum_over(own.size(0)));
        check_same_gradients(*model, *reference);
        check_same_state(*model, *reference);
      }
      // Evaluation is local.
      model->eval();
      reference->eval();
      if (world.rank() == 0)
        CHECK(is_close(model->forward(pattern({2, 2, 5, 5})), reference->forward(pattern({2, 2, 5, 5}))));
    });
  }
}

TEST_CASE("sync_batch_norm takes a share of one row, with each of a stock layer's options") {
  const nn::BatchNormOptions usual(3);
  for (const nn::BatchNormOptions& options :
       {usual, nn::BatchNormOptions(usual).momentum(std::nullopt), nn::BatchNormOptions(usual).affine(false),
        nn::BatchNormOptions(usual).affine(false).track_running_stats(false)}) {
    run_silently(3, [&](const world_type& world) {
      const auto with = [](auto norm) { return initialised(nn::Sequential(nn::Linear(4, 3), norm, nn::Tanh())); };
      nn::Sequential reference = with(nn::BatchNorm1d(options));
      nn::Sequential model = with(adapter::sync_batch_norm(world, options));
      adapter::distributed_module distributed(world, *model);
      for (const double step : {1, 2}) {
        const Tensor own = share_of(world, pattern({4, 4}, step));
        reference->zero_grad();
        mean_loss(reference, pattern({4, 4}, step)).backward();
        model->zero_grad();
        distributed.backward(mean_loss(model, own), mean_over(own.size(0)));
      }
      check_same_gradients(*model, *reference);
      check_same_state(*model, *reference);
      model = std::dynamic_pointer_cast<nn::SequentialImpl>(model->clone());
      model->eval();
      reference->eval();
      if (world.rank() == 1) CHECK(is_close(model->forward(pattern({3, 4})), reference->forward(pattern({3, 4}))));
    });
  }
}

TEST_CASE("a conversion outlasts `to`, works under autocast and in inference mode, and spares other models") {
  run_silently(2, [](const world_type& world) {
    nn::Sequential reference = convolutional(torch::kFloat);
    nn::Sequential model = convolutional();
    adapter::convert_sync_batch_norm(world, *model);
    model->to(torch::kFloat);
    adapter::distributed_module distributed(world, *model);
    const Tensor batch = pattern({9, 2, 5, 5}).to(torch::kFloat);
    const Tensor own = share_of(world, batch, {2, 7});
    mean_loss(reference, batch).backward();
    Tensor loss;
    {
      const adapter::autocast precision(torch::kCPU, torch::kBFloat16);
      const Tensor output = model->forward(own);
      CHECK((output.scalar_type() == torch::kBFloat16));
      loss = (output.to(torch::kFloat) - 1).square().mean();
    }
    distributed.backward(loss, mean_over(own.size(0)));
    check_same_gradients(*model, *reference, 0.05);
    const c10::InferenceMode inference;
    CHECK(is_close(model->forward(own), share_of(world, reference->forward(batch), {2, 7}), 1e-5));
  });
}

TEST_CASE("with the channels last, fp32 statistics are as accurate on one rank as on two") {
  for (const int ranks : {1, 2}) {
    run_silently(ranks, [](const world_type& world) {
      nn::BatchNorm2d layer(nn::BatchNormOptions(16).momentum(1));
      adapter::convert_sync_batch_norm(world, *layer);
      // Mostly one value, as an image's background is, so that rounding errors add up.
      const Tensor batch = (pattern({64, 16, 28, 28}) - 0.9).relu() + 0.37;
      layer(share_of(world, batch).to(torch::kFloat).contiguous(at::MemoryFormat::ChannelsLast));
      CHECK(is_close(layer->running_mean, batch.mean({0, 2, 3}), 2e-6));
      CHECK(is_close(layer->running_var, batch.var({0, 2, 3}), 2e-6));
    });
  }
}

TEST_CASE("one module's loss may go through another's batch-norm, as a generator's does") {
  run_silently(2, [](const world_type& world) {
    const auto make_generator = [] { return initialised(nn::Sequential(nn::Conv2d(1, 2, 1), nn::Tanh())); };
    nn::Sequential generator = make_generator();
    nn::Sequential critic = convolutional();
    nn::Sequential plain_generator = make_generator();
    nn::Sequential plain_critic = convolutional();
    adapter::convert_sync_batch_norm(world, *critic);
    adapter::distributed_module of_generator(world, *generator);
    adapter::distributed_module of_critic(world, *critic);
    const auto train = [](nn::Sequential& maker, nn::Sequential& judge, const Tensor& noise, const auto& backward) {
      optim::SGD first(maker->parameters(), 0.1);
      optim::SGD second(judge->parameters(), 0.1);
      for (int step = 0; step < 3; ++step) {
        const Tensor made = maker->forward(noise);
        second.zero_grad();
        backward(false, mean_loss(judge, made.detach()));
        second.step();
        first.zero_grad();
        backward(true, -mean_loss(judge, made));
        first.step();
      }
    };
    const Tensor noise = pattern({7, 1, 5, 5});
    const Tensor own = share_of(world, noise, {5, 2});
    train(plain_generator, plain_critic, noise, [](bool /*is_maker*/, const Tensor& loss) { loss.backward(); });
    train(generator, critic, own, [&](bool is_maker, const Tensor& loss) {
      (is_maker ? of_generator : of_critic).backward(loss, mean_over(own.size(0)));
    });
    check_same_state(*generator, *plain_generator);
    check_same_state(*critic, *plain_critic);
  });
}

TEST_CASE("compare_with_one_rank keeps converted layers to one rank") {
  run_silently(2, [](const world_type& world) {
    nn::Sequential model = convolutional();
    adapter::convert_sync_batch_norm(world, *model);
    adapter::distributed_module distributed(world, *model);
    optim::SGD optimizer(model->parameters(), 0.1);
    const Tensor batch = pattern({5, 2, 5, 5});
    distributed.backward(mean_loss(model, share_of(world, batch)), mean_over(share_of(world, batch).size(0)));
    CHECK(compare_with_one_rank(distributed.replica(), [&] { mean_loss(model, batch).backward(); }).relative_error <
          1e-9);
    optimizer.step();
  });
}

TEST_CASE("a contrastive loss over all_gather is one process's, with uneven and empty shares") {
  run_silently(3, [](const world_type& world) {
    const std::vector<std::int64_t> rows{4, 0, 3};
    const auto encoder = [] { return initialised(nn::Sequential(nn::Linear(4, 5), nn::Tanh())); };
    nn::Sequential reference = encoder();
    const Tensor queries = pattern({7, 4}, 1);
    const Tensor keys = pattern({7, 4}, 2);
    const Tensor partners = torch::arange(7);
    torch::cross_entropy_loss(reference->forward(queries).mm(reference->forward(keys).t()), partners).backward();

    nn::Sequential model = encoder();
    adapter::distributed_module distributed(world, *model, small_buckets());
    const Tensor own = share_of(world, queries, rows);
    const Tensor all_keys = adapter::all_gather(world, model->forward(share_of(world, keys, rows)));
    distributed.backward(
        torch::cross_entropy_loss(model->forward(own).mm(all_keys.t()), share_of(world, partners, rows)),
        mean_over(own.size(0)));
    check_same_gradients(*model, *reference);

    // Every rank may also compute the whole loss, and one without samples need not run the model.
    model->zero_grad();
    const auto gathered = [&](const Tensor& batch) {
      return adapter::all_gather(world, own.size(0) == 0 ? Tensor() : model->forward(share_of(world, batch, rows)));
    };
    const Tensor all_queries = gathered(queries);
    distributed.backward(torch::cross_entropy_loss(all_queries.mm(gathered(keys).t()), partners),
                         mean_over(own.size(0)));
    check_same_gradients(*model, *reference);
  });
}

TEST_CASE("gathers take scalars and predictions of any lengths, and name shapes that do not fit") {
  run_silently(3, [](const world_type& world) {
    const std::int64_t rank = world.rank().value();
    CHECK(adapter::all_gather(world, torch::scalar_tensor(rank, torch::kLong)).equal(torch::arange(3)));
    CHECK(!adapter::all_gather(world, Tensor()).defined());
    check_says(test::message_of([&] { adapter::all_gather(world, torch::zeros({1, rank == 2 ? 5 : 4})); }),
               "Float [1, 5] from member 2");

    const auto prediction = [](std::int64_t sample) { return torch::full({sample, 2}, sample); };
    const std::vector<std::vector<std::int64_t>> dealt{{3, 0}, {}, {1, 4, 2, 3}};
    const std::vector<std::int64_t>& indices = dealt[static_cast<std::size_t>(rank)];
    std::vector<Tensor> own(indices.size());
    std::transform(indices.begin(), indices.end(), own.begin(), prediction);
    const std::vector<Tensor> all = adapter::gather_in_order(world, indices, own);
    REQUIRE(all.size() == 5);
    for (std::size_t i = 0; i < all.size(); ++i) CHECK(all[i].equal(prediction(static_cast<std::int64_t>(i))));
  });
}

}  // namespace libtorch_tests
