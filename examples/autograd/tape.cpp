#include "autograd/tape.hpp"

#include <cstddef>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>

namespace autograd {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("autograd: ") + rule);
}

operand plain(const tensor& matrix) { return {matrix.data(), matrix.columns(), false}; }
operand transposed(const tensor& matrix) { return {matrix.data(), matrix.columns(), true}; }
precision common(precision a, precision b) { return a == b ? a : precision::fp32; }

}  // namespace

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
  const tensor& in = at(x).value;
  const tensor& matrix = at(weight).value;
  require(in.columns() == matrix.columns() && at(bias).value.shape() == extent{1, matrix.rows()},
          "linear takes x [n, in], a weight [out, in] and a bias [1, out]");
  const tensor& out = record(operation::linear, {in.rows(), matrix.rows()}, {x, weight, bias}).value;
  device_->run(out.shape(), kernels::repeat_row{out.data(), value(bias).data()});
  device_->run(out.shape(), kernels::matrix_product{{out.data(), true},
                                                    plain(in),
                                                    transposed(matrix),
                                                    in.columns(),
                                                    common(at(x).rounded_to, at(weight).rounded_to)});
  return last();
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

void tape::run_rounding(extent size, precision to, target out, const float* in) {
  if (to == precision::bf16) return device_->run(size, kernels::round_to_bf16{out, in});
  device_->run(size, kernels::round_to_fp16{out, in});
}

target tape::gradient_of(node& input) {
  tensor& gradient = input.source != nullptr ? input.source->gradient : input.own_gradient;
  gradient.resize(*device_, input.value.shape());
  return {gradient.data(), std::exchange(input.has_gradient, true)};
}

void tape::backward(variable loss, float factor) {
  if (!at(loss).needs_gradient) return;
  for (std::size_t index = 0; index < used_; ++index) nodes_[index].has_gradient = false;
  device_->run(value(loss).shape(), kernels::fill{gradient_of(at(loss)).data, factor});
  for (std::size_t index = loss.index + 1; index-- > 0;) {
    const node& output = nodes_[index];
    if (output.has_gradient) propagate(output);
  }
}

void tape::propagate(const node& output) {
  const float* upstream = output.own_gradient.data();
  const extent size = output.value.shape();
  node& a = nodes_[output.inputs[0]];
  node& b = nodes_[output.inputs[1]];
  switch (output.kind) {
    case operation::constant: break;
    case operation::parameter:
      // Every use of a parameter lies after it on the tape, so all have been passed.
      if (output.source->on_gradient_ready) output.source->on_gradient_ready();
      break;
    case operation::linear: propagate_linear(output); break;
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
  }
}

void tape::propagate_linear(const node& output) {
  const tensor& upstream = output.own_gradient;
  node& x = nodes_[output.inputs[0]];
  node& weight = nodes_[output.inputs[1]];
  node& bias = nodes_[output.inputs[2]];
  const precision operands = common(x.rounded_to, weight.rounded_to);
  if (bias.needs_gradient) {
    device_->run(bias.value.shape(), kernels::sum_rows{gradient_of(bias), upstream.data(), upstream.shape()});
  }
  if (weight.needs_gradient) {
    device_->run(weight.value.shape(), kernels::matrix_product{gradient_of(weight), transposed(upstream),
                                                               plain(x.value), upstream.rows(), operands});
  }
  if (x.needs_gradient) {
    device_->run(x.value.shape(), kernels::matrix_product{gradient_of(x), plain(upstream), plain(weight.value),
                                                          upstream.columns(), operands});
  }
}

}  // namespace autograd
