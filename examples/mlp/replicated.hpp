// Data parallelism: every rank holds the whole model, and takes a share of each batch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "mlp/mode.hpp"

namespace mlp {

template <class Transport>
class replicated {
 public:
  replicated(const lockstep::communicator<Transport>& world, const settings& chosen, network& model)
      : world_(world),
        settings_(chosen),
        model_(model),
        layers_{0, model.layers()},
        replica_(world, make_parameters(), options()),
        pass_(model.device()) {}

  auto& engine() { return replica_; }
  const auto& sharers() const { return world_; }

  lockstep::step_result differentiate(const batch& samples, float factor) {
    return settings_.reproducible ? reduce_leaves(samples, factor) : reduce_micro_batches(samples, factor);
  }

  void update(autograd::optimizer& optimizer) {
    for (const lockstep::shard& part : replica_.shards()) {
      optimizer.update(model_.parameter(part.parameter.index()), part.offset, part.size, part.state_offset);
    }
  }
  void gather_weights() { replica_.gather_weights(); }

  void test(range samples) {
    for (std::size_t chunk = 0; chunk < test_chunks(samples); ++chunk) {
      model_.forward(pass_, layers_, select_test(selected_, samples, chunk));
    }
  }

  std::vector<lockstep::named_view> own_weights() { return weights_of(model_, layers_); }
  void add_weights(lockstep::checkpoint& state) {
    for (const lockstep::named_view& each : own_weights()) state.add({each.name, each.view});
  }
  void save() { save_network(world_.job(), settings_, model_); }

 private:
  lockstep::parameters make_parameters() {
    draw_weights(model_, layers_, settings_.shared.seed);
    load_network(world_.job(), settings_, model_);
    for (std::size_t index = 0; index < 2 * layers_.size(); ++index) {
      model_.parameter(index).on_gradient_ready = [this, index] {
        if (overlapping_) replica_.ready(lockstep::slot(index));
      };
    }
    return list_parameters(world_, model_, layers_);
  }

  lockstep::data_parallel_options options() const {
    lockstep::data_parallel_options chosen;
    chosen.shard_optimizer = settings_.step.shard_optimizer;
    if (settings_.reproducible) {
      chosen.leaves = reproducible_leaves;
    } else {
      chosen.wire_type = settings_.step.wire_type();
    }
    return chosen;
  }

  /// Leaves the gradients of these places of the global batch, summed and times `factor`.
  void compute(const batch& samples, range places, float factor) {
    if (places.size() == 0) return;  // with a weight of 0, whatever the gradients hold counts as zero
    model_.forward(pass_, layers_, select(selected_, samples, places));
    network::backward(pass_, factor);
  }

  lockstep::step_result reduce_leaves(const batch& samples, float factor) {
    for (const lockstep::leaf part : replica_.leaves(samples.global_size())) {
      compute(samples, {part.begin, part.end}, factor);
      replica_.add_leaf(part, weight_of(part.size(), factor));
    }
    return replica_.finish();
  }

  /// Only the last micro-batch communicates, and it does so while its backward pass runs.
  lockstep::step_result reduce_micro_batches(const batch& samples, float factor) {
    const std::size_t parts = std::clamp<std::size_t>(samples.size(), 1, settings_.step.micro_batches);
    for (std::size_t part = 0; part + 1 < parts; ++part) {
      const range places = share_of(samples).part(part, parts);
      compute(samples, places, factor);
      replica_.accumulate(weight_of(places.size(), factor));
    }
    const range places = share_of(samples).part(parts - 1, parts);
    replica_.begin(weight_of(places.size(), factor));
    overlapping_ = true;
    compute(samples, places, factor);
    overlapping_ = false;
    return replica_.finish();
  }

  const lockstep::communicator<Transport>& world_;
  const settings& settings_;
  network& model_;
  range layers_;
  lockstep::data_parallel<Transport> replica_;
  activations pass_;
  selection selected_;
  bool overlapping_ = false;
};

}  // namespace mlp
