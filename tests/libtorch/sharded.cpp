// Full sharding of a module.
#include "lockstep/adapters/libtorch/sharded.hpp"

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/utils/clip_grad.h>

#include "libtorch/support.hpp"

namespace libtorch_tests {

using sharded_module = adapter::fully_sharded_module<lockstep::host::transport>;

/// For inputs of 4 features. It has a unit inside a unit, one that runs twice, a weight that two units share, a frozen
/// unit, batch-norm, a weight that is not contiguous, a hook, a unit that only some samples use, and one that none
/// does.
struct awkward : nn::Module {
  explicit awkward(sharded_module* owner = nullptr, double key = 0) : sharded(owner) {
    last->register_parameter("tied", first->weight);
    to(torch::kDouble);
    for (const Tensor& parameter : parameters()) parameter.detach().copy_(0.5 * pattern(parameter.sizes(), ++key));
    twice->weight.set_data(twice->weight.t().contiguous().t());
    for (const Tensor& parameter : frozen->parameters()) parameter.requires_grad_(false);
    twice->bias.register_hook([](const Tensor& gradient) { return 3 * gradient; });
    if (sharded == nullptr) return;
    sharded->add_unit(*outer[0]);
    for (const auto& child : children()) sharded->add_unit(*child);
  }

  Tensor run(const nn::Module& part, const std::function<Tensor()>& forward) const {
    return sharded == nullptr ? forward() : sharded->run(part, forward);
  }

  Tensor loss(const Tensor& samples) {
    return run(*this, [&] {
      Tensor x = run(*first, [&] { return first(samples * gain); }).tanh_();
      Tensor aside;
      for (int i = 0; i < 2; ++i) x = run(*twice, [&] { return (aside = twice(x)).tanh(); });
      x = run(*frozen, [&] { return frozen(x); });
      x = run(*outer, [&] { return run(*outer[0], [&] { return outer->forward(x); }); });
      const Tensor is_large = samples.slice(1, 0, 1) > 0.9;
      x = run(*rare, [&] { return is_large.any().item<bool>() ? x + is_large * rare(x) : x; });
      run(*unused, [&] { return unused(x); });
      x = run(*last, [&] { return last(x).mm(first->weight); });
      return (x - 1).square().mean() + aside.square().mean();
    });
  }

  /// The parameters, with the tied one once.
  std::vector<Tensor> distinct() const {
    auto all = named_parameters();
    all.erase("last.tied");
    return all.values();
  }

  /// Copies of the parameters, and the buffers.
  std::vector<Tensor> state() {
    const torch::NoGradGuard no_grad;
    std::vector<Tensor> all = buffers();
    const std::function<Tensor(const nn::Module&)> copy = [&](const nn::Module& part) {
      for (const Tensor& parameter : part.parameters(&part != this)) all.push_back(parameter.clone());
      return Tensor();
    };
    run(*this, [&] {
      for (const auto& child : children()) run(*outer[0], [&] { return run(*child, [&] { return copy(*child); }); });
      return copy(*this);
    });
    return all;
  }

