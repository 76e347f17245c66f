// The functions that a rank serves, their comparison between ranks, and the answer to a call that none of them fits.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/remote/call_failure.hpp"
#include "lockstep/detail/remote/frame.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe.
class function_table {
 public:
  explicit function_table(std::vector<registered_function> functions) {
    for (registered_function& each : functions) add(std::move(each));
  }

  void add(registered_function function) {
    const std::lock_guard lock(mutex_);
    by_name_.try_emplace(function.id.name_hash, std::move(function));
  }

  /// Exchanges, before any handler runs. Fails the job if two members differ in a function's signature, or in their
  /// limit.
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
    const std::lock_guard lock(mutex_);
    const auto found = by_name_.find(header.name_hash);
    if (found == by_name_.end() || found->second.id.signature_hash != header.signature_hash) return nullptr;
    std::unique_ptr<incoming_call> call = found->second.make_call();
    call->name = found->second.id.name.c_str();
    return call;
  }

  LOCKSTEP_DETAIL_COLD call_failure explain_misfit(const frame_header& header) const {
    const std::lock_guard lock(mutex_);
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

  /// After the last handler.
  void clear() noexcept { by_name_.clear(); }

 private:
  mutable std::mutex mutex_;
  std::unordered_map<std::uint64_t, registered_function> by_name_;
};

}  // namespace lockstep::detail::rpc
