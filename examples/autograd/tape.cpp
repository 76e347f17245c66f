#include "autograd/tape.hpp"

#include <cstddef>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace autograd {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("autograd: ") + rule);
}

operand plain(const tensor& matrix) { return {matrix.data(), matrix.columns(), false}; }
operand transposed(const tensor& matrix) { return {matrix.data(), matrix.columns(), true}; }
precision common(precision a, precision b) { return a == b ? a : precision::fp32; }

}  // namespace

void tape::clear() {
  while (used_ != 0) nodes_[--used_].derivative = nullptr;
}

tape::node& tape::at(variable x) {
  require(x.index < used_, "a variable was used after its tape was cleared");
  return nodes_[x.index];
}

tape::node& tape::append(operation kind) {
  if (used_ == nodes_.size()) nodes_.emplace_back();
  node& added = nodes_[used_++];
  added.kind = kind;
  added.source = nullptr;
  added.rounded_to = precision::fp32;
  added.needs_gradient = false;
  added.has_gradient = false;
  return added;
}

tape::node& tape::record(operation kind, extent size, std::initializer_list<variable> inputs) {
  node& output = append(kind);
  std::size_t count = 0;
  for (const variable input : inputs) {
    output.inputs[count++] = input.index;
    output.needs_gradient = output.needs_gradient || at(input).needs_gradient;
  }
  output.own_value.resize(*device_, size);
  output.value = output.own_value;
  return output;
}

variable tape::constant(const tensor& value) {
  append(operation::constant).value = value;
  return last();
}

variable tape::input(const tensor& value) {
  at(constant(value)).needs_gradient = true;
  return last();
}

variable tape::use(parameter& weights) {
  for (std::size_t index = 0; index < used_; ++index) {
    if (nodes_[index].source == &weights) return {index};
  }
  node& leaf = append(operation::parameter);
  leaf.source = &weights;
  leaf.value = weights.value;
  leaf.needs_gradient = true;
  return last();
}

variable tape::linear(variable x, variable weight, variable bias) {
  return record_linear(x, weight, bias, precision::fp32, nullptr);
}

variable tape::linear(variable x, variable weight, variable bias, precision to, tensor& scratch) {
  return record_linear(x, weight, bias, to, to == precision::fp32 ? nullptr : &scratch);
}

variable tape::record_linear(variable x, variable weight, variable bias, precision to, tensor* scratch) {
  const tensor& in = at(x).value;
  const tensor& matrix = at(weight).value;
  require(in.columns() == matrix.columns() && at(bias).value.shape() == extent{1, matrix.rows()},
          "linear takes x [n, in], a weight [out, in] and a bias [1, out]");
  node& layer = record(operation::linear, {in.rows(), matrix.rows()}, {x, weight, bias});
  layer.weight_rounded_to = to;
  layer.scratch = scratch;
  const tensor& out = layer.value;
  device_->run(out.shape(), kernels::repeat_row{out.data(), value(bias).data()});
  device_->run(out.shape(),
               kernels::matrix_product{
                   {out.data(), true}, plain(in), transposed(weight_of(layer)), in.columns(), operands_of(layer)});
  return last();
}

const tensor& tape::weight_of(const node& layer) {
  const tensor& weight = nodes_[layer.inputs[1]].value;
  if (layer.scratch == nullptr) return weight;
  layer.scratch->resize(*device_, weight.shape());
  run_rounding(weight.shape(), layer.weight_rounded_to, {layer.scratch->data()}, weight.data());
  return *layer.scratch;
}

precision tape::operands_of(const node& layer) const {
  return common(nodes_[layer.inputs[0]].rounded_to,
                layer.scratch != nullptr ? layer.weight_rounded_to : nodes_[layer.inputs[1]].rounded_to);
}

variable tape::relu(variable x) {
  const tensor& in = at(x).value;
  node& output = record(operation::relu, in.shape(), {x});
  output.rounded_to = at(x).rounded_to;
  device_->run(in.shape(), kernels::pass_positive{{output.value.data()}, in.data(), in.data()});
  return last();
}

variable tape::add(variable a, variable b) {
  require(at(a).value.shape() == at(b).value.shape(), "add takes tensors of one shape");
  const tensor& out = record(operation::add, value(a).shape(), {a, b}).value;
  device_->run(out.shape(), kernels::copy{{out.data()}, value(a).data()});
  device_->run(out.shape(), kernels::copy{{out.data(), true}, value(b).data()});
  return last();
}

variable tape::multiply(variable a, variable b) {
  require(at(a).value.shape() == at(b).value.shape(), "multiply takes tensors of one shape");
  const tensor& out = record(operation::multiply, value(a).shape(), {a, b}).value;
  device_->run(out.shape(), kernels::multiply{{out.data()}, value(a).data(), value(b).data()});
  return last();
}

variable tape::round(variable x, precision to) {
  if (to == precision::fp32) return x;
  node& output = record(operation::round, at(x).value.shape(), {x});
  output.rounded_to = to;
  run_rounding(output.value.shape(), to, {output.value.data()}, value(x).data());
  return last();
}

variable tape::cross_entropy(variable logits, variable labels) {
  const tensor& scores = at(logits).value;
  require(scores.columns() != 0 && at(labels).value.size() == scores.rows() && !at(labels).needs_gradient,
          "cross_entropy takes logits [n, classes] and n constant labels");
  const tensor& out = record(operation::cross_entropy, {scores.rows(), 1}, {logits, labels}).value;
  device_->run(out.shape(),
               kernels::cross_entropy{out.data(), {scores.data(), value(labels).data(), scores.columns()}});
  return last();
}