  sharded_module* sharded;
  Tensor gain = register_parameter("gain", torch::ones({}));
  nn::Linear first = register_module("first", nn::Linear(4, 7));
  nn::Linear twice = register_module("twice", nn::Linear(7, 7));
  nn::Linear frozen = register_module("frozen", nn::Linear(7, 7));
  nn::Sequential outer = register_module("outer", nn::Sequential(nn::Linear(nn::LinearOptions(7, 6).bias(false)),
                                                                 nn::Unflatten(nn::UnflattenOptions(1, {3, 2})),
                                                                 nn::BatchNorm1d(3), nn::Flatten(), nn::Linear(6, 7)));
  nn::Linear rare = register_module("rare", nn::Linear(7, 7));
  nn::Linear unused = register_module("unused", nn::Linear(7, 2));
  nn::Linear last = register_module("last", nn::Linear(7, 7));
};

void check_same_tensors(const std::vector<Tensor>& found, const std::vector<Tensor>& expected) {
  REQUIRE(found.size() == expected.size());
  for (std::size_t i = 0; i < found.size(); ++i) CHECK_MESSAGE(is_close(found[i], expected[i], 1e-7), i);
}

/// Steps of two micro-batches, of which the second has two samples.
std::vector<Tensor> micro_batches(int step) { return {pattern({7, 4}, step), pattern({2, 4}, 0.3 * step)}; }

void step_alone(awkward& model, optim::Optimizer& optimizer, int step) {
  optimizer.zero_grad();
  for (const Tensor& part : micro_batches(step)) (model.loss(part) * part.size(0) / 9).backward();
  CHECK(nn::utils::clip_grad_norm_(model.distinct(), 0.1) > 0.1);
  optimizer.step();
}

template <class Parallel>
void step_together(const world_type& world, awkward& model, Parallel& parallel, optim::Optimizer& optimizer, int step) {
  const Tensor first = share_of(world, micro_batches(step)[0]);
  const Tensor last = share_of(world, micro_batches(step)[1]);
  optimizer.zero_grad();
  parallel.accumulate(model.loss(first), mean_over(first.size(0)));
  parallel.backward(model.loss(last), mean_over(last.size(0)));
  parallel.clip_norm(0.1);
  optimizer.step();
}

struct sharding_turn {
  int ranks;
  int sharers;  ///< 0 for a replicated run, and -1 for one with a sharded optimizer.
};

template <class Optimizer, class Options>
void check_turns(const Options& options, const std::vector<sharding_turn>& turns) {
  awkward reference;
  Optimizer plain(reference.distinct(), options);
  const test::scratch_folder folder;
  int done = 0;
  for (const sharding_turn& turn : turns) {
    for (int step = done; step < done + 2; ++step) step_alone(reference, plain, step);
    const std::vector<Tensor> expected = reference.state();
    run_silently(turn.ranks, [&](const world_type& world) {
      const int rank = world.rank().value();
      const auto train = [&](awkward& model, auto& parallel, const auto& weights, optim::Optimizer& optimizer) {
        lockstep::checkpoint state(world, folder / "run");
        adapter::add_training_state(state, weights, optimizer);
        CHECK(state.load().has_value() == (done != 0));
        for (int step = done; step < done + 2; ++step) step_together(world, model, parallel, optimizer, step);
        state.save();
        check_same_tensors(model.state(), expected);
      };
      std::optional<sharded_module> sharded;
      if (turn.sharers == turn.ranks) sharded.emplace(world);
      if (turn.sharers > 0 && !sharded) {
        const world_type sharers = world.split(rank / turn.sharers);
        sharded.emplace(sharers, world.split(rank % turn.sharers));
      }
      awkward model(sharded ? &*sharded : nullptr, /*key=*/rank + done);
      adapter::convert_sync_batch_norm(world, model);
      if (sharded) {
        sharded->shard(model);
        Optimizer optimizer(sharded->parameters(), options);
        return train(model, *sharded, *sharded, optimizer);
      }
      adapter::distributed_module distributed(world, model);
      std::unique_ptr<Optimizer> optimizer = std::make_unique<Optimizer>(model.distinct(), options);
      if (turn.sharers < 0)
        optimizer = std::make_unique<adapter::sharded_optimizer<Optimizer>>(distributed, model.distinct(), options);
      train(model, distributed, model, *optimizer);
    });
    done += 2;
  }
}

TEST_CASE("a fully sharded module trains as one process does, and resumes in every mode") {
  check_turns<optim::AdamW>(optim::AdamWOptions(0.01).weight_decay(0.1),
                            {{3, 3}, {2, 0}, {5, 5}, {3, -1}, {6, 3}, {1, 1}, {2, 1}, {2, 2}});
  check_turns<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9), {{4, 2}, {6, 6}, {1, 0}});
}

