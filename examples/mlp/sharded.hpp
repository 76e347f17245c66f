// Full sharding: every rank keeps a share of each layer, and borrows a layer whole while it computes it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lockstep/sharded.hpp"
#include "mlp/mode.hpp"

namespace mlp {

template <class Transport>
class sharded {
 public:
  sharded(const lockstep::communicator<Transport>& world, const settings& chosen, network& model)
      : world_(world),
        settings_(chosen),
        model_(model),
        shards_(make_shards()),
        micro_batches_(world.max(chosen.step.micro_batches)),  // the flag may differ between hosts
        passes_(model.layers(), activations(model.device())) {
    own_.value = borrow(model, {1, shards_.shard_size()}, shards_.own_values());
    own_.gradient = borrow(model, own_.value.shape(), shards_.own_gradients());
    for (const lockstep::shard& part : shards_.shards()) {
      borrow(model, {1, part.size}, values_of(part))
          .assign(
              model.layout().draw(part.parameter.index(), {part.offset, part.offset + part.size}, chosen.shared.seed));
    }
    load_parts(world, chosen.shared, shards_, model.device(), own_weights());
  }

  auto& engine() { return shards_; }
  const auto& sharers() const { return world_; }

  /// All ranks make the same calls, so one whose micro-batch is empty only leaves out the arithmetic.
  lockstep::step_result differentiate(const batch& samples, float factor) {
    const std::size_t parts = std::clamp<std::size_t>(largest_share(samples.global_size()), 1, micro_batches_);
    for (std::size_t part = 0; part < parts; ++part) {
      if (part != 0) shards_.accumulate();
      forward(select(selected_, samples, share_of(samples).part(part, parts)));
      shards_.begin(weight_of(selected_.samples.size(), factor));
      backward(factor);
    }
    return shards_.finish();
  }

  void update(autograd::optimizer& optimizer) { optimizer.update(own_, 0, own_.value.size(), 0); }
  void gather_weights() {}

  void test(range samples) {
    const std::size_t chunks = test_chunks({0, largest_share(model_.samples_in(split::test))});
    for (std::size_t chunk = 0; chunk < chunks; ++chunk) forward(select_test(selected_, samples, chunk));
  }

  std::vector<lockstep::named_view> own_weights() {
    std::vector<lockstep::named_view> parts;
    for (const lockstep::shard& part : shards_.shards()) {
      parts.emplace_back(architecture::name(part.parameter.index()), values_of(part));
    }
    return parts;
  }
  void add_weights(lockstep::checkpoint& state) { state.add_model(shards_); }
  void save() { save_parts(world_, settings_.shared, shards_); }

 private:
  lockstep::fully_sharded<Transport> make_shards() const {
    lockstep::sharded_parameters list;
    for (std::size_t layer = 0; layer < model_.layers(); ++layer) {
      const lockstep::unit owner = list.add_unit(architecture::layer_name(layer));
      for (const std::size_t index : {2 * layer, 2 * layer + 1}) {
        list.add(owner, architecture::name(index), model_.layout().shape(index));
      }
    }
    lockstep::sharding_options chosen;
    chosen.wire_type = settings_.step.wire_type().value_or(lockstep::dtype::f32);
    const auto group = static_cast<int>(settings_.shard_group);
    if (group == 0 || group == world_.size()) return {world_, list, chosen};
    const auto own_group = world_.split(world_.rank().value() / group);
    const auto replicas = world_.split(world_.rank().value() % group);
    return {own_group, replicas, list, chosen};
  }

  lockstep::tensor_view values_of(const lockstep::shard& part) const {
    return shards_.own_values().subview(part.state_offset, part.size);
  }

  std::size_t largest_share(std::size_t samples) const {
    const auto ranks = static_cast<std::size_t>(world_.size());
    return (samples + ranks - 1) / ranks;
  }

  /// Points the layer at the library's buffers, which are others at each use.
  void lend(std::size_t layer, bool with_gradients) {
    for (const std::size_t index : {2 * layer, 2 * layer + 1}) {
      autograd::parameter& each = model_.parameter(index);
      each.value = borrow(model_, model_.layout().extent(index), shards_.value(lockstep::slot(index)));
      if (with_gradients) each.gradient = borrow(model_, each.value.shape(), shards_.gradient(lockstep::slot(index)));
    }
  }

  void forward(const selection& chosen) {
    autograd::tensor x;
    for (std::size_t layer = 0; layer < model_.layers(); ++layer) {
      shards_.gather(lockstep::unit(layer));
      if (!chosen.samples.empty()) {
        activations& pass = passes_[chosen.from == split::train ? layer : layer % 2];  // a test has no backward pass
        lend(layer, false);
        model_.forward(pass, {layer, layer + 1}, chosen, x);
        x = pass.output();
      }
      shards_.release(lockstep::unit(layer));
    }
  }

  void backward(float factor) {
    for (std::size_t layer = model_.layers(); layer-- > 0;) {
      shards_.gather_for_backward(lockstep::unit(layer));
      if (!selected_.samples.empty()) {
        lend(layer, true);
        if (layer + 1 == model_.layers()) {
          network::backward(passes_[layer], factor);
        } else {
          network::backward(passes_[layer], passes_[layer + 1].input_gradient());
        }
      }
      shards_.reduce(lockstep::unit(layer));
    }
  }

  const lockstep::communicator<Transport>& world_;
  const settings& settings_;
  network& model_;
  lockstep::fully_sharded<Transport> shards_;
  std::uint64_t micro_batches_;
  autograd::parameter own_;          ///< This rank's part of all parameters, as one.
  std::vector<activations> passes_;  ///< One for each layer.
  selection selected_;
};

}  // namespace mlp