variable tape::external(variable x, const tensor& result, std::function<tensor(const tensor&)> derivative) {
  require(result.on_gpu() == at(x).value.on_gpu(), "an external result must be on its input's device");
  node& output = append(operation::external);
  output.inputs[0] = x.index;
  output.value = result;
  output.derivative = std::move(derivative);
  output.needs_gradient = true;
  return last();
}

std::vector<parameter*> tape::reached_parameters() const {
  std::vector<parameter*> reached;
  for (std::size_t index = 0; index < used_; ++index) {
    if (nodes_[index].source != nullptr && nodes_[index].has_gradient) reached.push_back(nodes_[index].source);
  }
  return reached;
}

void tape::run_rounding(extent size, precision to, target out, const float* in) {
  if (to == precision::bf16) return device_->run(size, kernels::round_to_bf16{out, in});
  device_->run(size, kernels::round_to_fp16{out, in});
}

target tape::gradient_of(node& input) {
  tensor& gradient = input.source != nullptr ? input.source->gradient : input.own_gradient;
  gradient.resize(*device_, input.value.shape());
  const bool accumulates = input.source != nullptr && input.source->accumulates;
  return {gradient.data(), std::exchange(input.has_gradient, true) || accumulates};
}

void tape::start_backward() {
  for (std::size_t index = 0; index < used_; ++index) {
    node& each = nodes_[index];
    each.has_gradient = false;
    if (each.source == nullptr) continue;
    require(each.source->value.shape() == each.value.shape(), "a parameter changed its shape after the forward pass");
    each.value = each.source->value;
  }
}

void tape::backward(variable loss, float factor) {
  if (!at(loss).needs_gradient) return;
  seed_.resize(*device_, value(loss).shape());
  device_->run(seed_.shape(), kernels::fill{seed_.data(), factor});
  backward(loss, seed_);
}

void tape::backward(variable output, const tensor& gradient) {
  node& start = at(output);
  require(gradient.shape() == start.value.shape(), "backward takes a gradient of the output's shape");
  if (!start.needs_gradient) return;
  start_backward();
  if (start.kind == operation::parameter || start.kind == operation::constant)
    device_->run(gradient.shape(), kernels::copy{gradient_of(start), gradient.data()});
  propagate(start, gradient);
  for (std::size_t index = output.index; index-- > 0;) {
    const node& each = nodes_[index];
    if (each.has_gradient) propagate(each, each.own_gradient);
  }
}

void tape::propagate(const node& output, const tensor& gradient) {
  const float* upstream = gradient.data();
  const extent size = output.value.shape();
  node& a = nodes_[output.inputs[0]];
  node& b = nodes_[output.inputs[1]];
  switch (output.kind) {
    case operation::constant: break;
    case operation::parameter:
      // Every use of a parameter lies after it on the tape, so all have been passed.
      if (output.source->on_gradient_ready) output.source->on_gradient_ready();
      break;
    case operation::linear: propagate_linear(output, gradient); break;
    case operation::relu: device_->run(size, kernels::pass_positive{gradient_of(a), upstream, a.value.data()}); break;
    case operation::add:
      if (a.needs_gradient) device_->run(size, kernels::copy{gradient_of(a), upstream});
      if (b.needs_gradient) device_->run(size, kernels::copy{gradient_of(b), upstream});
      break;
    case operation::multiply:
      if (a.needs_gradient) device_->run(size, kernels::multiply{gradient_of(a), upstream, b.value.data()});
      if (b.needs_gradient) device_->run(size, kernels::multiply{gradient_of(b), upstream, a.value.data()});
      break;
    case operation::round: run_rounding(size, output.rounded_to, gradient_of(a), upstream); break;
    case operation::cross_entropy:
      device_->run(size, kernels::cross_entropy_gradient{
                             gradient_of(a), upstream, {a.value.data(), b.value.data(), a.value.columns()}});
      break;
    case operation::external: propagate_external(output, gradient); break;
  }
}

void tape::propagate_external(const node& output, const tensor& upstream) {
  const tensor gradient = output.derivative(upstream);
  node& x = nodes_[output.inputs[0]];
  if (!x.needs_gradient) return;
  require(gradient.shape() == x.value.shape() && gradient.on_gpu() == x.value.on_gpu(),
          "an external derivative must return a gradient of its input's shape, on its device");
  device_->run(gradient.shape(), kernels::copy{gradient_of(x), gradient.data()});
}

void tape::propagate_linear(const node& output, const tensor& upstream) {
  node& x = nodes_[output.inputs[0]];
  node& weight = nodes_[output.inputs[1]];
  node& bias = nodes_[output.inputs[2]];
  const precision operands = operands_of(output);
  if (bias.needs_gradient) {
    device_->run(bias.value.shape(), kernels::sum_rows{gradient_of(bias), upstream.data(), upstream.shape()});
  }
  if (weight.needs_gradient) {
    const extent size = weight.value.shape();
    if (output.scratch != nullptr) output.scratch->resize(*device_, size);
    const target product = output.scratch != nullptr ? target{output.scratch->data()} : gradient_of(weight);
    device_->run(size,
                 kernels::matrix_product{product, transposed(upstream), plain(x.value), upstream.rows(), operands});
    if (output.scratch != nullptr) run_rounding(size, output.weight_rounded_to, gradient_of(weight), product.data);
  }
  if (x.needs_gradient) {
    device_->run(x.value.shape(), kernels::matrix_product{gradient_of(x), plain(upstream), plain(weight_of(output)),
                                                          upstream.columns(), operands});
  }
}

}  // namespace autograd
