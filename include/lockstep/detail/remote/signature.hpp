// A remote function's C++ signature, as types and as words.
#pragma once

#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/remote/codec.hpp"
#include "lockstep/detail/remote/endpoint.hpp"

namespace lockstep::detail::rpc {

/// A parameter from which nothing is deduced, so that its argument converts as in a local call.
template <class T>
using argument = const typename type_tag<plain_t<T>>::type&;

template <class Result, class... Parameters>
std::string describe_signature() {
  if constexpr (std::is_void_v<Result>) {
    return concat("void(", describe_list<Parameters...>(), ")");
  } else {
    return concat(describe_list<Result>(), "(", describe_list<Parameters...>(), ")");
  }
}

template <class Result, class... Parameters>
function_id identify(std::string name) {
  static_assert(!std::is_reference_v<Result>, "a remote function returns a copy: declare its result by value");
  static_assert(!std::is_same_v<Result, tensor_view>,
                "a tensor_view owns nothing, so it cannot be a result: declare a tensor or a std::vector");
  static_assert(
      ((!std::is_lvalue_reference_v<Parameters> || std::is_const_v<std::remove_reference_t<Parameters>>) && ...),
      "a handler gets copies, and its changes do not come back: declare the parameter by value, and return it");
  static_assert((std::is_default_constructible_v<plain_t<Parameters>> && ...) &&
                    (std::is_void_v<Result> || std::is_default_constructible_v<Result>),
                "a remote call makes what it sends with a default constructor, and then fills it in: a struct needs no "
                "constructor of its own, and can have no const or reference member");
  static const std::uint64_t signature_hash = fold_text(0, describe_signature<Result, Parameters...>());
  const std::uint64_t name_hash = fold_text(0, name);
  return {std::move(name), name_hash, signature_hash, describe_signature<Result, Parameters...>};
}

inline function_id with_timeout(function_id function, double seconds) {
  if (!(seconds > 0)) {
    throw error(error_kind::usage,
                concat("the timeout of '", function.name, "' must be above 0 seconds, not ", seconds));
  }
  function.timeout_seconds = seconds;
  return function;
}

template <class Result>
struct pending_result final : pending_call {
  void read(message_reader& answer) override { get(answer, value); }
  Result value{};
};

template <>
struct pending_result<void> final : pending_call {
  void read(message_reader& /*answer*/) override {}
};

template <class Result, class... Arguments>
std::shared_ptr<pending_result<Result>> start_call(endpoint& service, int callee, const function_id& function,
                                                   const Arguments&... arguments) {
  auto made = std::make_shared<pending_result<Result>>();
  made->function = function;
  message_writer out(service.rules);
  try {
    (put(out, arguments), ...);
  } catch (const error& failure) {
    if (failure.rank() || failure.kind() != error_kind::usage) throw;
    service.refuse("cannot call '", function.name, "': ", failure.what());
  }
  service.call(callee, made, out);
  return made;
}

}  // namespace lockstep::detail::rpc
