// Pipelines: every rank holds a stage of consecutive layers, and each pipeline takes a share of each batch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lockstep/pipeline.hpp"
#include "mlp/mode.hpp"

namespace mlp {

/// A stage's replicas are consecutive ranks, and so tend to share a host: gradients outweigh activations.
template <class Transport>
class pipelined {
 public:
  pipelined(const lockstep::communicator<Transport>& world, const settings& chosen, network& model)
      : world_(world),
        settings_(chosen),
        model_(model),
        replicas_(world.split(world.rank().value() / (world.size() / static_cast<int>(chosen.pipeline_stages)))),
        stages_(world.split(replicas_.rank().value())),
        layers_(model.layout().stages(chosen.pipeline_stages)[static_cast<std::size_t>(stages_.rank().value())]),
        pipeline_(stages_, replicas_, make_parameters(), options()),
        rounds_(world.max(chosen.step.micro_batches)),  // the flag may differ between hosts
        passes_(pipeline_.most_in_flight(), activations(model.device())) {
    load_parts(world, chosen.shared, pipeline_, model.device(), own_weights());
  }

  auto& engine() { return pipeline_; }
  const auto& sharers() const { return replicas_; }

  lockstep::step_result differentiate(const batch& samples, float factor) {
    const std::size_t parts =
        std::min(samples.size(), std::min<std::size_t>(samples.size(), rounds_) * settings_.micro_batches);
    const auto forward_pass = [&](lockstep::micro_batch& micro) {
      forward(micro, select(selected_, samples, share_of(samples).part(micro.index(), parts)));
      if (is_last()) micro.set_weight(weight_of(selected_.samples.size(), factor));
    };
    return pipeline_.step(parts, forward_pass, [&](lockstep::micro_batch& micro) { backward(micro, factor); });
  }

  void update(autograd::optimizer& optimizer) {
    for (const lockstep::shard& part : pipeline_.shards()) {
      optimizer.update(parameter_at(part.parameter), part.offset, part.size, part.state_offset);
    }
  }
  void gather_weights() { pipeline_.gather_weights(); }

  void test(range samples) {
    pipeline_.evaluate(test_chunks(samples), [&](lockstep::micro_batch& micro) {
      forward(micro, select_test(selected_, samples, micro.index()));
    });
  }

  std::vector<lockstep::named_view> own_weights() { return weights_of(model_, layers_); }
  void add_weights(lockstep::checkpoint& state) { state.add_model(pipeline_); }
  void save() { save_parts(world_, settings_.shared, pipeline_); }

 private:
  bool is_first() const { return layers_.begin == 0; }
  bool is_last() const { return layers_.end == model_.layers(); }
  autograd::parameter& parameter_at(lockstep::slot place) {
    return model_.parameter(2 * layers_.begin + place.index());
  }

  lockstep::parameters make_parameters() {
    draw_weights(model_, layers_, settings_.shared.seed);
    for (std::size_t index = 0; index < 2 * layers_.size(); ++index) {
      const lockstep::slot place(index);
      parameter_at(place).accumulates = true;
      parameter_at(place).on_gradient_ready = [this, place] { in_backward_->ready(place); };
    }
    return list_parameters(replicas_, model_, layers_);
  }

  lockstep::pipeline_options options() const {
    lockstep::pipeline_options chosen;
    chosen.adds_gradients = true;
    chosen.replicas.shard_optimizer = settings_.step.shard_optimizer;
    chosen.replicas.wire_type = settings_.step.wire_type();
    return chosen;
  }

  void forward(lockstep::micro_batch& micro, const selection& chosen) {
    activations& pass = passes_[chosen.from == split::train ? micro.in_flight_index() : 0];
    const autograd::extent in{chosen.samples.size(), model_.layout().extent(2 * layers_.begin).columns};
    model_.forward(pass, layers_, chosen, is_first() ? autograd::tensor() : borrow(model_, in, micro.input()));
    if (!is_last()) micro.add_output(pass.output());
  }

  void backward(lockstep::micro_batch& micro, float factor) {
    activations& pass = passes_[micro.in_flight_index()];
    in_backward_ = &micro;
    if (is_last()) {
      network::backward(pass, factor);
    } else {
      network::backward(pass, borrow(model_, pass.output().shape(), micro.output_gradient()));
    }
    if (!is_first()) micro.set_input_gradient(pass.input_gradient());
  }

  const lockstep::communicator<Transport>& world_;
  const settings& settings_;
  network& model_;
  lockstep::communicator<Transport> replicas_;
  lockstep::communicator<Transport> stages_;
  range layers_;
  lockstep::pipeline<Transport> pipeline_;
  std::uint64_t rounds_;             ///< --accumulate, which multiplies the micro-batches.
  std::vector<activations> passes_;  ///< One for each micro-batch in flight.
  selection selected_;
  lockstep::micro_batch* in_backward_ = nullptr;
};

}  // namespace mlp
