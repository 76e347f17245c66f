// A remote call in libtorch's autograd: one node on the caller, and the graph that it stands for on the callee.
//
// The pass's note says whether the caller records, and then which of the arguments' tensors need a gradient. The
// answer's note says that of the result's. Backward deals only in those, and sends a `backward_request` after them.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include "lockstep/adapters/libtorch/tensor.hpp"
#include "lockstep/detail/libtorch/exchange.hpp"
#include "lockstep/remote.hpp"

namespace lockstep::detail {

using torch_tensors = std::vector<at::Tensor>;

template <class... Values>
torch_tensors torch_tensors_in(const Values&... values) {
  torch_tensors found;
  (rpc::for_each_of<at::Tensor>(values, [&](const at::Tensor& each) { found.push_back(each); }), ...);
  return found;
}

inline constexpr char noted_yes = '1';
inline constexpr char noted_no = '0';

/// Appends a letter for each tensor to `note`, and gives the edges of those that need a gradient.
inline torch::autograd::edge_list note_edges(const torch_tensors& tensors, std::string& note) {
  torch::autograd::edge_list edges;
  for (const at::Tensor& each : tensors) {
    const bool needs_gradient = at::GradMode::is_enabled() && each.defined() && each.requires_grad();
    note += needs_gradient ? noted_yes : noted_no;
    if (needs_gradient) edges.push_back(torch::autograd::impl::gradient_edge(each));
  }
  return edges;
}

/// The bytes of a tensor, each a flag.
struct backward_request {
  static constexpr std::size_t keeps_graph = 0;
  static constexpr std::size_t wants_parameters = 1;
  static constexpr std::size_t wants_first_input = 2;
};

/// Only dense tensors travel, and only they are summed.
inline at::Tensor dense_gradient(const at::Tensor& gradient) {
  if (!gradient.defined()) return {};
  if (gradient.layout() != at::kStrided) return gradient.to_dense();
  return gradient._is_zerotensor() ? at::zeros_like(gradient) : gradient.resolve_neg();
}

/// A gradient from a rank without a GPU arrives in host memory.
inline at::Tensor on_device_of(const torch::autograd::Edge& edge, const at::Tensor& gradient) {
  return gradient.defined() ? gradient.to(edge.function->input_metadata(edge.input_nr).device()) : gradient;
}

/// libtorch's own text ends with dozens of stack frames, which take long to make and mean little on another rank.
template <class Action>
auto without_backtrace(const Action& action) {
  try {
    return action();
  } catch (const c10::Error& failure) {
    throw std::runtime_error(failure.what_without_backtrace());
  }
}

/// Where this rank's graph ends and another's goes on: at an argument, or at the parameters behind a call.
/// It is no leaf, so an argument may be changed in place.
struct graph_border final : torch::autograd::Node {
  explicit graph_border(bool of_argument) : is_argument(of_argument) {}
  std::string name() const override { return is_argument ? "RemoteArgument" : "RemoteParameters"; }
  torch_tensors apply(torch_tensors&& /*gradients*/) override { return {}; }

  const bool is_argument;
};

/// Its last edge stands for the parameters behind the call. Autograd wants that edge just when it would want theirs, so
/// `torch::autograd::grad` adds nothing to the pass, and a handler's backward has an edge by which to ask for the node.
class remote_call_node final : public torch::autograd::Node {
 public:
  remote_call_node(remote::node<at::Tensor> call, std::string function, global_rank own,
                   torch::autograd::edge_list inputs)
      : Node(std::move(inputs)), call_(std::move(call)), function_(std::move(function)), rank_(own) {
    auto parameters = c10::make_intrusive<graph_border>(false);
    parameters->add_input_metadata(undefined_input());
    add_next_edge({std::move(parameters), 0});
  }
  ~remote_call_node() override { call_.release(); }

  std::string name() const override { return "RemoteBackward(" + function_ + ")"; }

  void release_variables() override {
    is_released_ = true;
    call_.release();
  }

 private:
  torch_tensors apply(torch_tensors&& gradients) override {
    if (at::GradMode::is_enabled()) {
      refuse("cannot be differentiated twice; leave create_graph off, or take that derivative inside the handler");
    }
    const std::size_t inputs = num_outputs() - 1;
    if (std::none_of(gradients.begin(), gradients.end(), [](const at::Tensor& each) { return each.defined(); }))
      return torch_tensors(inputs + 1);
    if (is_released_) refuse("has had its backward, which freed its graph; give the earlier backward retain_graph");

    const at::Tensor request =
        at::empty(static_cast<std::int64_t>(backward_request::wants_first_input + inputs), at::kBool);
    bool* const flags = request.mutable_data_ptr<bool>();
    flags[backward_request::keeps_graph] = torch::autograd::get_current_graph_task_keep_graph();
    flags[backward_request::wants_parameters] = task_should_compute_output(inputs);
    for (std::size_t i = 0; i < inputs; ++i)
      flags[backward_request::wants_first_input + i] = task_should_compute_output(i);
    for (at::Tensor& each : gradients) each = dense_gradient(each);
    gradients.push_back(request);

    torch_tensors of_inputs = call_.backward(gradients);
    rpc::message_reader::require(of_inputs.size() == inputs);
    for (std::size_t i = 0; i < inputs; ++i) of_inputs[i] = on_device_of(next_edge(i), of_inputs[i]);
    of_inputs.emplace_back();
    return of_inputs;
  }

