// Why a job failed, in the form that travels between ranks.
#pragma once

#include <exception>
#include <string>
#include <vector>

#include "lockstep/detail/control/wire.hpp"
#include "lockstep/error.hpp"

namespace lockstep::detail {

struct fault {
  static constexpr std::size_t longest_text = std::size_t{32} << 10U;

  error_kind kind = error_kind::system;
  int rank = -1;  ///< At fault, if one is.
  std::string text;
  bool gone = false;   ///< That rank is dead, silent or has left, so it cannot print the cause.
  int thrown_on = -1;  ///< The rank whose program let this out as an exception, if one did.

  error as_error() const { return rank < 0 ? error(kind, text) : error(kind, global_rank(rank), text); }
};

/// An exception that names no rank is blamed on `finder`, unless ranks disagree and none is known to be right.
LOCKSTEP_DETAIL_COLD inline fault fault_of(const std::exception& cause, int finder) {
  const auto* ours = dynamic_cast<const error*>(&cause);
  fault found{ours != nullptr ? ours->kind() : error_kind::rank_lost, finder, cause.what()};
  if (ours != nullptr && ours->rank()) {
    found.rank = ours->rank()->value();
    found.text.erase(0, concat("rank ", found.rank, ": ").size());
  } else if (found.kind == error_kind::mismatch) {
    found.rank = -1;
  }
  if (found.text.size() > fault::longest_text) found.text.resize(fault::longest_text);
  return found;
}

inline std::string encode_fault(const fault& f) {
  return wire_writer().put(f.kind).put(f.rank).put_text(f.text).put(f.gone).put(f.thrown_on).bytes();
}

inline fault decode_fault(std::string_view bytes) {
  wire_reader in(bytes);
  return {in.get<error_kind>(), in.get<int>(), std::string(in.get_text()), in.get<bool>(), in.get<int>()};
}

/// "rank 3", or "ranks 0-2, 5", in the order given. A long list is cut short.
LOCKSTEP_DETAIL_COLD inline std::string name_ranks(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (text.size() > 100) return concat(text, " and ", ranks.size() - first, " more");
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += concat(first == 0 ? "" : ", ", ranks[first]);
    if (last != first) text += concat("-", ranks[last]);
  }
  return text;
}

/// A wait draws its first warning after this long.
constexpr double patience_for(double timeout) noexcept { return timeout < 40 ? timeout / 2 : 20; }

/// Tenths of a second are enough for a person.
inline std::string seconds_text(double seconds) {
  return concat(static_cast<double>(static_cast<long long>(seconds * 10)) / 10, " s");
}

constexpr const char* silence_causes = "it is stopped, or its host or the network is down";
constexpr const char* death_causes = "died: it was killed, crashed, or called exit() inside the job";
constexpr const char* deadline_hint = " (LOCKSTEP_TIMEOUT sets the deadline)";

}  // namespace lockstep::detail