TEST_CASE("a fully sharded module keeps each element on one rank, and goes through a weight file") {
  const test::scratch_folder folder;
  awkward reference;
  const std::vector<Tensor> expected = reference.state();
  run_silently(3, [&](const world_type& world) {
    sharded_module sharded(world);
    awkward model(&sharded);
    model.buffers()[0].fill_(world.rank().value());
    sharded.shard(model);
    std::int64_t kept = 0;
    for (const Tensor& shard : sharded.parameters()) kept += shard.numel();
    std::int64_t trained = 0;
    for (const Tensor& each : model.distinct()) trained += each.requires_grad() ? each.numel() : 0;
    CHECK(world.sum(kept) == trained);
    CHECK(
        (sharded.named_parameters()["first.weight"].dim() == 2 && sharded.named_parameters()["first.bias"].dim() == 1));

    std::vector<Tensor> not_empty;
    for (const Tensor& shard : sharded.parameters()) {
      if (shard.numel() != 0) not_empty.push_back(shard);
    }
    optim::Adam partial(not_empty, 0.1);
    lockstep::checkpoint state(world, folder / "state");
    check_says(test::message_of([&] { adapter::add_training_state(state, sharded, partial); }), "the empty shards too");
    check_same_tensors(model.state(), expected);
    lockstep::save_safetensors(world, folder / "weights", sharded);
  });
  awkward whole(nullptr, 5);
  lockstep::load_safetensors(folder / "weights", adapter::state_dict(whole));
  check_same_tensors(whole.state(), expected);
  run_silently(2, [&](const world_type& world) {
    sharded_module sharded(world);
    awkward model(&sharded, 5);
    model.buffers()[0].fill_(5);
    sharded.shard(model);
    const std::vector<Tensor> before = model.state();
    adapter::load_renamed(world, folder / "weights", sharded,
                          [](const std::string& name) { return name == "gain" ? name : ""; });
    const std::vector<Tensor> after = model.state();
    int changed = 0;
    for (std::size_t i = 0; i < after.size(); ++i) changed += after[i].equal(before[i]) ? 0 : 1;
    CHECK(changed == 1);
    lockstep::load_safetensors(world, folder / "weights", sharded);
    check_same_tensors(model.state(), expected);
  });
}

/// Runs the whole model as one unit, and its first layer as another.
Tensor sharded_loss(sharded_module& sharded, nn::Sequential& model, const Tensor& samples) {
  return sharded.run(*model, [&] { return sharded.run(*model[0], [&] { return mean_loss(model, samples); }); });
}

TEST_CASE("a fully sharded module computes in 16 bits or under autocast, and skips a step that overflows") {
  nn::Sequential reference = perceptron();
  mean_loss(reference, pattern({2, 4})).backward();
  const double norm = nn::utils::clip_grad_norm_(reference->parameters(), 1e9);
  for (const lockstep::dtype type : {lockstep::dtype::f16, lockstep::dtype::bf16, lockstep::dtype::f32}) {
    run_silently(3, [&](const world_type& world) {
      lockstep::sharding_options options;
      options.compute_type = type;
      sharded_module sharded(world, options);
      nn::Sequential model = perceptron(torch::kFloat);
      sharded.add_unit(*model[0]);
      sharded.shard(*model);
      optim::RMSprop optimizer(sharded.parameters());
      lockstep::loss_scaler scaler({0x1p20});
      sharded.use_loss_scaler(scaler);
      const Tensor samples = share_of(world, pattern({2, 4})).to(torch::kFloat);
      int skipped = -1;
      for (bool is_finite = false; !is_finite && skipped < 20; ++skipped) {
        optimizer.zero_grad();
        Tensor loss;
        {
          const adapter::autocast precision(at::kCPU, type == lockstep::dtype::bf16 ? at::kBFloat16 : at::kHalf);
          loss = sharded_loss(sharded, model, samples);
        }
        is_finite = sharded.backward(samples.size(0) == 0 ? Tensor() : loss, mean_over(samples.size(0))).finite();
        CHECK(sharded.parameters()[0].grad().defined() == is_finite);
      }
      CHECK((skipped > 0) == (type != lockstep::dtype::bf16));
      CHECK(sharded.parameters()[0].element_size() == 4);
      CHECK(sharded.clip_norm(1e9) == doctest::Approx(norm).epsilon(0.05));
    });
  }
}