  [[noreturn]] void refuse(const char* problem) const {
    throw error(error_kind::usage, rank_, concat("the remote call of '", function_, "' ", problem));
  }

  remote::node<at::Tensor> call_;
  std::string function_;
  global_rank rank_;
  std::atomic<bool> is_released_{false};
};

/// What a callee keeps of a call. It holds edges, and so only the tensors that autograd has saved.
class callee_graph {
 public:
  /// Before the handler. `note` is the pass's.
  callee_graph(const std::string& note, const torch_tensors& arguments) {
    if (note.empty()) {
      throw error(error_kind::usage,
                  "it is differentiable, and a plain call would cut it from the graph; use lockstep::libtorch::call");
    }
    if (note.size() != 1 + arguments.size())
      throw error(error_kind::usage, "its caller and its handler differ in which parameters are torch::Tensor");
    records_ = note[0] == noted_yes;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (note[1 + i] != noted_yes) continue;
      torch::autograd::set_history(arguments[i], c10::make_intrusive<graph_border>(true));
      inputs_.push_back(torch::autograd::impl::gradient_edge(arguments[i]));
    }
  }

  bool records() const noexcept { return records_; }
  bool has_outputs() const noexcept { return !outputs_.empty(); }

  /// After the handler. Gives the answer's note.
  std::string take_outputs(const torch_tensors& results) {
    std::string note;
    outputs_ = note_edges(results, note);
    return note;
  }

  torch_tensors operator()(const remote::pass& pass, const torch_tensors& received) const {
    return without_backtrace([&] { return backward(pass, received); });
  }

 private:
  torch_tensors backward(const remote::pass& pass, const torch_tensors& received) const {
    rpc::message_reader::require(received.size() == outputs_.size() + 1 &&
                                 static_cast<std::size_t>(received.back().numel()) ==
                                     backward_request::wants_first_input + inputs_.size());
    const bool* const flags = received.back().const_data_ptr<bool>();
    torch::autograd::edge_list roots;
    torch_tensors root_gradients;
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      if (!received[i].defined()) continue;
      roots.push_back(outputs_[i]);
      root_gradients.push_back(on_device_of(outputs_[i], received[i]));
    }

    torch::autograd::edge_list wanted;
    if (flags[backward_request::wants_parameters]) wanted = parameters_behind(roots);
    const std::size_t parameter_count = wanted.size();
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (flags[backward_request::wants_first_input + i]) wanted.push_back(inputs_[i]);
    }
    torch_tensors of_inputs(inputs_.size());
    // To the engine, no edges would mean all of them.
    if (wanted.empty()) return of_inputs;

    // A nested call must wait on this thread, which then lets other handlers run.
    const one_thread_autograd on_this_thread;
    torch_tensors found = torch::autograd::Engine::get_default_engine().execute(
        roots, root_gradients, flags[backward_request::keeps_graph], /*create_graph=*/false,
        /*accumulate_grad=*/false, wanted);
    for (std::size_t i = 0; i < parameter_count; ++i) {
      if (found[i].defined()) add_gradient(pass, *wanted[i].function, dense_gradient(std::exchange(found[i], {})));
    }
    for (std::size_t i = 0, next = parameter_count; i < inputs_.size(); ++i) {
      if (flags[backward_request::wants_first_input + i]) of_inputs[i] = dense_gradient(found[next++]);
    }
    return of_inputs;
  }

  /// This rank's leaves, and the edges that stand for other ranks'.
  torch::autograd::edge_list parameters_behind(torch::autograd::edge_list left) const {
    torch::autograd::edge_list found;
    ska::flat_hash_set<const void*> seen;
    for (const torch::autograd::Edge& each : inputs_) seen.insert(each.function.get());
    while (!left.empty()) {
      const torch::autograd::Edge edge = std::move(left.back());
      left.pop_back();
      if (!edge.is_valid() || !seen.insert(edge.function.get()).second) continue;
      const torch::autograd::Node& node = *edge.function;
      const bool is_border = typeid(node) == typeid(graph_border);
      if (is_border && static_cast<const graph_border&>(node).is_argument) {
        throw error(error_kind::usage,
                    "the result depends on another call's argument, which this backward cannot reach; detach() what a "
                    "handler keeps, or return it and pass it to the next call");
      }
      if (is_border || typeid(node) == typeid(torch::autograd::AccumulateGrad)) found.push_back(edge);
      left.insert(left.end(), node.next_edges().begin(), node.next_edges().end());
    }
    return found;
  }

  /// No gradient comes to a border, so `leaf` is a parameter's node.
  static void add_gradient(const remote::pass& pass, const torch::autograd::Node& leaf, at::Tensor gradient) {
    const at::Tensor& parameter = static_cast<const torch::autograd::AccumulateGrad&>(leaf).variable;
    if (gradient.strides() != parameter.strides()) gradient = at::empty_like(parameter).copy_(gradient);
    pass.add_gradient(parameter, gradient);
  }

  torch::autograd::edge_list inputs_;
  torch::autograd::edge_list outputs_;
  bool records_ = false;
};

