// The snippets of docs/recipes.md. Each is compared with the loop on one rank, or with finite differences.
#include <doctest/doctest.h>

#include <cmath>
#include <numeric>

#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"

namespace recipes {

using values = std::vector<double>;

/// Normalises `x` over all of it, and gives the mean of a loss in which each sample counts differently.
double normalised_loss(const values& x) {
  const auto n = static_cast<double>(x.size());
  const double mean = std::accumulate(x.begin(), x.end(), 0.0) / n;
  double variance = 0;
  for (const double each : x) variance += (each - mean) * (each - mean) / n;
  double loss = 0;
  for (std::size_t i = 0; i < x.size(); ++i)
    loss += std::sin((x[i] - mean) / std::sqrt(variance + 1e-5) + static_cast<double>(i));
  return loss / n;
}

TEST_CASE("the batch-norm recipe gives the gradient of the whole batch's loss") {
  const values all{0.5, -1, 3, 2.5, 0, 7, 1};
  for (const int ranks : {1, 3, 8}) {
    test::on_threads(ranks, [&](lockstep::job& job) {
      const auto world = lockstep::host::connect(job);
      const auto batch = *lockstep::batch_sampler(world, all.size(), all.size(), {0, false}).epoch(0).begin();
      values x;
      for (const std::uint64_t sample : batch) x.push_back(all[sample]);
      values y(x.size());
      values dy(x.size());
      values dx(x.size());
      lockstep::shared_batch_norm layer(world, 1);

      const std::size_t n = x.size();
      std::vector<double> mean{0}, variance{0};  // one element for each channel
      for (const double each : x) mean[0] += each / static_cast<double>(n);
      for (const double each : x) variance[0] += (each - mean[0]) * (each - mean[0]) / static_cast<double>(n);
      layer.forward(n, mean, variance);  // now those of the global batch
      const double inverse = 1 / std::sqrt(variance[0] + 1e-5);
      for (std::size_t i = 0; i < n; ++i) y[i] = (x[i] - mean[0]) * inverse;

      for (std::size_t i = 0; i < n; ++i)
        dy[i] = std::cos(y[i] + static_cast<double>(batch[i])) / static_cast<double>(n);

      std::vector<double> of_dy{0}, of_dy_centred{0};
      for (std::size_t i = 0; i < n; ++i) {
        of_dy[0] += dy[i];
        of_dy_centred[0] += dy[i] * (x[i] - mean[0]);
      }
      const double shift_gradient = of_dy[0];  // from the sums, before the call
      const double scale_gradient = of_dy_centred[0] * inverse;
      layer.backward(n, lockstep::mean_over(n), of_dy, of_dy_centred);  // sums go in, and means come out
      for (std::size_t i = 0; i < n; ++i) dx[i] = (dy[i] - of_dy[0] - y[i] * inverse * of_dy_centred[0]) * inverse;

      // The step weighs each rank's gradients by its share of the samples.
      const double share = static_cast<double>(n) / static_cast<double>(all.size());
      for (std::size_t i = 0; i < n; ++i) {
        values above = all;
        values below = all;
        above[batch[i]] += 1e-6;
        below[batch[i]] -= 1e-6;
        CHECK(dx[i] * share == doctest::Approx((normalised_loss(above) - normalised_loss(below)) / 2e-6).epsilon(1e-6));
      }
      CHECK(shift_gradient == doctest::Approx(std::accumulate(dy.begin(), dy.end(), 0.0)));
      CHECK(scale_gradient == doctest::Approx(std::inner_product(dy.begin(), dy.end(), y.begin(), 0.0)));
    });
  }
}

/// Sample i has the gradient i - w, which backward adds to what the buffer holds.
struct adding_model {
  std::vector<double> w{0};
  std::vector<double> gradient{0};

  template <class Samples>
  void add_gradients(const Samples& samples, double loss_factor = 1) {
    for (const std::uint64_t sample : samples) gradient[0] += loss_factor * (static_cast<double>(sample) - w[0]);
  }
  template <class Samples>
  void add_mean_gradients(const Samples& samples) {
    add_gradients(samples, 1 / static_cast<double>(samples.size()));
  }
  void zero_gradients() { gradient[0] = 0; }

