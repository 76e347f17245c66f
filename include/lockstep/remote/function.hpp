// Declarations of remote functions, which caller and callee share, and the futures of their calls.
#pragma once

#include <atomic>
#include <exception>
#include <limits>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "lockstep/detail/base/access.hpp"
#include "lockstep/detail/remote/signature.hpp"
#include "lockstep/error.hpp"

namespace lockstep::remote {

template <class T>
class handle;

/// What a call throws if its handler threw. `rank()` is the callee's in the job, and `what()` has the function's name
/// and the handler's text. Its kind is `usage`, unless the handler let a `lockstep::error` out. The job goes on.
class LOCKSTEP_DETAIL_EXPORT handler_error : public error {
 public:
  using error::error;
};

/// A name and a signature, as in `const function<float(std::string, int)> score{"score"}`. It is a local value.
///
/// Parameters and results are numbers, enumerators, strings, handles and tensors with `tensor_traits`; vectors, arrays,
/// maps, pairs, tuples and optionals of those; and structs of up to 16 of those. Any other trivially copyable type
/// travels as its bytes. A tensor is made by its traits' `create`. A `tensor_view` parameter arrives in host memory
/// that lasts until the handler returns.
template <class Signature>
class function;

template <class Result, class... Parameters>
class function<Result(Parameters...)> {
 public:
  explicit function(std::string name) : state_(detail::rpc::identify<Result, Parameters...>(std::move(name))) {}

  /// The same function, whose calls have this long instead of the service's timeout. It may be infinite.
  [[nodiscard]] function with_timeout(double seconds) const {
    return function(detail::rpc::with_timeout(state_, seconds));
  }

 private:
  friend struct detail::access;

  explicit function(detail::rpc::function_id id) noexcept : state_(std::move(id)) {}

  detail::rpc::function_id state_;
};

/// The same for a function that is called through a `handle<Object>`, and runs on the object's owner. Functions and
/// methods share one set of names.
template <class Object, class Signature>
class method;

template <class Object, class Result, class... Parameters>
class method<Object, Result(Parameters...)> {
 public:
  explicit method(std::string name)
      : state_(detail::rpc::identify<Result, handle<Object>, Parameters...>(std::move(name))) {}

  [[nodiscard]] method with_timeout(double seconds) const { return method(detail::rpc::with_timeout(state_, seconds)); }

 private:
  friend struct detail::access;

  explicit method(detail::rpc::function_id id) noexcept : state_(std::move(id)) {}

  detail::rpc::function_id state_;
};

/// The outcome of a call that has been sent. It may outlive its service. Dropping it does not wait and does not cancel
/// the call; if that call fails, a warning says so.
template <class Result>
class future {
 public:
  /// Of no call.
  future() noexcept = default;
  future(future&&) noexcept = default;
  future& operator=(future&& other) noexcept {
    future taken(std::move(other));
    std::swap(service_, taken.service_);
    std::swap(call_, taken.call_);
    return *this;
  }
  ~future() {
    if (call_) service_->abandon(*call_);
  }

  /// Whether `get` would not wait for the callee. It does not block.
  bool ready() const noexcept { return !call_ || call_->is_done.load(std::memory_order_acquire); }

  /// Blocks until it is `ready`, or for so long. Returns whether it is. The call goes on in either case.
  bool wait_for(double seconds) {
    if (call_) service_->wait(*call_, seconds);
    return ready();
  }

  /// Blocks until the answer, and gives it once. Throws a `handler_error`; a `timeout` error at the call's deadline; a
  /// `mismatch` error if the callee has no such function; or the job's cause as soon as the job fails.
  Result get() {
    if (!call_)
      throw error(error_kind::usage, "this remote::future has no call, or `get` has taken its outcome already");
    const auto call = std::move(call_);
    service_->wait(*call, std::numeric_limits<double>::max());
    if (call->failure) std::rethrow_exception(std::exchange(call->failure, nullptr));
    call->rest.finish();
    if constexpr (!std::is_void_v<Result>) return std::move(call->value);
  }

 private:
  friend struct detail::access;

  future(std::shared_ptr<detail::rpc::endpoint> service,
         std::shared_ptr<detail::rpc::pending_result<Result>> call) noexcept
      : service_(std::move(service)), call_(std::move(call)) {}

  std::shared_ptr<detail::rpc::endpoint> service_;
  std::shared_ptr<detail::rpc::pending_result<Result>> call_;
};

}  // namespace lockstep::remote

namespace lockstep::detail::rpc {

template <class Result, class... Arguments>
remote::future<Result> call_async(const std::shared_ptr<endpoint>& service, int callee, const function_id& function,
                                  const Arguments&... arguments) {
  return access::make<remote::future<Result>>(service, start_call<Result>(*service, callee, function, arguments...));
}

}  // namespace lockstep::detail::rpc