TEST_CASE("a fully sharded unit may be recomputed, and have sparse gradients") {
  struct recomputed_product : torch::autograd::Function<recomputed_product> {
    static Tensor forward(torch::autograd::AutogradContext* saved, const Tensor& input, const Tensor* weight) {
      saved->saved_data = {{"input", input.detach()}, {"weight", *weight}};
      return input.mm(*weight);
    }
    static torch::autograd::variable_list backward(torch::autograd::AutogradContext* saved,
                                                   const torch::autograd::variable_list& gradients) {
      const Tensor input = saved->saved_data["input"].toTensor().requires_grad_();
      const torch::AutoGradMode with_gradients(true);
      input.mm(saved->saved_data["weight"].toTensor()).backward(gradients[0]);
      return {input.grad(), Tensor()};
    }
  };
  const auto loss_of = [](const Tensor& weight, const Tensor& rows) {
    return recomputed_product::apply(torch::embedding(weight, rows, -1, false, /*sparse=*/true), &weight)
        .square()
        .mean();
  };
  const Tensor rows = torch::tensor({0, 3, 3, 1, 4});
  const Tensor reference = pattern({5, 5}).requires_grad_();
  loss_of(reference, rows).backward();
  run_silently(3, [&](const world_type& world) {
    nn::Module model;
    const Tensor weight = model.register_parameter("weight", pattern({5, 5}));
    sharded_module sharded(world);
    sharded.shard(model);
    const Tensor own = share_of(world, rows);
    sharded.backward(sharded.run(model, [&] { return loss_of(weight, own); }), mean_over(own.size(0)));
    optim::SGD(sharded.parameters(), 1).step();
    CHECK(is_close(sharded.run(model, [&] { return weight.clone(); }), reference - reference.grad()));
  });
}

TEST_CASE("a parameter that is frozen for a fully sharded resume leaves its moments on disk") {
  const test::scratch_folder folder;
  for (const bool is_frozen : {false, true}) {
    run_silently(2, [&](const world_type& world) {
      sharded_module sharded(world);
      nn::Sequential model = perceptron();
      model->parameters()[0].requires_grad_(!is_frozen);
      sharded.add_unit(*model[0]);
      sharded.shard(*model);
      optim::Adam optimizer(sharded.parameters(), 0.1);
      lockstep::checkpoint state(world, folder / "run");
      adapter::add_training_state(state, sharded, optimizer);
      CHECK(state.load().has_value() == is_frozen);
      sharded.backward(sharded_loss(sharded, model, pattern({3, 4})), mean_over(3));
      optimizer.step();
      CHECK(optimizer.state().count(sharded.parameters()[0].unsafeGetTensorImpl()) == (is_frozen ? 0 : 1));
      state.save();
    });
  }
}

TEST_CASE("misuse of a fully sharded module is named") {
  using mistake = std::function<void(sharded_module&, nn::Sequential&)>;
  const Tensor x = pattern({3, 4});
  const auto check = [](const std::string& cause, const mistake& make) {
    const std::string printed = printed_by(2, [&](const world_type& world) {
      sharded_module sharded(world);
      nn::Sequential model = perceptron();
      sharded.add_unit(*model[0]);
      check_says(test::message_of([&] { model[0]->to(torch::kFloat); }), "gave up its memory");
      check_says(test::message_of([&] { sharded.parameters(); }), "call `shard(model)`");
      sharded.shard(*model);
      make(sharded, model);
    });
    check_says(printed, cause);
  };
  const auto step = [&](sharded_module& sharded, nn::Sequential& model) {
    sharded.backward(sharded_loss(sharded, model, x), mean_over(3));
  };
  check("'0.bias' is sharded; read it, and views of it, only inside sharded.run of unit '0'",
        [&](auto& sharded, auto& model) { sharded.run(*model, [&] { model[0]->parameters()[1].sum(); }); });
  check("only inside sharded.run", [&](auto& /*sharded*/, auto& model) { model->forward(x); });
  check("to sharded.backward", [&](auto& sharded, auto& model) { sharded_loss(sharded, model, x).backward(); });
  check("before the next forward", [&](auto& sharded, auto& model) {
    const Tensor early = sharded_loss(sharded, model, x);
    sharded.accumulate(sharded_loss(sharded, model, x), mean_over(3));
    sharded.backward(early, mean_over(3));
  });
  check("cannot reach its shards", [&](auto& sharded, auto& model) {
    sharded.run(*model[0], [&] { return model[0]->parameters()[0].sum(); }).backward();
  });
  check("give the optimizer sharded.parameters()", [&](auto& sharded, auto& model) {
    step(sharded, model);
    optim::SGD(model->parameters(), 0.1).step();
  });
  check("zero_grad()", [&](auto& sharded, auto& model) { step(sharded, model), step(sharded, model); });
  check("warning: rank 0: the shards' gradients were changed", [&](auto& sharded, auto& model) {
    step(sharded, model);
    nn::utils::clip_grad_norm_(sharded.parameters(), 1e-3);
    optim::SGD(sharded.parameters(), 0.1).zero_grad();
    step(sharded, model);
  });
  check("the shard of '2.weight' still has", [&](auto& sharded, auto& model) {
    step(sharded, model);
    optim::SGD({sharded.parameters()[0], sharded.parameters()[1], sharded.parameters()[3]}, 0.1).zero_grad(false);
    step(sharded, model);
  });
  check("'0.weight' was frozen", [&](auto& sharded, auto& model) {
    sharded.parameters()[0].requires_grad_(false);
    step(sharded, model);
  });
  check("from this rank's shard of '0.weight'", [&](auto& sharded, auto& model) {
    sharded.backward(sharded_loss(sharded, model, x) + sharded.parameters()[0].square().sum(), mean_over(3));
  });
  check("was written inside `run`", [&](auto& sharded, auto& model) {
    sharded.run(*model[0], [&] { model[0]->parameters()[0].detach().zero_(); });
  });
  check("given other memory", [&](auto& sharded, auto& model) {
    model->parameters()[0].set_data(pattern({33, 4}));
    step(sharded, model);
  });
  check("that is no unit", [&](auto& sharded, auto& model) { sharded.run(*model[2], [] {}); });
  check("inside `run`; return the loss",
        [&](auto& sharded, auto& model) { sharded.run(*model, [&] { step(sharded, model); }); });
  check("after `shard`", [&](auto& sharded, auto& model) { sharded.add_unit(*model[2]); });
}

