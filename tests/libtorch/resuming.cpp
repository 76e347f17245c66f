// The sharded optimizer, and checkpoints of libtorch's state.
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/schedulers/step_lr.h>

#include <csignal>

#include "common/fused_adam.hpp"
#include "libtorch/support.hpp"

namespace libtorch_tests {

/// A model with batch-norm, a channels-last weight, and a parameter that only step 3 on uses.
struct resumable {
  nn::Sequential model = convolutional();
  Tensor late = model->register_parameter("late", torch::ones({3}, torch::kDouble));

  /// Two groups, with rates of their own.
  template <class Options>
  std::vector<optim::OptimizerParamGroup> groups(const Options& options) const {
    std::vector<Tensor> all = model->parameters();
    auto slower = std::make_unique<Options>(options);
    slower->lr(options.lr() / 3);
    return {{{all.begin(), all.begin() + 4}, std::make_unique<Options>(options)},
            {{all.begin() + 4, all.end()}, std::move(slower)}};
  }

  Tensor loss(const Tensor& samples, int step) {
    return mean_loss(model, step >= 3 ? samples + late.square().sum() * samples.square() : samples);
  }

  static Tensor batch(int step) { return pattern({step == 1 ? 2 : 7, 2, 5, 5}, step); }
};

/// Trains in turns on these numbers of ranks, where a negative one shards the optimizer, with a checkpoint between.
template <class Optimizer, bool CanShard, class Stock = Optimizer, class Options>
void check_resuming(const Options& options, const std::vector<int>& turns) {
  resumable reference;
  Stock plain(reference.groups(options), options);
  const test::scratch_folder folder;
  int done = 0;
  for (const int turn : turns) {
    for (int step = done; step < done + 2; ++step) {
      plain.zero_grad();
      reference.loss(resumable::batch(step), step).backward();
      nn::utils::clip_grad_norm_(reference.model->parameters(), 0.5);
      plain.step();
      optim::StepLR schedule(plain, 1, 0.8);
      for (int twice = 0; twice < 2; ++twice) schedule.step();
    }
    run_silently(std::abs(turn), [&](const world_type& world) {
      resumable own;
      adapter::convert_sync_batch_norm(world, *own.model);
      adapter::distributed_module distributed(world, *own.model, small_buckets());
      std::unique_ptr<Optimizer> optimizer = std::make_unique<Optimizer>(own.groups(options), options);
      if constexpr (CanShard) {
        if (turn < 0)
          optimizer =
              std::make_unique<adapter::sharded_optimizer<Optimizer>>(distributed, own.groups(options), options);
      }
      lockstep::checkpoint state(world, folder / "run");
      adapter::add_training_state(state, *own.model, *optimizer);
      state.prepare();
      CHECK(state.load().has_value() == (done != 0));
      for (int step = done; step < done + 2; ++step) {
        const Tensor samples = share_of(world, resumable::batch(step));
        optimizer->zero_grad();
        distributed.backward(own.loss(samples, step), mean_over(samples.size(0)));
        distributed.clip_norm(0.5);
        optimizer->step();
        optim::StepLR schedule(*optimizer, 1, 0.8);
        for (int twice = 0; twice < 2; ++twice) schedule.step();
        step == done ? state.save_async() : state.save();
      }
      check_same_state(*own.model, *reference.model, 1e-7);
    });
    done += 2;
  }
}

TEST_CASE("stock optimizers resume on any number of ranks, sharded or not, as one process would go on") {
  check_resuming<optim::AdamW, true>(optim::AdamWOptions(0.01).weight_decay(0.1).amsgrad(true), {-3, -2, 1, -3, 2});
  check_resuming<optim::Adam, true>(optim::AdamOptions(0.01), {2, -3, -1, -2});
  check_resuming<trainer::fused_adam, true, optim::Adam>(optim::AdamOptions(0.01).weight_decay(0.1), {2, -3, -2});
  check_resuming<optim::SGD, true>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.5), {-2, -3, 2});
  check_resuming<optim::RMSprop, false>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true), {2, 3});
  check_resuming<optim::Adagrad, false>(optim::AdagradOptions(0.01).lr_decay(0.1), {2, 1});
}

