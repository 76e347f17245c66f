// Makes a remote call one node on the autograd's tape, for tensors on the host.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "autograd/tape.hpp"
#include "common/autograd_traits.hpp"
#include "lockstep/remote.hpp"

namespace trainer {

using recorded_tensor = lockstep::remote::recorded<autograd::tensor>;

/// A method from one tensor to another that backward can pass through.
template <class Object>
using differentiable_method =
    lockstep::remote::method<Object, recorded_tensor(lockstep::remote::pass, autograd::tensor, bool needs_gradient)>;

/// On the caller: calls the method with `x`, and puts the answer on the tape. Backward may pass through it once.
template <class Object>
autograd::variable call_on_tape(autograd::tape& tape, const lockstep::remote::pass& pass,
                                const lockstep::remote::handle<Object>& object,
                                const differentiable_method<Object>& method, autograd::variable x) {
  recorded_tensor answer = object.call(method, pass, tape.value(x), tape.needs_gradient(x));
  return tape.external(x, answer.value, [node = pass.attach(answer)](const autograd::tensor& gradient) {
    autograd::tensor of_input = node.backward({gradient}).at(0);
    node.release();  // or the callee would keep every micro-batch's activations until the step
    return of_input;
  });
}

/// In the method's handler: runs `forward` on a tape of its own, which stays here for the caller's backward.
/// All passes use the parameters' `gradient` as scratch. So handlers must run one at a time, as they do by default, and
/// `forward` must not make a remote call, during which others would run.
inline recorded_tensor record_call(
    autograd::device& where, const lockstep::remote::pass& pass, const autograd::tensor& input, bool needs_gradient,
    const std::function<autograd::variable(autograd::tape&, autograd::variable)>& forward) {
  const auto tape = std::make_shared<autograd::tape>(where);
  const autograd::variable x = needs_gradient ? tape->input(input) : tape->constant(input);
  const autograd::variable y = forward(*tape, x);
  return pass.record<autograd::tensor>(
      tape->value(y), [tape, x, y](const lockstep::remote::pass& of, const std::vector<autograd::tensor>& gradients) {
        tape->backward(y, gradients.at(0));
        for (autograd::parameter* each : tape->reached_parameters()) of.add_gradient(each->value, each->gradient);
        return std::vector{tape->gradient(x)};  // empty for a constant
      });
}

}  // namespace trainer
