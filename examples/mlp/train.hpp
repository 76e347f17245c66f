// Data-parallel training of the network: everything that lockstep adds to it, on any transport.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "autograd/optimizer.hpp"
#include "common/autograd_traits.hpp"
#include "common/epochs.hpp"
#include "common/launch.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"
#include "mlp/setup.hpp"
#include "mlp/shared_dataset.hpp"

namespace mlp {

template <class Transport>
class training {
 public:
  training(lockstep::communicator<Transport>& world, const settings& chosen, autograd::device& where)
      : world_(world),
        settings_(chosen),
        model_(make_network(world.job(), chosen, agreed_dataset(), where)),
        replica_(world, register_parameters(where), replica_options()),
        optimizer_(where, chosen.shared.optimizer == "sgd" ? autograd::method::sgd : autograd::method::adam,
                   chosen.shared.learning_rate, replica_.shard_size()),
        on_gpu_(where.is_gpu()) {}

  /// Returns the exit status.
  int run() {
    lockstep::checkpoint state = trainer::open_checkpoint(world_, settings_.shared);
    name_state(state);
    trainer::training_hooks hooks;
    hooks.step = [this](const batch& samples, std::uint64_t steps_done) { step(samples, steps_done); };
    hooks.stop_requested = [this] { return last_step_ && last_step_->stop_requested(); };
    if (on_gpu_ && !scales_loss())
      hooks.stop_interval = trainer::gpu_stop_interval;  // the loss scaler reads every step anyway
    hooks.wait = [this] { trained_ = model_.take_training_tally(); };
    hooks.evaluate = [this] { return evaluate(); };
    hooks.resumed = [this] { scaler_.restore(scaler_state_); };
    hooks.saves_in_background = true;
    if (!trainer::run_epochs(world_.job(), settings_.shared, model_.training_samples(), state, hooks))
      return trainer::stopped_status;
    world_.check();
    save_network(world_.job(), settings_, model_);
    trainer::say(world_.job(), settings_.shared, replica_.report().summary());
    return 0;
  }

 private:
  using batch = lockstep::batch_sampler::batch;

  dataset agreed_dataset() const {
    trainer::require_same_flags(world_, settings_.shared);
    return shared_dataset(world_, settings_.shared);
  }

  bool scales_loss() const { return settings_.precision == autograd::precision::fp16; }

  /// On the host, gradients from the library's allocator are reduced where they lie.
  autograd::tensor make_gradient(autograd::device& where, autograd::extent shape) const {
    if (where.is_gpu()) return {where, shape};
    using shared_floats = std::vector<float, lockstep::host::allocator<float>>;
    const auto owner = std::make_shared<shared_floats>(shape.size(), lockstep::host::allocator<float>(world_));
    return {where, shape, std::shared_ptr<void>(owner, owner->data())};
  }

  lockstep::parameters register_parameters(autograd::device& where) {
    lockstep::parameters parameters;
    for (autograd::parameter& each : model_.parameters()) {
      each.gradient = make_gradient(where, each.value.shape());
      const lockstep::slot slot = parameters.add(each.name, each.value, each.gradient);
      each.on_gradient_ready = [this, slot] {
        if (overlapping_) replica_.ready(slot);
      };
    }
    return parameters;
  }

  lockstep::data_parallel_options replica_options() const {
    lockstep::data_parallel_options options;
    options.shard_optimizer = settings_.step.shard_optimizer;
    if (settings_.reproducible) {
      options.leaves = reproducible_leaves;
    } else {
      options.wire_type = settings_.step.wire_type();
    }
    return options;
  }

  void name_state(lockstep::checkpoint& state) {
    for (autograd::parameter& each : model_.parameters()) state.add({each.name, each.value});
    if (scales_loss()) state.add_value("scaler", scaler_state_);
    if (optimizer_.rule() != autograd::method::adam) return;
    state.add_value("adam.steps", optimizer_.steps());
    state.add_optimizer_state(replica_, {"adam.mean", optimizer_.mean()});
    state.add_optimizer_state(replica_, {"adam.mean_square", optimizer_.mean_square()});
  }

  /// Leaves the gradients of samples `begin` to `end` of the global batch, summed and times `factor_`.
  void differentiate(const batch& samples, std::size_t begin, std::size_t end) {
    if (begin == end) return;  // with a weight of 0, whatever the gradients hold counts as zero
    indices_.clear();
    for (std::size_t place = begin; place < end; ++place) indices_.push_back(samples.global(place));
    model_.differentiate(indices_, factor_);
  }

