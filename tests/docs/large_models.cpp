// The snippets of docs/full-sharding.md and docs/pipelines.md.
#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/lockstep.hpp"
#include "lockstep/pipeline.hpp"
#include "lockstep/sharded.hpp"
#include "support/ranks.hpp"

namespace large_models_pages {

std::vector<float> copy_of(const lockstep::tensor_view& view) {
  const auto* const data = static_cast<const float*>(view.data());
  return {data, data + view.size()};
}

/// y = W x, for a row of x for each sample.
struct layer {
  std::string name;
  std::size_t inputs = 0;
  std::size_t outputs = 0;
  lockstep::unit unit{};
  lockstep::slot weight{};
  std::vector<float> seen{};

  std::vector<float> random_weights() const {
    std::vector<float> values(inputs * outputs);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::cos(static_cast<float>(3 * i + inputs)) / 2;
    return values;
  }

  std::vector<float> forward(const lockstep::tensor_view& weights, const std::vector<float>& x) {
    seen = x;
    const std::vector<float> w = copy_of(weights);
    std::vector<float> y(x.size() / inputs * outputs);
    for (std::size_t cell = 0; cell < y.size(); ++cell) {
      for (std::size_t i = 0; i < inputs; ++i)
        y[cell] += w[cell % outputs * inputs + i] * x[cell / outputs * inputs + i];
    }
    return y;
  }

