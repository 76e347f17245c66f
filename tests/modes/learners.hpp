// The reference's network, trained with full sharding and as a pipeline.
#pragma once

#include <deque>
#include <utility>

#include "lockstep/pipeline.hpp"
#include "lockstep/sharded.hpp"
#include "modes/network.hpp"

namespace test::modes {

using lockstep::dtype;
using lockstep::slot;
using lockstep::unit;

struct step_plan {
  std::size_t batch = 1;
  std::size_t micro_batches = 1;
  double limit = 1e9;
};

inline lockstep::sharded_parameters describe_network() {
  lockstep::sharded_parameters list;
  for (std::size_t l = 0; l < layers; ++l) {
    const unit layer = list.add_unit("fc" + std::to_string(l));
    for (const std::size_t index : {2 * l, 2 * l + 1}) list.add(layer, name_of_parameter(index), shape_of(index));
  }
  return list;
}

/// Sharded over `sharers` consecutive ranks, and replicated across such groups.
template <class Transport>
struct sharded_learner {
  sharded_learner(const lockstep::communicator<Transport>& all, int sharers,
                  const lockstep::sharding_options& options = {dtype::f64, {}})
      : world(all),
        model(sharers == all.size() ? lockstep::fully_sharded(all, describe_network(), options)
                                    : hybrid(sharers, options)),
        velocity(all, numbers(model.shard_size()), options.type) {
    for (std::size_t index = 0; index < 2 * layers; ++index) {
      const numbers start = all.rank() == 0 ? starting_value(index) : numbers();
      model.assign(slot(index), start);
    }
  }

  lockstep::fully_sharded<Transport> hybrid(int sharers, const lockstep::sharding_options& options) const {
    const auto within = world.split(world.rank().value() / sharers);
    const auto across = world.split(world.rank().value() % sharers);
    return {within, across, describe_network(), options};
  }

  std::array<numbers, layers + 1> forward(numbers inputs) {
    std::array<numbers, layers + 1> activations{std::move(inputs)};
    for (std::size_t l = 0; l < layers; ++l) {
      model.gather(unit(l));
      activations[l + 1] = layer_forward(activations[l], read(world, model.value(slot(2 * l))),
                                         read(world, model.value(slot(2 * l + 1))));
      model.release(unit(l));
    }
    return activations;
  }

  /// The loss is a mean, so an empty micro-batch leaves NaN, which must not count.
  void differentiate(std::size_t number, sample_range own) {
    const auto activations = forward(samples_of(number, own.begin, own.end));
    model.begin(lockstep::mean_over(own.size()));
    numbers flowing = activations[layers];
    for (std::size_t l = layers; l-- > 0;) {
      model.gather_for_backward(unit(l));
      const std::array views{model.gradient(slot(2 * l)), model.gradient(slot(2 * l + 1))};
      std::array sums{read(world, views[0]), read(world, views[1])};
      flowing = layer_backward(activations[l], activations[l + 1], flowing, read(world, model.value(slot(2 * l))),
                               sums[0], sums[1]);
      for (std::size_t i = 0; i < 2; ++i)
        write(world, views[i], scaled(sums[i], 1.0 / static_cast<double>(own.size())));
      model.reduce(unit(l));
    }
  }

  lockstep::step_result reduce(std::size_t number, const step_plan& plan) {
    const sample_range share = sample_range{0, plan.batch}.part(index_of(world), count_of(world));
    for (std::size_t part = 0; part < plan.micro_batches; ++part) {
      if (part != 0) model.accumulate();
      differentiate(number, share.part(part, plan.micro_batches));
    }
    return model.finish();
  }

  double step(std::size_t number, const step_plan& plan) {
    const lockstep::step_result result = reduce(number, plan);
    CHECK(result.finite());
    CHECK(result.total_weight() == static_cast<double>(plan.batch));
    model.clip_norm(plan.limit);
    numbers values = read(world, model.own_values());
    numbers speeds = velocity.get();
    update(values, speeds, read(world, model.own_gradients()));
    write(world, model.own_values(), values);
    velocity.set(speeds);
    return model.norm();
  }

  double distance_of(const lockstep::tensor_view& flat, const std::array<numbers, 2 * layers>& wholes) const {
    numbers expected(model.shard_size());
    for (const lockstep::shard& part : model.shards()) {
      for (std::size_t i = 0; i < part.size; ++i)
        expected[part.state_offset + i] = wholes[part.parameter.index()][part.offset + i];
    }
    return distance(read(world, flat), expected);
  }

  double distance_from(const one_process& reference) const {
    return std::max(distance_of(model.own_values(), reference.values),
                    distance_of(velocity.view(), reference.velocity));
  }

  lockstep::communicator<Transport> world;
  lockstep::fully_sharded<Transport> model;
  tensor<Transport> velocity;
};

/// Layers [first, end) with their gradients, as the program keeps them.
template <class Transport>
struct stage_tensors {
  stage_tensors(const lockstep::communicator<Transport>& world, sample_range own_layers)
      : first(own_layers.begin), end(own_layers.end) {
    for (std::size_t index = 2 * first; index < 2 * end; ++index) {
      const numbers start = starting_value(index);
      const auto& value = values.emplace_back(world, start, dtype::f64);
      list.add(name_of_parameter(index), value.view().with_shape(shape_of(index)),
               gradients.emplace_back(world, start, dtype::f64));
    }
  }

