// Reverse-mode differentiation. Operations run at once and are recorded; `backward` walks the record in reverse.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <initializer_list>
#include <vector>

#include "autograd/tensor.hpp"

namespace autograd {

/// A place on a tape, valid until it is cleared.
struct variable {
  std::size_t index = 0;
};

/// It keeps its buffers when cleared, so a loop that records the same shapes allocates nothing after its first pass.
/// Shapes that do not fit throw std::invalid_argument.
class tape {
 public:
  explicit tape(device& where) : device_(&where) {}

  void clear();

  /// Gets no gradient, and none is computed on its behalf.
  variable constant(const tensor& value);
  /// Like a constant, but backward leaves its `gradient`.
  variable input(const tensor& value);
  /// Borrows the parameter. Using it twice ties the uses, whose gradients are summed.
  variable use(parameter& weights);

  /// x W' + b, for x [n, in], W [out, in] and b [1, out].
  variable linear(variable x, variable weight, variable bias);
  /// The same with `round(weight, to)`, but no copy of the weight stays on the tape. Each pass makes one in `scratch`,
  /// which layers and tapes may share.
  variable linear(variable x, variable weight, variable bias, precision to, tensor& scratch);
  variable relu(variable x);
  variable add(variable a, variable b);
  variable multiply(variable a, variable b);
  /// Rounds values on the way forward and gradients on the way back, as a cast to `to` would.
  variable round(variable x, precision to);
  /// Each row's loss, [n, 1]. `labels` holds n whole numbers below the number of columns.
  variable cross_entropy(variable logits, variable labels);
  /// A function of `x` whose `result` was computed elsewhere. `derivative` turns the result's gradient into that of
  /// `x`. Backward calls it even if `x` needs none, since the function may have parameters; it may then return
  /// anything.
  variable external(variable x, const tensor& result, std::function<tensor(const tensor&)> derivative);

  bool needs_gradient(variable x) const { return nodes_[x.index].needs_gradient; }
  const tensor& value(variable x) const { return nodes_[x.index].value; }

  /// Of an `input` that the last backward pass reached.
  const tensor& gradient(variable x) const { return nodes_[x.index].own_gradient; }
  /// Those to which the last backward pass gave a gradient.
  std::vector<parameter*> reached_parameters() const;

  /// Differentiates `factor` times the sum of the elements of `loss`.
  void backward(variable loss, float factor = 1);
  /// Goes on from the gradient of `output`, which the rest of a model has computed elsewhere.
  void backward(variable output, const tensor& gradient);

 private:
  enum class operation : std::uint8_t {
    constant,
    parameter,
    linear,
    relu,
    add,
    multiply,
    round,
    cross_entropy,
    external
  };

  struct node {
    operation kind = operation::constant;
    std::array<std::size_t, 3> inputs{};
    parameter* source = nullptr;
    precision rounded_to = precision::fp32;
    precision weight_rounded_to = precision::fp32;  ///< By a linear layer itself, in `scratch`.
    tensor* scratch = nullptr;
    std::function<tensor(const tensor&)> derivative;  ///< Of an external function.
    bool needs_gradient = false;
    bool has_gradient = false;
    tensor value;
    tensor own_value;  ///< Apart from `value`, which may be the caller's.
    tensor own_gradient;
  };

  node& at(variable x);
  node& append(operation kind);
  node& record(operation kind, extent size, std::initializer_list<variable> inputs);
  variable record_linear(variable x, variable weight, variable bias, precision to, tensor* scratch);
  variable last() const { return {used_ - 1}; }

  target gradient_of(node& input);
  void run_rounding(extent size, precision to, target out, const float* in);
  const tensor& weight_of(const node& layer);
  precision operands_of(const node& layer) const;
  void start_backward();
  void propagate(const node& output, const tensor& gradient);
  void propagate_linear(const node& output, const tensor& upstream);
  void propagate_external(const node& output, const tensor& upstream);

  device* device_;
  std::deque<node> nodes_;
  std::size_t used_ = 0;
  tensor seed_;
};

}  // namespace autograd
