// Backward across remote calls, for any autograd. adapters/libtorch/remote.hpp does all of this for libtorch's.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/detail/base/arguments.hpp"
#include "lockstep/detail/remote/pass_state.hpp"
#include "lockstep/remote/service.hpp"

namespace lockstep {

namespace remote {
class pass;
}  // namespace remote

namespace detail::rpc {

/// What a callee keeps of a call for its backward.
template <class Tensor>
struct graph {
  any_handle target;  ///< Backward may borrow a method's object.
  std::shared_ptr<pass_state> pass;
  std::function<std::vector<Tensor>(remote::pass&, std::vector<Tensor>)> backward;
};

/// The inputs' gradients, and handles to the parameters' gradients.
template <class Tensor>
using backward_result = std::pair<std::vector<Tensor>, std::vector<any_handle>>;

template <class Tensor>
const auto& backward_method() {
  static const remote::method<graph<Tensor>, backward_result<Tensor>(std::vector<Tensor>)> backward(
      concat(own_prefix, "backward of ", name_of_type(typeid(Tensor))));
  return backward;
}

template <class Tensor>
backward_result<Tensor> run_backward(graph<Tensor>& kept, std::vector<Tensor> gradients);

template <class Tensor>
std::unique_ptr<incoming_call> make_backward_call() {
  using handler = decltype(run_backward<Tensor>);
  return std::make_unique<handled_call<handler, graph<Tensor>, backward_result<Tensor>, std::vector<Tensor>>>(
      run_backward<Tensor>);
}

struct recorded_graph {
  any_handle graph;
  pass_id pass;
  std::string note{};  ///< For an adapter, such as which outputs need a gradient.
};

}  // namespace detail::rpc

namespace remote {

/// The result of a call that can be differentiated: its value, and the graph that stays on the callee. The handler
/// makes it with `pass::record`, and the caller hands it to `pass::attach`. `Tensor` is the type of the gradients.
template <class Value, class Tensor = Value>
class recorded {
 public:
  Value value{};

 private:
  friend struct detail::access;

  detail::rpc::recorded_graph state_;
};

/// A remote call's place in the caller's autograd. It keeps nothing alive: the pass does. It is thread-safe.
template <class Tensor>
class node {
 public:
  /// Runs the callee's backward with the gradients of the call's outputs, and gives those of its inputs. Blocks, and
  /// throws as any call does. It is a usage error once the pass has been dropped or stepped, or after `release`.
  std::vector<Tensor> backward(const std::vector<Tensor>& output_gradients) const {
    const std::shared_ptr<detail::rpc::pass_state> own = pass_.lock();
    if (!own) {
      throw error(error_kind::usage,
                  "backward came to a remote call whose remote::pass is gone; keep the pass until its step");
    }
    if (output_gradients.empty())
      own->service->refuse("`node::backward` was given no gradient; it takes one for each output");
    const auto graph = detail::access::make<handle<detail::rpc::graph<Tensor>>>(own->graph_for_backward(number_));
    try {
      auto [input_gradients, sums] = graph.call(detail::rpc::backward_method<Tensor>(), output_gradients);
      own->hold_gradients(sums);
      return std::move(input_gradients);
    } catch (...) {
      own->is_spoilt = true;
      throw;
    }
  }

  /// Has the callee free the graph now, and not when the pass ends. It does not block.
  void release() const noexcept {
    if (const auto own = pass_.lock()) own->release_graph(number_);
  }

 private:
  friend class pass;

  node(const std::shared_ptr<detail::rpc::pass_state>& own, std::uint64_t number) noexcept
      : pass_(own), number_(number) {}

  std::weak_ptr<detail::rpc::pass_state> pass_;
  std::uint64_t number_;
};

/// One forward and backward through any number of ranks. Its parameters' gradients are kept on their owners, apart from
/// every other pass's, until an `optimizer` steps with them. Copies share it. When it is stepped, or its last copy
/// goes, every rank frees what it held. A handler gets it as a parameter, and may pass it on.
///
/// It is thread-safe, and only `node::backward` waits for another rank. After its step, every use is a usage error.
class pass {
 public:
  /// Of nothing, as a parameter is before it arrives.
  pass() noexcept = default;
  /// Local.
  explicit pass(const service& own) : state_(detail::rpc::begin_pass(*detail::access::state(own))) {}