TEST_CASE("ranks that run different units, and models that cannot be sharded, are named") {
  const auto check = [](const std::string& cause,
                        const std::function<void(sharded_module&, nn::Sequential&, int)>& make) {
    check_says(printed_by(2,
                          [&](const world_type& world) {
                            sharded_module sharded(world);
                            nn::Sequential model(nn::Linear(4, 4), nn::Linear(4, 4));
                            make(sharded, model, world.rank().value());
                          }),
               cause);
  };
  check("'1'", [](sharded_module& sharded, nn::Sequential& model, int rank) {
    for (const auto& layer : model->children()) sharded.add_unit(*layer);
    sharded.shard(*model);
    sharded.run(*model[static_cast<std::size_t>(rank)], [] {});
    sharded.backward({}, mean_over(0));
  });
  check("would untie them", [](sharded_module& sharded, nn::Sequential& model, int /*rank*/) {
    model->parameters()[2].set_data(model->parameters()[0]);
    sharded.add_unit(*model[0]);
    sharded.shard(*model);
  });
  check("was given other values after `add_unit`", [](sharded_module& sharded, nn::Sequential& model, int /*rank*/) {
    sharded.add_unit(*model[0]);
    model->parameters()[0].set_data(pattern({4, 4}));
    sharded.shard(*model);
  });
  check("no part of the model", [](sharded_module& sharded, nn::Sequential& model, int /*rank*/) {
    sharded.add_unit(*model[0]);
    sharded.shard(*model[1]);
  });
  check("differ in dtype", [](sharded_module& sharded, nn::Sequential& model, int /*rank*/) {
    model[1]->to(torch::kDouble);
    sharded.shard(*model);
  });
}

TEST_CASE("the manual's fully sharded trainer") {
  run_silently(3, [](const world_type& world) {
    lockstep::libtorch::fully_sharded_module sharded(world);
    torch::nn::ModuleList model;
    std::vector<torch::nn::Linear> blocks;
    for (int i = 0; i < 4; ++i) {
      model->push_back(blocks.emplace_back(64, 64));
      sharded.add_unit(*blocks.back());
    }
    sharded.shard(*model);
    torch::optim::AdamW optimizer(sharded.parameters(), 0.001);

    const auto train_on = [&](torch::Tensor x, const torch::Tensor& target) {
      optimizer.zero_grad();
      for (auto& block : blocks) x = sharded.run(*block, [&] { return x + block(x).relu(); });
      const torch::Tensor loss = torch::mse_loss(x, target);
      sharded.backward(loss, lockstep::mean_over(x.size(0)));
      sharded.clip_norm(1.0);
      optimizer.step();
      return loss.item<double>();
    };

    const Tensor samples = share_of(world, pattern({5, 64})).to(torch::kFloat);
    const double before = world.sum(train_on(samples, -samples));
    CHECK(world.sum(train_on(samples, -samples)) < before);
  });
}

}  // namespace libtorch_tests