  lockstep::weight weight_of(std::size_t samples) const { return lockstep::sum_over(samples).with_loss_scale(factor_); }

  lockstep::step_result reduce_leaves(const batch& samples) {
    for (const lockstep::leaf part : replica_.leaves(samples.global_size())) {
      differentiate(samples, part.begin, part.end);
      replica_.add_leaf(part, weight_of(part.size()));
    }
    return replica_.finish();
  }

  /// Only the last micro-batch communicates, and it does so while its backward pass runs.
  lockstep::step_result reduce_micro_batches(const batch& samples) {
    const std::size_t parts = std::clamp<std::size_t>(samples.size(), 1, settings_.step.micro_batches);
    const auto boundary = [&](std::size_t part) { return samples.offset() + samples.size() * part / parts; };
    for (std::size_t part = 0; part + 1 < parts; ++part) {
      differentiate(samples, boundary(part), boundary(part + 1));
      replica_.accumulate(weight_of(boundary(part + 1) - boundary(part)));
    }
    replica_.begin(weight_of(boundary(parts) - boundary(parts - 1)));
    overlapping_ = true;
    differentiate(samples, boundary(parts - 1), boundary(parts));
    overlapping_ = false;
    return replica_.finish();
  }

  void step(const batch& samples, std::uint64_t steps_done) {
    // Over the global batch, so that each sample's fp16 gradients are the same at every world size.
    if (scales_loss()) factor_ = static_cast<float>(scaler_.scale() / static_cast<double>(samples.global_size()));
    const auto result = settings_.reproducible ? reduce_leaves(samples) : reduce_micro_batches(samples);
    last_step_ = result;
    if (scales_loss()) {
      const bool usable = scaler_.update(result.finite());
      scaler_state_ = scaler_.state();
      skipped_steps_ = usable ? 0 : skipped_steps_ + 1;
      if (skipped_steps_ == trainer::most_skipped_steps)
        throw trainer::diverged("fp16 overflowed in " + std::to_string(skipped_steps_) + " steps in a row");
      if (!usable) return;
    } else if (!on_gpu_ &&
               !result.finite()) {  // Asking would stall a GPU, so there the next save or epoch's end tells.
      throw trainer::diverged("the gradients of step " + std::to_string(steps_done + 1) + " are not finite");
    }
    if (settings_.step.clip_norm > 0) replica_.clip_norm(settings_.step.clip_norm);
    update_weights();
    replica_.gather_weights();
  }

  void update_weights() {
    const lockstep::timed_section timed(world_, lockstep::activity::optimizer);
    optimizer_.begin_step();
    for (const lockstep::shard& part : replica_.shards()) {
      optimizer_.update(model_.parameters()[part.parameter.index()], part.offset, part.size, part.state_offset);
    }
  }

  trainer::figures evaluate() {
    const auto rank = static_cast<std::size_t>(world_.rank().value());
    const auto share = [&](std::size_t part) {
      return model_.test_samples() * part / static_cast<std::size_t>(world_.size());
    };
    const tally tested = model_.test(share(rank), share(rank + 1));
    const auto mean = [&](double sum, std::uint64_t samples) {
      lockstep::mean_metric metric;
      metric.add(sum, samples);
      return metric.result(world_);
    };
    require_finite(model_);
    const double valid_loss = mean(tested.loss, tested.samples);
    // In fp16 a loss overflows long before the weights are lost.
    if (!scales_loss() && !std::isfinite(valid_loss)) throw trainer::diverged("the validation loss is not finite");
    return {{"train_loss", mean(trained_.loss, trained_.samples)},
            {"valid_loss", valid_loss},
            {"valid_samples", world_.sum(tested.samples)},
            {"accuracy", mean(tested.correct, tested.samples)}};
  }

  lockstep::communicator<Transport>& world_;
  const settings& settings_;
  network model_;
  lockstep::data_parallel<Transport> replica_;
  autograd::optimizer optimizer_;
  bool on_gpu_;
  std::optional<lockstep::step_result> last_step_;
  std::uint64_t skipped_steps_ = 0;  ///< In a row.
  lockstep::loss_scaler scaler_;
  lockstep::loss_scaler_state scaler_state_ = scaler_.state();
  float factor_ = 1;
  bool overlapping_ = false;
  std::vector<std::uint64_t> indices_;
  tally trained_;
};

}  // namespace mlp
