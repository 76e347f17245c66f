#include "mlp/network.hpp"

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace mlp {

namespace kernels = autograd::kernels;

network::network(autograd::device& where, architecture layout, const dataset& data, autograd::precision precision)
    : device_(&where),
      layout_(std::move(layout)),
      precision_(precision),
      parameters_(2 * layout_.layers()),
      train_(upload(data.train)),
      test_(upload(data.test)) {
  for (std::size_t index = 0; index < parameters_.size(); ++index) parameters_[index].name = architecture::name(index);
}

network::split_data network::upload(const labelled_images& from) {
  return {{*device_, {from.labels.size(), pixels}, from.images},
          {*device_, {from.labels.size(), 1}, from.labels},
          {*device_, {1, 2}}};
}

void network::gather(autograd::tensor& into, const autograd::matrix<std::uint8_t>& table, float divisor) {
  into.resize(*device_, {samples_.rows(), table.columns()});
  device_->run(into.shape(),
               kernels::gather_bytes{into.data(), table.data(), samples_.data(), table.columns(), divisor});
}

void network::forward(activations& pass, range layers, const selection& chosen, const autograd::tensor& input) {
  finish(pass, layers, chosen.from, start(pass, layers, chosen, input));
}

void network::forward(activations& pass, const selection& chosen,
                      const std::function<autograd::variable(autograd::tape&, autograd::variable)>& first_layer) {
  finish(pass, {1, layers()}, chosen.from, first_layer(pass.tape_, start(pass, {0, layers()}, chosen, {})));
}

autograd::variable network::start(activations& pass, range layers, const selection& chosen,
                                  const autograd::tensor& input) {
  const bool is_first = layers.begin == 0;
  const bool is_last = layers.end == layout_.layers();
  if (is_first || is_last) {
    samples_.resize(*device_, {chosen.samples.size(), 1});
    samples_.assign(chosen.samples);
  }
  if (is_first) gather(pass.images_, data_of(chosen.from).images, 255);

  autograd::tape& tape = pass.tape_;
  tape.clear();
  pass.input_ = is_first ? tape.constant(pass.images_) : tape.input(input);
  return tape.round(pass.input_, precision_);
}

void network::finish(activations& pass, range layers, split from, autograd::variable x) {
  autograd::tape& tape = pass.tape_;
  for (std::size_t layer = layers.begin; layer < layers.end; ++layer) {
    if (layer != 0) x = tape.relu(x);
    const autograd::variable weight = tape.use(parameters_[2 * layer]);
    const autograd::variable bias = tape.round(tape.use(parameters_[2 * layer + 1]), precision_);
    x = tape.round(tape.linear(x, weight, bias, precision_, rounded_weight_), precision_);
  }
  pass.output_ = x;
  if (layers.end == layout_.layers()) score(pass, from);
}

void network::score(activations& pass, split from) {
  split_data& data = data_of(from);
  const auto add_to = [&](double* total, const autograd::tensor& values) {
    device_->run({1, 1}, kernels::add_to_total{total, values.data(), values.size()});
  };
  gather(pass.labels_, data.labels, 1);
  if (from == split::test) {
    marks_.resize(*device_, pass.labels_.shape());
    device_->run(marks_.shape(),
                 kernels::mark_correct{marks_.data(), {pass.output().data(), pass.labels_.data(), classes}});
    add_to(data.sums.data() + 1, marks_);
  }
  pass.output_ = pass.tape_.cross_entropy(pass.output_, pass.tape_.constant(pass.labels_));
  add_to(data.sums.data(), pass.output());
  data.seen += pass.labels_.rows();
}

tally network::take_tally(split from) {
  split_data& data = data_of(from);
  const std::vector<double> sums = data.sums.to_host();
  data.sums.assign({0.0, 0.0});
  return {sums[0], sums[1], std::exchange(data.seen, 0)};
}

}  // namespace mlp
