#include "mlp/network.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/lockstep.hpp"

namespace mlp {
namespace {

namespace kernels = autograd::kernels;

std::vector<float> uniform_values(std::size_t count, double bound, std::uint64_t seed, std::uint64_t key) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) {
    const double unit = static_cast<double>(lockstep::derive_seed(seed, key, i) >> 11U) * 0x1p-53;
    values[i] = static_cast<float>((2 * unit - 1) * bound);
  }
  return values;
}

}  // namespace

network::network(autograd::device& where, const dataset& data, autograd::precision precision, std::uint64_t seed)
    : device_(&where),
      precision_(precision),
      train_(upload(data.train)),
      test_(upload(data.test)),
      tape_(where),
      training_loss_(where, {1, 1}) {
  for (std::size_t index = 0; index < parameter_count; ++index) {
    const std::size_t layer = index / 2;
    const bool is_bias = index % 2 == 1;
    const autograd::extent shape =
        is_bias ? autograd::extent{1, widths[layer + 1]} : autograd::extent{widths[layer + 1], widths[layer]};
    const double bound = 1 / std::sqrt(static_cast<double>(widths[layer]));
    parameters_[index].name = "fc" + std::to_string(layer + 1) + (is_bias ? ".bias" : ".weight");
    parameters_[index].value = {where, shape, uniform_values(shape.size(), bound, seed, index)};
  }
}

network::split network::upload(const labelled_images& from) {
  return {{*device_, {from.labels.size(), pixels}, from.images}, {*device_, {from.labels.size(), 1}, from.labels}};
}

autograd::variable network::logits_of(const split& from, const std::vector<std::uint64_t>& samples) {
  samples_.resize(*device_, {samples.size(), 1});
  samples_.assign(samples);
  inputs_.resize(*device_, {samples.size(), pixels});
  labels_.resize(*device_, {samples.size(), 1});
  device_->run(inputs_.shape(),
               kernels::gather_bytes{inputs_.data(), from.images.data(), samples_.data(), pixels, 255});
  device_->run(labels_.shape(), kernels::gather_bytes{labels_.data(), from.labels.data(), samples_.data(), 1, 1});

  tape_.clear();
  const auto cast = [&](autograd::variable x) { return tape_.round(x, precision_); };
  autograd::variable x = cast(tape_.constant(inputs_));
  for (std::size_t index = 0; index < parameter_count; index += 2) {
    if (index != 0) x = tape_.relu(x);
    const autograd::variable weight = cast(tape_.use(parameters_[index]));
    const autograd::variable bias = cast(tape_.use(parameters_[index + 1]));
    x = cast(tape_.linear(x, weight, bias));
  }
  return x;
}

void network::add_to(const autograd::matrix<double>& total, const autograd::tensor& values) {
  device_->run({1, 1}, kernels::add_to_total{total.data(), values.data(), values.size()});
}

void network::differentiate(const std::vector<std::uint64_t>& samples, float factor) {
  const autograd::variable logits = logits_of(train_, samples);
  const autograd::variable losses = tape_.cross_entropy(logits, tape_.constant(labels_));
  add_to(training_loss_, tape_.value(losses));
  trained_samples_ += samples.size();
  tape_.backward(losses, factor);
}

tally network::take_training_tally() {
  const tally result{training_loss_.to_host()[0], 0, std::exchange(trained_samples_, 0)};
  training_loss_.assign({0.0});
  return result;
}

tally network::test(std::size_t begin, std::size_t end) {
  constexpr std::size_t chunk = 256;
  const autograd::matrix<double> loss(*device_, {1, 1});
  const autograd::matrix<double> correct(*device_, {1, 1});
  autograd::tensor marks;
  std::vector<std::uint64_t> samples;
  for (std::size_t first = begin; first < end; first += chunk) {
    samples.resize(std::min(chunk, end - first));
    std::iota(samples.begin(), samples.end(), first);
    const autograd::variable logits = logits_of(test_, samples);
    add_to(loss, tape_.value(tape_.cross_entropy(logits, tape_.constant(labels_))));
    marks.resize(*device_, labels_.shape());
    device_->run(marks.shape(),
                 kernels::mark_correct{marks.data(), {tape_.value(logits).data(), labels_.data(), classes}});
    add_to(correct, marks);
  }
  return {loss.to_host()[0], correct.to_host()[0], end - begin};
}

}  // namespace mlp