  template <class Model>
  void update_shards(Model& model, tensor<Transport>& velocity) {
    numbers speeds = velocity.get();
    for (const lockstep::shard& part : model.shards()) {
      numbers whole = values[part.parameter.index()].get();
      numbers own = part_of(whole, part.offset, part.size);
      numbers speed = part_of(speeds, part.state_offset, part.size);
      update(own, speed, part_of(gradients[part.parameter.index()].get(), part.offset, part.size));
      for (std::size_t i = 0; i < part.size; ++i) {
        whole[part.offset + i] = own[i];
        speeds[part.state_offset + i] = speed[i];
      }
      values[part.parameter.index()].set(whole);
    }
    velocity.set(speeds);
    model.gather_weights();
  }

  template <class Model>
  double distance_from(const one_process& reference, const Model& model, const tensor<Transport>& velocity) const {
    double most = 0;
    for (std::size_t i = 0; i < values.size(); ++i)
      most = std::max(most, distance(values[i].get(), reference.values[2 * first + i]));
    for (const lockstep::shard& part : model.shards()) {
      most = std::max(
          most, distance(part_of(velocity.get(), part.state_offset, part.size),
                         part_of(reference.velocity[2 * first + part.parameter.index()], part.offset, part.size)));
    }
    return most;
  }

  std::size_t first;
  std::size_t end;
  std::deque<tensor<Transport>> values;
  std::deque<tensor<Transport>> gradients;
  lockstep::parameters list;
};

/// Consecutive ranks are the stages of one pipeline.
template <class Transport>
struct pipeline_learner {
  pipeline_learner(const lockstep::communicator<Transport>& all, int stage_count,
                   const lockstep::pipeline_options& options = {})
      : world(all),
        stages(all.split(all.rank().value() / stage_count)),
        replicas(all.split(all.rank().value() % stage_count)),
        own(all, {layers * index_of(stages) / count_of(stages), layers * (index_of(stages) + 1) / count_of(stages)}),
        adds(options.adds_gradients),
        model(stages, replicas, own.list, options),
        velocity(all, numbers(model.shard_size()), dtype::f64),
        kept(model.most_in_flight()) {}

  void forward(lockstep::micro_batch& micro, std::size_t number, sample_range samples) {
    std::vector<numbers>& activations = kept.at(micro.in_flight_index());
    activations = {own.first == 0 ? samples_of(number, samples.begin, samples.end) : read(world, micro.input())};
    if (own.first != 0) CHECK(micro.input().extent(0) == samples.size());
    for (std::size_t i = 0; i < own.end - own.first; ++i)
      activations.push_back(layer_forward(activations[i], own.values[2 * i].get(), own.values[2 * i + 1].get()));
    if (own.end == layers)
      return micro.set_weight(adds ? lockstep::sum_over(samples.size()) : lockstep::mean_over(samples.size()));
    const tensor<Transport> output(world, activations.back(), dtype::f64);
    micro.add_output(output.view().with_shape({samples.size(), widths[own.end]}));
  }

  /// With `adds` it adds sums to the gradients, and else overwrites them with means.
  void backward(lockstep::micro_batch& micro, std::size_t samples) {
    const std::vector<numbers>& activations = kept.at(micro.in_flight_index());
    numbers flowing = own.end != layers ? read(world, micro.output_gradient())
                                        : scaled(activations.back(), adds ? 1 : 1.0 / static_cast<double>(samples));
    for (std::size_t i = own.end - own.first; i-- > 0;) {
      std::array sums{own.gradients[2 * i].get(), own.gradients[2 * i + 1].get()};
      if (!adds) sums = {numbers(sums[0].size()), numbers(sums[1].size())};
      flowing = layer_backward(activations[i], activations[i + 1], flowing, own.values[2 * i].get(), sums[0], sums[1]);
      for (std::size_t which = 0; which < 2; ++which) {
        own.gradients[2 * i + which].set(sums[which]);
        micro.ready(slot(2 * i + which));
      }
    }
    if (own.first != 0) micro.set_input_gradient(tensor<Transport>(world, flowing, dtype::f64).view());
  }

  double step(std::size_t number, const step_plan& plan) {
    const sample_range share = sample_range{0, plan.batch}.part(index_of(replicas), count_of(replicas));
    // Pipelines may differ in their micro-batches, and one without samples needs none.
    const std::size_t parts = share.size() == 0 ? 0 : plan.micro_batches + index_of(replicas);
    const lockstep::step_result result = model.step(
        parts, [&](lockstep::micro_batch& micro) { forward(micro, number, share.part(micro.index(), parts)); },
        [&](lockstep::micro_batch& micro) { backward(micro, share.part(micro.index(), parts).size()); });
    CHECK(result.finite());
    CHECK(result.total_weight() == static_cast<double>(plan.batch));
    model.clip_norm(plan.limit);
    own.update_shards(model, velocity);
    return model.norm();
  }

  double distance_from(const one_process& reference) const { return own.distance_from(reference, model, velocity); }

  lockstep::communicator<Transport> world;
  lockstep::communicator<Transport> stages;
  lockstep::communicator<Transport> replicas;
  stage_tensors<Transport> own;
  bool adds;
  lockstep::pipeline<Transport> model;
  tensor<Transport> velocity;
  std::vector<std::vector<numbers>> kept;  ///< The activations of each micro-batch in flight.
};

/// Batches that are larger and smaller than the ranks and the micro-batches, with clipping that bites and that does
/// not.
template <class Learner>
void check_against_one_process(Learner& learner) {
  one_process reference;
  std::size_t number = 0;
  for (const step_plan plan : {step_plan{23, 1, 1e9}, {2, 1, 0.01}, {17, 3, 0.01}, {1, 2, 1e9}, {13, 7, 1e9}}) {
    const double norm = reference.step(++number, plan.batch, plan.limit);
    CHECK(norm > 0.01);
    CHECK(learner.step(number, plan) == doctest::Approx(norm).epsilon(1e-12));
    CHECK(learner.distance_from(reference) < 1e-12);
  }
}

}  // namespace test::modes