  template <class Samples>
  void run_gradient_graph(const Samples& samples) {
    add_gradients(samples);
  }
  template <class Samples>
  void run_training_graph(const Samples& samples, double loss_factor) {
    add_gradients(samples, loss_factor);
    w[0] += 0.1 * gradient[0];
  }
};

/// The weight after 20 epochs of two steps, in which `step(replica, model, batch)` is called.
template <class Step>
double weight_after(int ranks, const Step& step) {
  double weight = 0;
  test::on_threads(ranks, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    adding_model model;
    lockstep::parameters parameters;
    parameters.add("w", model.w, model.gradient);
    lockstep::data_parallel replica(world, parameters);
    const lockstep::batch_sampler sampler(world, 14, 12, {0, false});
    for (std::uint64_t epoch = 0; epoch < 20; ++epoch) {
      for (const auto& batch : sampler.epoch(epoch)) step(world, replica, model, batch);
    }
    if (job.rank() == 0) weight = model.w[0];
  });
  return weight;
}

TEST_CASE("momentum in the gradient's buffer gives the untouched loop's weights") {
  constexpr double rate = 0.05;
  constexpr double momentum = 0.9;
  const double untouched =
      weight_after(1, [](auto& /*world*/, auto& /*replica*/, adding_model& model, const auto& batch) {
        model.add_gradients(batch);
        model.w[0] += rate / static_cast<double>(batch.size()) * model.gradient[0];
        model.gradient[0] *= momentum;
      });
  const double parallel = weight_after(3, [](auto& world, auto& replica, adding_model& model, const auto& batch) {
    model.add_gradients(batch);
    replica.synchronize(lockstep::sum_over(std::max<std::size_t>(batch.size(), 1)).keep_sum());
    model.w[0] += rate / static_cast<double>(batch.global_size()) * model.gradient[0];
    model.gradient[0] *= momentum / world.size();  // the next sum has it from every rank
  });
  CHECK(parallel == doctest::Approx(untouched));
}

TEST_CASE("a fused optimizer, and a backward that adds means, give one rank's weights") {
  const double untouched =
      weight_after(1, [](auto& /*world*/, auto& /*replica*/, adding_model& model, const auto& batch) {
        model.zero_gradients();
        model.run_training_graph(batch, 1 / static_cast<double>(batch.size()));
      });
  const double fused = weight_after(3, [](auto& /*world*/, auto& replica, adding_model& model, const auto& batch) {
    model.zero_gradients();
    model.run_gradient_graph(batch);
    replica.synchronize(lockstep::sum_over(batch.size()));
    model.run_training_graph(batch, /*loss_factor=*/0);  // adds nothing to the gradients, then updates
  });
  CHECK(fused == doctest::Approx(untouched));

  const double accumulated =
      weight_after(2, [](auto& /*world*/, auto& replica, adding_model& model, const auto& batch) {
        const std::vector<std::uint64_t> last{batch[0]};
        const std::vector<std::uint64_t> early(std::next(batch.begin()), batch.end());
        model.zero_gradients();
        model.add_mean_gradients(early);
        replica.accumulate(lockstep::mean_over(early.size()));
        model.zero_gradients();  // the library has them now
        model.add_mean_gradients(last);
        replica.synchronize(lockstep::mean_over(last.size()));
        model.w[0] += 0.1 * model.gradient[0];
      });
  CHECK(accumulated == doctest::Approx(untouched));
}

TEST_CASE("a lazy raw gradient is allocated where it is needed, and inputs are compared") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    constexpr std::size_t size = 2;
    std::vector<float> w(size);
    std::vector<float> memory(size, 4);
    float* gradient = job.rank() == 0 ? nullptr : memory.data();
    const auto allocate_gradients = [&] { gradient = memory.data(); };
    lockstep::parameters parameters;
    parameters.add("w", w, [&] { return lockstep::host_view(gradient, size); }, [&] { allocate_gradients(); });
    lockstep::data_parallel(world, parameters).synchronize(lockstep::mean_over(job.rank().value()));
    CHECK(gradient == memory.data());

    const std::vector<std::uint8_t> images(100);
    const double rate = 0.1;
    world.require_same("the training images", images);
    world.require_same("the learning rate", rate);
  });
}

}  // namespace recipes
