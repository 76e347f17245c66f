// Backward across remote calls, and their optimizer, for libtorch. It includes "lockstep/remote.hpp".
#pragma once

#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/detail/libtorch/remote_graph.hpp"
#include "lockstep/detail/libtorch/remote_training.hpp"
#include "lockstep/remote.hpp"

namespace lockstep::libtorch {

/// Makes plain forward code the handler of a function or method that is declared as
/// `remote::recorded<Result, torch::Tensor>(remote::pass, Parameters...)`. `forward` takes a method's object by
/// reference, then the pass if it makes calls of its own, and then the other parameters. It returns the `Result`.
///
/// It runs in the caller's grad mode, and each tensor among its arguments requires a gradient if the caller's does.
/// Autocast does not travel. Backward adds the parameters' gradients to the pass, sparse ones as dense, and leaves
/// their `grad()` alone. The wrapper owns `forward`. Local.
template <class Forward>
auto differentiable(Forward forward) {
  return detail::differentiable_handler<Forward>(std::move(forward));
}

/// Calls a `differentiable` function on `callee`, a rank of the pass's service. It blocks and throws as `service::call`
/// does, and so does backward through it. Tensors may be anywhere in the arguments and the result.
///
/// The call is one node of autograd's graph, also if only the callee's parameters require a gradient. The callee keeps
/// its graph until a backward without `retain_graph`, or until the node or the pass goes, and keeps none under a
/// `NoGradGuard`. `torch::autograd::grad` adds nothing to the pass. `create_graph` is a usage error.
template <class Result, class Pass, class... Parameters>
Result call(const remote::pass& pass, global_rank callee,
            const remote::function<remote::recorded<Result, at::Tensor>(Pass, Parameters...)>& called,
            detail::rpc::argument<Parameters>... arguments) {
  static_assert(std::is_same_v<detail::plain_t<Pass>, remote::pass>, "declare a remote::pass as the first parameter");
  detail::differentiated_call call(pass, detail::torch_tensors_in(arguments...));
  return call.make<Result>(callee.value(), detail::access::state(called), call.pass(), arguments...);
}

/// The same for a method, on the object's owner.
template <class Object, class Result, class Pass, class... Parameters>
Result call(const remote::pass& pass, const remote::handle<Object>& object,
            const remote::method<Object, remote::recorded<Result, at::Tensor>(Pass, Parameters...)>& called,
            detail::rpc::argument<Parameters>... arguments) {
  static_assert(std::is_same_v<detail::plain_t<Pass>, remote::pass>, "declare a remote::pass as the first parameter");
  detail::differentiated_call call(pass, detail::torch_tensors_in(arguments...));
  return call.make<Result>(object.owner().value(), detail::access::state(called), object, call.pass(), arguments...);
}

/// A model and its optimizer, as a remote object that a `remote::optimizer` steps. Use it as it is, or derive from it.
/// `Model` is a module holder, such as `torch::nn::Linear`, or a `shared_ptr` to a module.
///
/// A step leaves a parameter that no pass has used as it is, and every `grad()` undefined. It throws if a parameter has
/// a `grad()` from a local backward. With several `concurrent_handlers`, two steps of one object must not overlap.
template <class Model, class Optimizer>
class trainable : public remote::trainable {
  static_assert(std::is_base_of_v<torch::optim::Optimizer, Optimizer>, "trainable takes a torch::optim::Optimizer");

 public:
  /// For all of the model's parameters. `chosen` is the optimizer's options, or a learning rate. Local.
  template <class Options>
  trainable(Model own, Options chosen) : model(std::move(own)), optimizer(model->parameters(), std::move(chosen)) {}

  /// With an optimizer that has groups, or only some of the parameters. Local.
  trainable(Model own, Optimizer made) : model(std::move(own)), optimizer(std::move(made)) {}

  parameters trained() override { return training_.list(*model, optimizer); }

  /// An override may call this, and then a scheduler.
  void update(const std::vector<slot>& used) override { training_.step(optimizer, used); }

  Model model;
  Optimizer optimizer;

 private:
  detail::remote_training training_;
};

}  // namespace lockstep::libtorch
