// Data-parallel training of the network: everything that lockstep adds to it, on any transport.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "autograd/optimizer.hpp"
#include "common/autograd_traits.hpp"
#include "common/epochs.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"
#include "mlp/setup.hpp"

namespace mlp {

template <class Transport>
class training {
 public:
  training(lockstep::communicator<Transport>& world, const settings& chosen, autograd::device& where)
      : world_(world),
        settings_(chosen),
        model_(make_network(world.job(), chosen, where)),
        replica_(world, register_parameters(where), replica_options()),
        optimizer_(where, chosen.shared.optimizer == "sgd" ? autograd::method::sgd : autograd::method::adam,
                   chosen.shared.learning_rate, replica_.shard_size()) {}

  void run() {
    lockstep::checkpoint state(world_, settings_.shared.checkpoint);
    name_state(state);
    trainer::training_hooks hooks;
    hooks.step = [this](const batch& samples, std::uint64_t) { step(samples); };
    hooks.wait = [this] { trained_ = model_.take_training_tally(); };
    hooks.evaluate = [this] { return evaluate(); };
    hooks.resumed = [this] { scaler_.restore(scaler_state_); };
    trainer::run_epochs(world_.job(), settings_.shared, model_.training_samples(), state, hooks);
    world_.check();
    save_network(world_.job(), settings_, model_);
    trainer::say(world_.job(), settings_.shared, replica_.report().summary());
  }

 private:
  using batch = lockstep::batch_sampler::batch;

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
    options.shard_optimizer = settings_.shard_optimizer;
    if (settings_.reproducible) {
      options.leaves = reproducible_leaves;
    } else if (settings_.precision == autograd::precision::bf16) {
      options.wire_type = lockstep::dtype::bf16;  // not so fp16: without their loss scale, gradients would underflow
    }
    return options;
  }

  void name_state(lockstep::checkpoint& state) {
    for (autograd::parameter& each : model_.parameters()) state.add({each.name, each.value});
    if (scales_loss()) state.add_value("scaler", scaler_state_);
    if (optimizer_.rule() != autograd::method::adam) return;
    state.add_value("adam.steps", optimizer_.steps());
    for (const lockstep::shard& part : replica_.shards()) {
      const autograd::parameter& owner = model_.parameters()[part.parameter.index()];
      const auto add = [&](const std::string& prefix, autograd::tensor& moments) {
        const lockstep::named_view range(
            prefix + owner.name,
            lockstep::tensor_traits<autograd::tensor>::view(moments).subview(part.state_offset, part.size));
        settings_.shard_optimizer ? state.add_part(range, owner.value.size(), part.offset) : state.add(range);
      };
      add("adam.mean.", optimizer_.mean());
      add("adam.mean_square.", optimizer_.mean_square());
    }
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
    const std::size_t parts = std::clamp<std::size_t>(samples.size(), 1, settings_.micro_batches);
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

  void step(const batch& samples) {
    // Over the global batch, so that each sample's fp16 gradients are the same at every world size.
    if (scales_loss()) factor_ = static_cast<float>(scaler_.scale() / static_cast<double>(samples.global_size()));
    const auto result = settings_.reproducible ? reduce_leaves(samples) : reduce_micro_batches(samples);
    if (scales_loss()) {
      const bool usable = scaler_.update(result.finite());
      scaler_state_ = scaler_.state();
      if (!usable) return;
    }
    if (settings_.clip_norm > 0) replica_.clip_norm(settings_.clip_norm);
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
    return {{"train_loss", mean(trained_.loss, trained_.samples)},
            {"valid_loss", mean(tested.loss, tested.samples)},
            {"valid_samples", world_.sum(tested.samples)},
            {"accuracy", mean(tested.correct, tested.samples)}};
  }

  lockstep::communicator<Transport>& world_;
  const settings& settings_;
  network model_;
  lockstep::data_parallel<Transport> replica_;
  autograd::optimizer optimizer_;
  lockstep::loss_scaler scaler_;
  lockstep::loss_scaler_state scaler_state_ = scaler_.state();
  float factor_ = 1;
  bool overlapping_ = false;
  std::vector<std::uint64_t> indices_;
  tally trained_;
};

}  // namespace mlp
