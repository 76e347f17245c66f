// The autograd and the library together, against gradients worked out by hand in fp64 on one rank.
#include <doctest/doctest.h>

#include <cmath>

#include "autograd/tape.hpp"
#include "common/autograd_traits.hpp"
#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"

namespace {

constexpr std::size_t width = 3;

float pseudo_random(std::size_t a, std::size_t b) { return std::sin(static_cast<float>(1 + 7 * a + 3 * b * b)); }

std::vector<float> pseudo_random_values(std::size_t count, std::size_t key) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = pseudo_random(100 + key, i);
  return values;
}

/// The mean gradient of cross_entropy(W relu(W x + b) + b), whose layers are tied: W's elements, then b's.
std::vector<double> reference_gradient(std::size_t samples) {
  const std::vector<float> w = pseudo_random_values(width * width, 0);
  const std::vector<float> b = pseudo_random_values(width, 1);
  std::vector<double> gradient(width * width + width);
  using row = std::array<double, width>;
  const auto forward = [&](const row& in) {
    row out{b[0], b[1], b[2]};
    for (std::size_t i = 0; i < width * width; ++i) out[i / width] += w[i] * in[i % width];
    return out;
  };
  const auto backward = [&](const row& in, const row& upstream) {
    row downstream{};
    for (std::size_t i = 0; i < width * width; ++i) {
      gradient[i] += upstream[i / width] * in[i % width];
      downstream[i % width] += upstream[i / width] * w[i];
    }
    for (std::size_t i = 0; i < width; ++i) gradient[width * width + i] += upstream[i];
    return downstream;
  };
  for (std::size_t sample = 0; sample < samples; ++sample) {
    const row x{pseudo_random(sample, 0), pseudo_random(sample, 1), pseudo_random(sample, 2)};
    row hidden = forward(x);
    for (double& value : hidden) value = std::max(value, 0.0);
    row upstream = forward(hidden);
    const double partition = std::exp(upstream[0]) + std::exp(upstream[1]) + std::exp(upstream[2]);
    for (std::size_t k = 0; k < width; ++k) {
      upstream[k] = (std::exp(upstream[k]) / partition - (k == sample % width ? 1 : 0)) / static_cast<double>(samples);
    }
    upstream = backward(hidden, upstream);
    for (std::size_t k = 0; k < width; ++k) upstream[k] = hidden[k] > 0 ? upstream[k] : 0;
    backward(x, upstream);
  }
  return gradient;
}

enum class loop_style : std::uint8_t { synchronize, overlapped, accumulated };

void check_rank(lockstep::job& job, std::size_t samples, loop_style style) {
  auto world = lockstep::host::connect(job);
  const auto cpu = autograd::make_host_device(autograd::products::plain_loops);
  const auto rank = static_cast<std::size_t>(job.rank().value());
  // Only rank 0 starts with the reference's weights; set-up must copy them.
  autograd::parameter w{
      "w", {*cpu, {width, width}, pseudo_random_values(width * width, 2 * rank)}, {*cpu, {width, width}}, {}};
  autograd::parameter b{"b", {*cpu, {1, width}, pseudo_random_values(width, 2 * rank + 1)}, {*cpu, {1, width}}, {}};
  lockstep::parameters parameters;
  const lockstep::slot w_slot = parameters.add("w", w.value, w.gradient);
  const lockstep::slot b_slot = parameters.add("b", b.value, b.gradient);
  lockstep::data_parallel_options options;
  options.bucket_bytes = 16;
  lockstep::data_parallel replica(world, parameters, options);

  autograd::tape t(*cpu);
  const auto differentiate = [&](std::size_t first, std::size_t count) {
    if (count == 0) return;
    std::vector<float> x;
    std::vector<float> labels;
    for (std::size_t sample = first; sample < first + count; ++sample) {
      for (std::size_t k = 0; k < width; ++k) x.push_back(pseudo_random(sample, k));
      labels.push_back(static_cast<float>(sample % width));
    }
    t.clear();
    const auto layer = [&](autograd::variable in) { return t.linear(in, t.use(w), t.use(b)); };
    const autograd::variable logits = layer(t.relu(layer(t.constant({*cpu, {count, width}, x}))));
    t.backward(t.cross_entropy(logits, t.constant({*cpu, {count, 1}, labels})), 1.0F / static_cast<float>(count));
  };

  const auto mine = *lockstep::batch_sampler(world, samples, samples).epoch(0).begin();
  const std::size_t early = style == loop_style::accumulated ? mine.size() / 3 : 0;
  if (style == loop_style::accumulated) {
    differentiate(mine.offset(), early);
    replica.accumulate(lockstep::mean_over(early));
  }
  if (style == loop_style::synchronize) {
    differentiate(mine.offset(), mine.size());
    replica.synchronize(lockstep::mean_over(mine.size()));
  } else {
    w.on_gradient_ready = [&] { replica.ready(w_slot); };
    b.on_gradient_ready = [&] { replica.ready(b_slot); };
    replica.begin(lockstep::mean_over(mine.size() - early));
    differentiate(mine.offset() + early, mine.size() - early);
    replica.finish();
  }

  std::vector<float> gradient = w.gradient.to_host();
  for (const float value : b.gradient.to_host()) gradient.push_back(value);
  const std::vector<double> right = reference_gradient(samples);
  for (std::size_t i = 0; i < right.size(); ++i) CHECK(gradient[i] == doctest::Approx(right[i]).epsilon(1e-6));
}

}  // namespace

TEST_CASE("N ranks give one rank's gradient, for uneven batches and for fewer samples than ranks") {
  for (const int ranks : {1, 2, 3, 5}) {
    for (const std::size_t samples : {2U, 23U}) {
      for (const loop_style style : {loop_style::synchronize, loop_style::overlapped, loop_style::accumulated}) {
        test::on_threads(ranks, [&](lockstep::job& job) { check_rank(job, samples, style); });
      }
    }
  }
}
