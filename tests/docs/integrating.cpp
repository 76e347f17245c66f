// The snippets of docs/integrating.md, on a model whose gradient for sample i is i.
#include <doctest/doctest.h>

#include <stdexcept>

#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"

namespace {
struct matrix {
  std::vector<float> cells = std::vector<float>(2);
};
}  // namespace

template <>
struct lockstep::tensor_traits<matrix> {
  static auto view(matrix& m) { return lockstep::host_view(m.cells.data(), m.cells.size()); }
};

namespace {

struct toy_model {
  matrix first, second, first_gradient, second_gradient;
  int batches_left = 0;

  void set_gradients(double value) {
    first_gradient.cells = second_gradient.cells = std::vector<float>(2, static_cast<float>(value));
  }
  template <class Batch>
  static float mean_of(const Batch& batch) {
    float sum = 0;
    for (const std::uint64_t sample : batch) sum += static_cast<float>(sample);
    return sum / static_cast<float>(batch.size());
  }
  template <class Batch>
  void backward(const Batch& batch, double scale = 1) {
    set_gradients(scale * mean_of(batch));
  }
  template <class Batch>
  void backward_first(const Batch& batch) {
    first_gradient.cells.assign(2, mean_of(batch));
  }
  template <class Batch>
  void backward_second(const Batch& batch) {
    second_gradient.cells.assign(2, mean_of(batch));
  }
  template <class Batch>
  void backward_on_samples(const Batch& batch, std::size_t begin, std::size_t end, double divisor = 1) {
    double sum = 0;
    for (std::size_t i = begin; i < end; ++i) sum += static_cast<double>(batch.global(i));
    set_gradients(sum / divisor);
  }
  template <class Batch>
  void backward_on_global_batch(const Batch& batch) {
    backward_on_samples(batch, 0, batch.global_size(), static_cast<double>(batch.global_size()));
  }
  std::size_t backward_on_next_batch() {
    set_gradients(1);
    return batches_left-- > 0 ? 1 : 0;
  }
  void update() { first.cells[0] -= first_gradient.cells[0]; }
  float* weights_of(lockstep::slot parameter) { return (parameter.index() == 0 ? first : second).cells.data(); }
  float* gradients_of(lockstep::slot parameter) {
    return (parameter.index() == 0 ? first_gradient : second_gradient).cells.data();
  }
  static bool is_right(std::uint64_t sample) { return sample < 2; }
};

}  // namespace

TEST_CASE("the snippets on integrating give the mean of samples 0 to 4") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    toy_model model;
    const lockstep::batch_sampler sampler(world, 5, 5);
    const std::uint64_t epoch = 0;
    const auto check_gradient = [&](double expected) {
      CHECK(model.first_gradient.cells[1] == doctest::Approx(expected));
    };

    lockstep::parameters parameters;
    const lockstep::slot first = parameters.add("first", model.first, model.first_gradient);
    const lockstep::slot second = parameters.add("second", model.second, model.second_gradient);
    lockstep::data_parallel replica(world, parameters);

    for (const auto& batch : sampler.epoch(epoch)) {
      if (!batch.empty()) model.backward(batch);
      replica.synchronize(lockstep::mean_over(batch.size()));
      model.update();
    }
    check_gradient(2);

    model.batches_left = 1 + 2 * world.rank().value();
    while (true) {
      const std::size_t samples = model.backward_on_next_batch();
      const auto step = replica.synchronize(samples > 0 ? lockstep::mean_over(samples) : lockstep::end_of_data());
      if (step.end_of_data()) break;
      model.update();
    }
    CHECK(model.first.cells[0] == doctest::Approx(-5));

    std::vector<float, lockstep::host::allocator<float>> gradient(1000, world);
    CHECK(gradient.size() == 1000);

    for (const auto& batch : sampler.epoch(epoch)) {
      replica.begin(lockstep::mean_over(batch.size()));
      model.backward_second(batch);
      replica.ready(second);
      model.backward_first(batch);
      replica.ready(first);
      replica.finish();
      check_gradient(2);

      const auto found = lockstep::compare_with_one_rank(replica, [&] { model.backward_on_global_batch(batch); });
      if (found.relative_error > 1e-4) throw std::runtime_error("wrong gradient for " + found.parameter);

      const std::vector<std::uint64_t> last{batch[0]};
      const std::vector<std::uint64_t> early(std::next(batch.begin()), batch.end());
      model.backward(early);
      replica.accumulate(lockstep::mean_over(early.size()));
      model.backward(last);  // overwrites the gradients
      replica.synchronize(lockstep::mean_over(last.size()));
      check_gradient(2);

      lockstep::loss_scaler scaler;
      model.backward(batch, scaler.scale());
      const auto step = replica.synchronize(lockstep::mean_over(batch.size()).with_loss_scale(scaler.scale()));
      replica.clip_norm(1.0);
      if (scaler.update(step.finite())) model.update();
      check_gradient(0.5);

      lockstep::data_parallel_options options;
      options.shard_optimizer = true;
      options.leaves = 8;
      replica.rebind(parameters, options);
      for (const lockstep::leaf& leaf : replica.leaves(batch.global_size())) {
        model.backward_on_samples(batch, leaf.begin, leaf.end);  // overwrites the gradients with their sum
        replica.add_leaf(leaf, lockstep::sum_over(leaf.size()));
      }
      replica.finish();

      std::vector<float> momentum(replica.shard_size());
      for (const lockstep::shard& own : replica.shards()) {
        float* weights = model.weights_of(own.parameter) + own.offset;
        const float* gradients = model.gradients_of(own.parameter) + own.offset;
        for (std::size_t i = 0; i < own.size; ++i) {
          float& velocity = momentum[own.state_offset + i];
          velocity = 0.9F * velocity + gradients[i];
          weights[i] -= 0.01F * velocity;
        }
      }
      replica.gather_weights();
      CHECK(model.second.cells[1] == doctest::Approx(-0.02));

      lockstep::mean_metric accuracy;
      for (const std::uint64_t sample : batch) accuracy.add(model.is_right(sample) ? 1 : 0);
      const double overall = accuracy.result(world);
      CHECK(overall == 0.4);
    }
  });
}