template <class Handler>
class differentiable_handler {
 public:
  explicit differentiable_handler(Handler handler) : handler_(std::move(handler)) {}

  template <class... Arguments>
  auto operator()(const remote::pass& pass, Arguments&&... arguments) {
    return record(pass, torch_tensors_in(arguments...), [&] {
      if constexpr (std::is_invocable_v<Handler&, Arguments...>) {
        return std::invoke(handler_, std::forward<Arguments>(arguments)...);
      } else {
        static_assert(std::is_invocable_v<Handler&, const remote::pass&, Arguments...>,
                      "a differentiable handler takes the parameters that follow the pass, and may take the pass too");
        return std::invoke(handler_, pass, std::forward<Arguments>(arguments)...);
      }
    });
  }

  template <class Object, class... Arguments>
  auto operator()(Object& object, const remote::pass& pass, Arguments&&... arguments) {
    return record(pass, torch_tensors_in(arguments...), [&] {
      if constexpr (std::is_invocable_v<Handler&, Object&, Arguments...>) {
        return std::invoke(handler_, object, std::forward<Arguments>(arguments)...);
      } else {
        static_assert(std::is_invocable_v<Handler&, Object&, const remote::pass&, Arguments...>,
                      "a differentiable handler takes the object by reference, perhaps the pass, and then the other "
                      "parameters");
        return std::invoke(handler_, object, pass, std::forward<Arguments>(arguments)...);
      }
    });
  }

 private:
  template <class Forward, class Value = std::invoke_result_t<const Forward&>>
  static remote::recorded<Value, at::Tensor> record(const remote::pass& pass, const torch_tensors& arguments,
                                                    const Forward& forward) {
    callee_graph graph(access::state(pass)->note, arguments);
    const at::AutoGradMode as_on_caller(graph.records());
    Value value = without_backtrace(forward);
    std::string note = graph.take_outputs(torch_tensors_in(value));
    // Otherwise sending would warn of a cut in the graph.
    rpc::for_each_of<at::Tensor>(value, [](at::Tensor& each) {
      if (each.defined()) each = each.detach();
    });
    remote::recorded<Value, at::Tensor> answer;
    if (graph.has_outputs()) {
      answer = pass.record<at::Tensor>(std::move(value), std::move(graph));
    } else {
      answer.value = std::move(value);
    }
    access::state(answer).note = std::move(note);
    return answer;
  }

  Handler handler_;
};

/// The caller's side of one call.
class differentiated_call {
 public:
  differentiated_call(const remote::pass& pass, const torch_tensors& arguments)
      : pass_(pass),
        note_(1, at::GradMode::is_enabled() ? noted_yes : noted_no),
        inputs_(note_edges(arguments, note_)) {
    if (!access::state(pass))
      throw error(error_kind::usage, "an empty remote::pass was used; make it from the service");
  }

  rpc::noted_pass pass() const noexcept { return {pass_, note_}; }

  /// `arguments` are all that travel, `pass()` among them.
  template <class Value, class... Arguments>
  Value make(int callee, const rpc::function_id& function, const Arguments&... arguments) {
    remote::recorded<Value, at::Tensor> answer;
    {
      // Otherwise sending would warn of a cut in the graph.
      const at::NoGradGuard sending;
      answer = rpc::call_async<decltype(answer)>(access::state(pass_)->service, callee, function, arguments...).get();
    }
    const rpc::recorded_graph& kept = access::state(answer);
    if (kept.graph) join(pass_.attach(answer), function.name, kept.note, torch_tensors_in(answer.value));
    return std::move(answer.value);
  }

 private:
  void join(remote::node<at::Tensor> call, const std::string& function, const std::string& note,
            const torch_tensors& results) {
    const rpc::endpoint& service = *access::state(pass_)->service;
    const auto node = c10::make_intrusive<remote_call_node>(std::move(call), function, service.job_rank(service.rank),
                                                            std::move(inputs_));
    if (note.size() != results.size())
      service.refuse("the handler of '", function, "' records its own backward; wrap it in libtorch::differentiable");
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (note[i] == noted_yes) torch::autograd::set_history(results[i], node);
    }
  }

  const remote::pass& pass_;
  std::string note_;
  torch::autograd::edge_list inputs_;
};

}  // namespace lockstep::detail
