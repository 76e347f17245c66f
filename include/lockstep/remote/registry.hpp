// What a rank lets the others call, and what its handlers are given.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/detail/remote/narrowing.hpp"
#include "lockstep/detail/remote/open_answer.hpp"
#include "lockstep/remote/handle.hpp"

namespace lockstep::remote {

class service;
class pass;
class registry;

/// Who called a handler, and its way to call others. All of it is local.
class context {
 public:
  /// In the service's communicator.
  global_rank caller() const noexcept { return caller_; }
  /// This rank's. The reference is valid as long as that lives.
  remote::service& service() const noexcept { return *service_; }

 protected:
  friend struct detail::access;

  context(int caller, remote::service& own) noexcept : caller_(caller), service_(&own) {}

 private:
  global_rank caller_;
  remote::service* service_;
};

/// A call that is answered later, by another handler or any thread. Copies share it. If the last goes without an
/// answer, the caller gets a `handler_error`. An answer that comes after the deadline or the shutdown is dropped.
template <class Result>
class reply : public context {
 public:
  /// Takes the result, or nothing for `void`. It waits only while the caller keeps reading. Throws a usage error if
  /// the call has been answered, and whatever keeps the result from being sent; the caller then gets that too.
  template <class Value = Result, class = std::enable_if_t<!std::is_void_v<Value>>>
  void send(detail::rpc::argument<Value> result) const {
    state_->send([&](detail::rpc::message_writer& out) { detail::rpc::put<Result>(out, result); });
  }
  template <class Value = Result, class = std::enable_if_t<std::is_void_v<Value>>>
  void send() const {
    state_->send([](detail::rpc::message_writer& /*out*/) {});
  }

  /// The caller gets a `handler_error` with this text. Does nothing if the call has been answered.
  void fail(const std::exception& cause) const noexcept { state_->fail(cause); }
  void fail(const std::exception_ptr& cause) const noexcept { state_->fail(cause); }

 private:
  friend struct detail::access;

  reply(const context& call, std::shared_ptr<detail::rpc::open_answer> answer) noexcept
      : context(call), state_(std::move(answer)) {}

  std::shared_ptr<detail::rpc::open_answer> state_;
};

}  // namespace lockstep::remote

namespace lockstep::detail::rpc {

/// `Object` is void for a function.
template <class Handler, class Object, class Result, class... Parameters>
class handled_call final : public incoming_call {
  static_assert(!narrows_arguments<Handler, std::tuple<Parameters...>>,
                "the handler takes a narrower integer than the signature declares, and would cut its argument");

 public:
  explicit handled_call(Handler& handler) noexcept : handler_(handler) {}

  void read(message_reader& in) override {
    if constexpr (!std::is_void_v<Object>) get(in, target_);
    get(in, arguments_);
  }

  void run(endpoint& service) override {
    if constexpr (std::is_void_v<Object>) {
      run_on(service);
    } else {
      const std::shared_ptr<Object> object = target_.local();
      for_each_of<remote::pass>(arguments_, [&](auto& each) { access::state(each)->target = access::state(target_); });
      run_on(service, *object);
    }
  }

 private:
  using each_argument = std::index_sequence_for<Parameters...>;

  /// Not a lambda for `std::apply`, since nvcc loses a pack of parameters inside a generic lambda.
  template <std::size_t... Index, class... First>
  decltype(auto) call_handler(std::index_sequence<Index...> /*each*/, First&&... first) {
    return std::invoke(handler_, std::forward<First>(first)..., std::move(std::get<Index>(arguments_))...);
  }

