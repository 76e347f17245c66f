// How many bytes a call counts for in the step report.
#pragma once

#include "lockstep/detail/control/call.hpp"

namespace lockstep::detail {

/// The multiple of a collective's whole tensor that each of `ranks` members must send, in the mean. So an all-reduce
/// counts for as much as its two halves. The other calls count their own bytes.
constexpr double share_sent(operation kind, int ranks) noexcept {
  const double to_others = (ranks - 1.0) / ranks;
  if (kind == operation::all_reduce) return 2 * to_others;
  const bool is_one_way = kind == operation::reduce || kind == operation::broadcast || kind == operation::all_gather ||
                          kind == operation::reduce_scatter;
  return is_one_way ? to_others : 1;
}

}  // namespace lockstep::detail
