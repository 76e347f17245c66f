// The functions that a rank serves, their comparison between ranks, and the answer to a call that none of them fits.
#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/remote/endpoint.hpp"
#include "lockstep/detail/remote/frame.hpp"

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
};

/// It does not change while handlers run.
class function_table {
 public:
  explicit function_table(std::vector<registered_function> functions) {
    for (registered_function& each : functions) by_name_.emplace(each.id.name_hash, std::move(each));
  }

  /// Exchanges. Fails the job if two members differ in a function's signature, or in their limit.
  LOCKSTEP_DETAIL_COLD void compare(group& members, std::size_t largest_bytes, call_site site) const {
    wire_writer own;
    own.put_text("service_options::largest_message_bytes").put_text(concat(largest_bytes));
    for (const auto& [hash, each] : by_name_)
      own.put_text("the remote function '" + each.id.name + "'").put_text(each.id.signature());
    const std::string difference = members.decide(
        operation::exchange, {purpose::remote_calls, site}, own.bytes(), [&](const std::vector<std::string>& parts) {
          std::map<std::string_view, std::pair<std::string_view, int>> first_seen;
          for (int member = 0; member < members.size(); ++member) {
            const int rank = members.job_rank(member).value();
            for (wire_reader in(parts[static_cast<std::size_t>(member)]); !in.done();) {
              const std::string_view name = in.get_text();
              const std::string_view value = in.get_text();
              const auto& [first, first_rank] = first_seen.try_emplace(name, value, rank).first->second;
              if (first == value) continue;
              return concat(name, " is ", first, " on rank ", first_rank, ", but ", value, " on rank ", rank,
                            "; declare it once, and build every rank's program from the same source");
            }
          }
          return std::string();
        });
    if (!difference.empty()) members.monitor().raise(error(error_kind::mismatch, difference));
  }

  /// Null unless a function has the call's name and signature.
  std::unique_ptr<incoming_call> make_call(const frame_header& header) const {
    const auto found = by_name_.find(header.name_hash);
    if (found == by_name_.end() || found->second.id.signature_hash != header.signature_hash) return nullptr;
    return found->second.make_call();
  }

  LOCKSTEP_DETAIL_COLD call_failure explain_misfit(const frame_header& header) const {
    if (const auto found = by_name_.find(header.name_hash); found != by_name_.end())
      return {failure_reason::other_signature, error_kind::mismatch, found->second.id.signature()};
    std::set<std::string_view> sorted;
    for (const auto& [hash, each] : by_name_) sorted.insert(each.id.name);
    std::string names;
    for (const std::string_view name : sorted) {
      if (name.rfind(own_prefix, 0) != 0 && names.size() < 400) names += concat(names.empty() ? "'" : ", '", name, "'");
    }
    return {failure_reason::unknown_name, error_kind::mismatch, names.empty() ? "none" : names};
  }

  void clear() noexcept { by_name_.clear(); }

 private:
  std::unordered_map<std::uint64_t, registered_function> by_name_;
};

}  // namespace lockstep::detail::rpc