  template <class... Target>
  void run_on(endpoint& service, Target&... object) {
    [[maybe_unused]] auto call = access::make<remote::context>(from.caller, *service.facade);
    if constexpr (std::is_invocable_v<Handler&, Target&..., Parameters...>) {
      answer(service, [&]() -> decltype(auto) { return call_handler(each_argument(), object...); });
    } else if constexpr (std::is_invocable_v<Handler&, Target&..., remote::context&, Parameters...>) {
      answer(service, [&]() -> decltype(auto) { return call_handler(each_argument(), object..., call); });
    } else if constexpr (!std::is_invocable_v<Handler&, Target&..., remote::reply<Result>, Parameters...>) {
      static_assert(
          std::is_invocable_v<Handler&, Target&..., remote::reply<Result>, Parameters...>,
          "the handler does not fit the signature: it takes a method's object by reference, then perhaps a "
          "remote::context& or a remote::reply<Result>, and then the parameters, by value or const reference");
    } else {
      static_assert(std::is_void_v<std::invoke_result_t<Handler&, Target&..., remote::reply<Result>, Parameters...>>,
                    "a handler that takes a remote::reply answers through it, and returns nothing");
      static_assert(
          !(std::is_same_v<Parameters, tensor_view> || ...),
          "a tensor_view ends with its handler, so one that answers later must take a tensor or a std::vector");
      const auto later = std::make_shared<open_answer>(service.shared_from_this(), from);
      is_deferred = true;
      try {
        call_handler(each_argument(), object..., access::make<remote::reply<Result>>(call, later));
      } catch (...) {
        if (!later->fail(std::current_exception())) throw;
      }
    }
  }

  template <class Invoke>
  void answer(endpoint& service, const Invoke& invoke) {
    message_writer out(service.rules);
    if constexpr (std::is_void_v<Result>) {
      invoke();
      service.answer(from, out, this);
    } else {
      static_assert(std::is_convertible_v<decltype(invoke()), Result>,
                    "the handler does not return the signature's result");
      static_assert(
          !narrows<plain_t<decltype(invoke())>, Result>(),
          "the handler returns a number that the signature's integer may not hold; declare its type, or cast it");
      const Result& result = invoke();
      put(out, result);
      service.answer(from, out, this);
    }
  }

  Handler& handler_;
  remote::handle<Object> target_;
  std::tuple<Parameters...> arguments_;
};

}  // namespace lockstep::detail::rpc

namespace lockstep::remote {

/// The functions that one rank serves. Ranks may have different ones, or none. It owns its handlers, and what they
/// borrow must outlive the service. All of it is local. A name that is taken is a usage error.
class registry {
 public:
  /// The handler takes the function's parameters and returns its result. It may take a `context&` before those. Or it
  /// takes a `reply<Result>` there, and answers through that. It may return a reference, which is sent without a copy.
  template <class Result, class... Parameters, class Handler>
  void add(const function<Result(Parameters...)>& called, Handler handler) {
    add_handler<void, Result, detail::plain_t<Parameters>...>(detail::access::state(called), std::move(handler));
  }

  /// The same, with an `Object&` first of all. So a pointer to a member function serves.
  template <class Object, class Result, class... Parameters, class Handler>
  void add(const method<Object, Result(Parameters...)>& called, Handler handler) {
    add_handler<Object, Result, detail::plain_t<Parameters>...>(detail::access::state(called), std::move(handler));
  }

  /// A call makes an `Object` here from its arguments, and gives the caller a handle to it.
  template <class Object, class... Parameters>
  void add_constructor(const function<handle<Object>(Parameters...)>& called);

  /// Lets `handle<Object>::fetch` copy this rank's objects. `Object` is a type that a call can send.
  template <class Object>
  void add_fetch() {
    // NOLINTNEXTLINE(*-const-ref-from-parameter): the handle in the call keeps it
    add(detail::rpc::fetch_method<Object>(), [](const Object& object) -> const Object& { return object; });
  }

 private:
  friend struct detail::access;

  template <class Object, class Result, class... Parameters, class Handler>
  void add_handler(const detail::rpc::function_id& id, Handler handler) {
    for (const detail::rpc::registered_function& each : state_) {
      if (each.id.name_hash == id.name_hash)
        throw error(error_kind::usage,
                    "the remote function '" + id.name + "' is registered twice; give each its own name");
    }
    using call = detail::rpc::handled_call<Handler, Object, Result, Parameters...>;
    state_.push_back(
        {id, [kept = std::make_shared<Handler>(std::move(handler))] { return std::make_unique<call>(*kept); }});
  }

  std::vector<detail::rpc::registered_function> state_;
};

}  // namespace lockstep::remote