  std::vector<float> backward(const lockstep::tensor_view& weights, const lockstep::tensor_view& gradient,
                              const std::vector<float>& dy) const {
    const std::vector<float> w = copy_of(weights);
    std::vector<float> dx(seen.size());
    for (std::size_t cell = 0; cell < dy.size(); ++cell) {
      for (std::size_t i = 0; i < inputs; ++i) {
        static_cast<float*>(gradient.data())[cell % outputs * inputs + i] +=
            dy[cell] * seen[cell / outputs * inputs + i];
        dx[cell / outputs * inputs + i] += dy[cell] * w[cell % outputs * inputs + i];
      }
    }
    return dx;
  }
};

layer make_layer(int index) { return index == 0 ? layer{"fc1", 3, 4} : layer{"fc2", 4, 1}; }

template <class Samples>
std::vector<float> features_of(const Samples& samples) {
  std::vector<float> x;
  x.reserve(3 * samples.size());
  for (const std::uint64_t sample : samples) {
    for (std::uint64_t k = 1; k <= 3; ++k) x.push_back(std::sin(static_cast<float>(sample * k)));
  }
  return x;
}

/// The target is a sample's first feature.
template <class Samples>
std::vector<float> loss_gradient(std::vector<float> y, const Samples& samples) {
  for (std::size_t i = 0; i < y.size(); ++i) y[i] -= std::sin(static_cast<float>(samples[i]));
  return y;
}

std::vector<std::uint64_t> part_of(const lockstep::batch_sampler::batch& batch, std::size_t index, std::size_t parts) {
  std::vector<std::uint64_t> samples;
  samples.reserve(batch.size());
  for (std::size_t i = batch.size() * index / parts; i < batch.size() * (index + 1) / parts; ++i)
    samples.push_back(batch[i]);
  return samples;
}

/// Gives each layer's weights after an epoch.
std::vector<std::vector<float>> train_fully_sharded(const lockstep::host::communicator& world) {
  std::vector<layer> layers{make_layer(0), make_layer(1)};
  lockstep::sharded_parameters list;
  for (layer& each : layers) {
    each.unit = list.add_unit(each.name);
    each.weight = list.add(each.unit, each.name + ".weight", {each.outputs, each.inputs});
  }
  lockstep::fully_sharded model(world, list);
  for (const layer& each : layers) model.assign(each.weight, each.random_weights());  // rank 0's, one at a time

  const lockstep::batch_sampler sampler(world, /*samples=*/100, /*global_batch=*/32);
  for (const auto& batch : sampler.epoch(0)) {
    std::vector<float> x = features_of(batch);
    for (layer& each : layers) {
      model.gather(each.unit);
      x = each.forward(model.value(each.weight), x);
      model.release(each.unit);
    }
    model.begin(lockstep::sum_over(batch.size()));
    std::vector<float> dx = loss_gradient(x, batch);
    for (auto each = layers.rbegin(); each != layers.rend(); ++each) {
      model.gather_for_backward(each->unit);
      dx = each->backward(model.value(each->weight), model.gradient(each->weight), dx);
      model.reduce(each->unit);
    }
    const lockstep::step_result step = model.finish();
    model.clip_norm(1.0);
    auto* const values = static_cast<float*>(model.own_values().data());
    const auto* const gradients = static_cast<const float*>(model.own_gradients().data());
    for (std::size_t i = 0; step.finite() && i < model.shard_size(); ++i) values[i] -= 0.1F * gradients[i];
  }

  std::vector<std::vector<float>> trained;
  trained.reserve(layers.size());
  for (const layer& each : layers) {
    model.gather(each.unit);
    trained.push_back(copy_of(model.value(each.weight)));
    model.release(each.unit);
  }
  return trained;
}

/// Gives this stage's weights after an epoch.
std::vector<float> train_pipeline(const lockstep::host::communicator& world, int stage_count) {
  std::vector<float> w = make_layer(world.rank().value() % stage_count).random_weights();
  std::vector<float> dw(w.size());
  const int stage = world.rank().value() % stage_count;
  const auto stages = world.split(world.rank().value() / stage_count);  // this rank's pipeline
  const auto replicas = world.split(stage);                             // the same stage of every pipeline
  layer own = make_layer(stage);
  lockstep::parameters list;
  list.add(own.name + ".weight", lockstep::host_view(w.data(), w.size()).with_shape({own.outputs, own.inputs}), dw);
  lockstep::pipeline model(stages, replicas, list);
  const lockstep::batch_sampler sampler(replicas, /*samples=*/100, /*global_batch=*/32);

  const std::size_t micro_batches = 5;
  std::vector<float> y;
  for (const auto& batch : sampler.epoch(0)) {
    std::vector<layer> kept(model.most_in_flight(), own);  // each keeps one micro-batch's activations
    const auto forward = [&](lockstep::micro_batch& micro) {
      const std::vector<std::uint64_t> samples = part_of(batch, micro.index(), micro_batches);
      const std::vector<float> x = stage == 0 ? features_of(samples) : copy_of(micro.input());
      y = kept[micro.in_flight_index()].forward(lockstep::host_view(w.data(), w.size()), x);
      stage + 1 < stage_count ? micro.add_output(y) : micro.set_weight(lockstep::sum_over(samples.size()));
    };
    const auto backward = [&](lockstep::micro_batch& micro) {
      const std::vector<float> dy = stage + 1 < stage_count
                                        ? copy_of(micro.output_gradient())
                                        : loss_gradient(y, part_of(batch, micro.index(), micro_batches));
      const std::vector<float> dx = kept[micro.in_flight_index()].backward(
          lockstep::host_view(w.data(), w.size()), lockstep::host_view(dw.data(), dw.size()), dy);
      if (stage > 0) micro.set_input_gradient(dx);
    };
    const lockstep::step_result step = model.step(micro_batches, forward, backward);
    model.clip_norm(1.0);
    for (std::size_t i = 0; step.finite() && i < w.size(); ++i) w[i] -= 0.1F * dw[i];
  }
  return w;
}

TEST_CASE("the pages' fully sharded model and pipeline learn the same") {
  test::on_threads(4, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const int stage = world.rank().value() % 2;
    const std::vector<float> sharded = train_fully_sharded(world)[static_cast<std::size_t>(stage)];
    const std::vector<float> piped = train_pipeline(world, 2);
    CHECK(piped != make_layer(stage).random_weights());
    for (std::size_t i = 0; i < piped.size(); ++i) CHECK(piped[i] == doctest::Approx(sharded[i]));

    const int ranks_per_host = 2;
    lockstep::sharded_parameters list;
    list.add(list.add_unit("layer"), "weight", {256});
    const auto sharers = world.split(world.rank().value() / ranks_per_host);
    const auto replicas = world.split(world.rank().value() % ranks_per_host);
    lockstep::fully_sharded model(sharers, replicas, list);
    CHECK(model.shard_size() == 128);
  });
}

}  // namespace large_models_pages