  /// In a handler. `backward(pass&, std::vector<Tensor> output_gradients)` runs here as a handler does. It calls
  /// `add_gradient` for this rank's parameters, and returns the gradients of the inputs as a `std::vector<Tensor>`.
  /// Recorded before a method's handler returns, it keeps that object alive.
  template <class Tensor, class Value, class Backward>
  recorded<Value, Tensor> record(Value value, Backward backward) const {
    static_assert(
        std::is_invocable_r_v<std::vector<Tensor>, Backward&, pass&, std::vector<Tensor>>,
        "a recorded backward takes a remote::pass& and a std::vector<Tensor> with a gradient for each output, "
        "and returns a std::vector<Tensor> with one for each input");
    auto kept = std::make_shared<detail::rpc::graph<Tensor>>();
    kept->pass = own();
    kept->target = state_->target.lock();
    kept->backward = [run = std::make_shared<Backward>(std::move(backward))](pass& of, std::vector<Tensor> gradients) {
      return (*run)(of, std::move(gradients));
    };
    detail::rpc::endpoint& service = *state_->service;
    service.add_function(
        {detail::access::state(detail::rpc::backward_method<Tensor>()), detail::rpc::make_backward_call<Tensor>});
    recorded<Value, Tensor> answer;
    answer.value = std::move(value);
    detail::access::state(answer) = {service.share({std::move(kept), &typeid(detail::rpc::graph<Tensor>)}), state_->id};
    return answer;
  }

  /// On the caller. The pass takes the answer's graph.
  template <class Value, class Tensor>
  node<Tensor> attach(recorded<Value, Tensor>& answer) const {
    detail::rpc::recorded_graph& made = detail::access::state(answer);
    if (!made.graph) own()->service->refuse("`attach` needs an answer that `pass::record` has made, and takes it once");
    if (made.pass < own()->id || own()->id < made.pass)
      own()->service->refuse("`attach` was given the answer to a call with another pass; attach it to that one");
    return {own(), own()->add_graph(std::move(made.graph))};
  }

  /// Adds `gradient` to this pass's sum for the parameter whose elements `value` holds, on this rank. It is read at
  /// once, and has the parameter's size and layout. In a handler, only a recorded backward may call it.
  void add_gradient(const detail::any_tensor& value, const detail::any_tensor& gradient) const {
    detail::rpc::add_gradient(*own(), value, gradient);
  }

 private:
  friend struct detail::access;
  friend struct detail::rpc::codec<pass>;

  explicit pass(std::shared_ptr<detail::rpc::pass_state> shared) noexcept : state_(std::move(shared)) {}

  const std::shared_ptr<detail::rpc::pass_state>& own() const {
    if (!state_) throw error(error_kind::usage, "an empty remote::pass was used; make it from the service");
    return state_;
  }

  std::shared_ptr<detail::rpc::pass_state> state_;
};

}  // namespace remote

namespace detail::rpc {

template <>
struct codec<remote::pass> {
  static constexpr bool is_flat = false;

  static void put(message_writer& out, const remote::pass& value, std::string_view note = {}) {
    pass_state& own = *value.own();
    own.require_not_ended();
    if (own.service.get() != out.rules().owner) throw error(error_kind::usage, "its pass is of another service");
    out.put(own.id);
    out.put_text(note);
  }
  static void get(message_reader& in, remote::pass& value) {
    value.state_ = join_pass(*in.rules().owner, in.get<pass_id>());
    value.state_->note = in.get_text();
  }
  static std::string describe() { return "pass"; }
};

/// An argument that arrives as a pass with this `note`.
struct noted_pass {
  const remote::pass& pass;
  std::string_view note;
};

template <>
struct codec<noted_pass> {
  static void put(message_writer& out, const noted_pass& value) {
    codec<remote::pass>::put(out, value.pass, value.note);
  }
};

template <class Value, class Tensor>
struct codec<remote::recorded<Value, Tensor>>
    : compound_codec<codec<remote::recorded<Value, Tensor>>, remote::recorded<Value, Tensor>> {
  static constexpr bool is_flat = false;

  template <class Recorded, class Visit>
  static void for_each_part(Recorded& answer, const Visit& visit) {
    visit(answer.value);
    visit(access::state(answer));
  }
  static std::string describe() {
    return concat("recorded<", describe_list<Value>(), ", ", name_of_type(typeid(Tensor)), ">");
  }
};

template <class Tensor>
backward_result<Tensor> run_backward(graph<Tensor>& kept, std::vector<Tensor> gradients) {
  const pass_state::backward_scope inside(*kept.pass);
  auto shared = access::make<remote::pass>(kept.pass);
  std::vector<Tensor> of_inputs = kept.backward(shared, std::move(gradients));
  return {std::move(of_inputs), kept.pass->gradients()};
}

}  // namespace detail::rpc
}  // namespace lockstep