TEST_CASE("a sharded optimizer keeps each element's state on one rank") {
  run_silently(3, [](const world_type& world) {
    nn::Sequential model = initialised(nn::Sequential(nn::Linear(4, 600), nn::Linear(600, 1)));
    adapter::distributed_module distributed(world, *model);
    adapter::sharded_optimizer<optim::Adam> optimizer(distributed, model->parameters(), 0.01);
    distributed.backward(mean_loss(model, pattern({3, 4}, world.rank().value())), mean_over(3));
    optimizer.step();
    std::int64_t kept = 0;
    for (const auto& each : optimizer.state())
      kept += static_cast<optim::AdamParamState&>(*each.second).exp_avg().numel();
    CHECK(world.sum(kept) == 3601);
    CHECK(kept < 1400);
  });
}

TEST_CASE("a frozen parameter takes no room in the optimizer's state, and keeps what it gets once it is trained") {
  const test::scratch_folder folder;
  Tensor moment;
  for (const bool resumes : {false, true}) {
    run_silently(1, [&](const world_type& world) {
      nn::Sequential model = perceptron();
      const Tensor late = model->parameters()[0].requires_grad_(false);
      optim::Adam optimizer(model->parameters());
      const auto moment_now = [&] {
        return static_cast<optim::AdamParamState&>(*optimizer.state().at(late.unsafeGetTensorImpl())).exp_avg();
      };
      lockstep::checkpoint state(world, folder / "run");
      adapter::add_training_state(state, *model, optimizer);
      if (resumes) {
        state.load();
        CHECK(moment_now().equal(moment));
        return;
      }
      state.save();
      const std::vector<lockstep::stored_tensor> saved = state.contents()->tensors;
      CHECK(std::count_if(saved.begin(), saved.end(),
                          [](const auto& each) { return each.shape == std::vector<std::uint64_t>{33, 4}; }) == 1);
      state.load();
      late.requires_grad_();
      mean_loss(model, pattern({3, 4})).backward();
      optimizer.step();
      moment = moment_now();
      state.save();
    });
  }
}

TEST_CASE("a checkpoint restores the generator, and tensors that the optimizer trains outside the module") {
  const test::scratch_folder folder;
  run_silently(1, [&](const world_type& world) {
    nn::Sequential model = perceptron();
    const Tensor outside = torch::ones({2}).requires_grad_();
    optim::SGD optimizer({outside}, 0.1);
    lockstep::checkpoint state(world, folder / "run");
    adapter::add_training_state(state, *model, optimizer);
    state.save();
    const Tensor drawn = torch::rand({5});
    outside.detach().zero_();
    state.load();
    CHECK(torch::rand({5}).equal(drawn));
    CHECK(outside.equal(torch::ones({2})));

    optim::LBFGS searching(model->parameters());
    check_says(test::message_of([&] { adapter::add_training_state(state, *model, searching, "second."); }),
               "not libtorch's SGD");
  });
}

// tests/libtorch/run starts this on four ranks under --min-ranks.
TEST_CASE("a module that outlives the body trains on when ranks are killed in backward" * doctest::skip()) {
  constexpr int steps = 6;
  const optim::AdamOptions options(0.01);
  resumable reference;
  optim::Adam plain(reference.groups(options), options);
  for (int step = 0; step < steps; ++step) {
    reference.loss(resumable::batch(step), step).backward();
    plain.step();
    plain.zero_grad();
  }

  const int process = lockstep::detail::environment_reader().launch().rank;
  lockstep::job_options surviving;
  surviving.survive = true;
  resumable own;
  int step = 0;
  // By then the last layers have their gradients.
  own.model->parameters()[2].register_hook([&](const Tensor& /*gradient*/) {
    if ((process == 0 && step == 1) || (process == 2 && step == 5)) std::raise(SIGKILL);
  });
  int ranks = 0;
  const int status = lockstep::run(0, nullptr, surviving, [&](lockstep::job& job) {
    ranks = job.size();
    const world_type world = test::connect_with_progress_thread(job);
    adapter::convert_sync_batch_norm(world, *own.model);
    adapter::distributed_module distributed(world, *own.model, small_buckets());
    adapter::sharded_optimizer<optim::Adam> optimizer(distributed, own.groups(options), options);
    lockstep::checkpoint state(world, "");
    adapter::add_training_state(state, *own.model, optimizer);
    state.add_value("step", step);
    if (!state.load()) state.commit();
    while (step < steps) {
      const Tensor samples = share_of(world, resumable::batch(step));
      distributed.backward(own.loss(samples, step), mean_over(samples.size(0)));
      optimizer.step();
      optimizer.zero_grad();
      if (++step % 2 == 0) state.commit();
    }
  });
  CHECK(status == 0);
  CHECK(ranks == 2);
  check_same_state(*own.model, *reference.model, 1e-6);
}

}  // namespace libtorch_tests
