// Why a call has no result: as its callee sends that, and as its caller throws it.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

#include "lockstep/detail/control/fault.hpp"
#include "lockstep/remote/function.hpp"

namespace lockstep::detail::rpc {

enum class failure_reason : std::uint8_t { threw, unknown_name, other_signature };

/// The body of a failure's frame.
struct call_failure {
  failure_reason reason = failure_reason::threw;
  error_kind kind = error_kind::usage;
  std::string text;

  LOCKSTEP_DETAIL_COLD static call_failure of(const std::exception_ptr& cause, global_rank here) {
    try {
      std::rethrow_exception(cause);
    } catch (const error& ours) {
      return {failure_reason::threw, ours.kind(), ours.rank() == here ? fault_of(ours, -1).text : ours.what()};
    } catch (const std::exception& other) {
      return {failure_reason::threw, error_kind::usage, other.what()};
    } catch (...) {
      return {failure_reason::threw, error_kind::usage, "it threw something that is no std::exception"};
    }
  }

  std::string encode() const {
    return wire_writer().put(reason).put(kind).put_text(std::string_view(text).substr(0, fault::longest_text)).bytes();
  }

  static call_failure decode(std::string_view body) {
    wire_reader in(body);
    return {in.get<failure_reason>(), in.get<error_kind>(), std::string(in.get_text())};
  }

  /// What the caller throws. The ranks are the job's.
  LOCKSTEP_DETAIL_COLD std::exception_ptr as_exception(const function_id& called, global_rank caller,
                                                       global_rank callee) const {
    const std::string& name = called.name;
    if (reason == failure_reason::threw)
      return std::make_exception_ptr(
          remote::handler_error(kind, callee, concat("the remote function '", name, "' failed: ", text)));
    if (reason == failure_reason::other_signature) {
      return std::make_exception_ptr(
          error(kind, callee,
                concat("has registered '", name, "' as ", text, ", but rank ", caller.value(), " called it as ",
                       called.signature(), "; declare it once, for both")));
    }
    const char* const fix = name.rfind(fetch_prefix, 0) == 0
                                ? "call registry::add_fetch there"
                                : "add it to that rank's registry before its service is made";
    return std::make_exception_ptr(error(kind, callee,
                                         concat("has no remote function '", name, "', which rank ", caller.value(),
                                                " called; ", fix, ", or call another rank. It has ", text)));
  }
};

}  // namespace lockstep::detail::rpc
