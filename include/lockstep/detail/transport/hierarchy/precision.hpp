// The dtypes that a reduction passes through between hosts, and the arithmetic on its partial results.
#pragma once

#include <array>
#include <optional>

#include "lockstep/detail/control/call.hpp"
#include "lockstep/detail/device/host/reduce.hpp"

namespace lockstep::detail {

/// Half types are summed in fp32 and rounded once, as on one host, unless a narrow `wire` was asked for.
/// It does not take the mean of integers.
struct reduction_precision {
  reduction_precision() = default;
  reduction_precision(const call_signature& made, int ranks, std::optional<dtype> wire = std::nullopt) noexcept
      : partial(made.type), crossing(made.type), result(made.type), op(made.op) {
    if (!reduces(made.kind) || !is_floating(made.type) || op == reduce_op::min || op == reduce_op::max) return;
    partial = arithmetic_type(made.type);
    crossing = wire.value_or(partial);
    if (crossing != partial) result = crossing;
    if (op != reduce_op::mean) return;
    op = reduce_op::sum;
    // Scaling each term by a power of two changes no digit, and keeps the sum from overflowing.
    for (divisor = ranks; divisor > 1; divisor /= 2) factor /= 2;
  }

  /// Combines another host's partial result with this one's.
  void add(const slice& from, const slice& to) const noexcept {
    if (from.type != to.type) {
      convert_elements({from, to, 1, true});
      return;
    }
    const std::array<reduce_source, 2> sources{reduce_source{to.data}, reduce_source{from.data}};
    reduce_elements(sources, {&to.data, 1}, to.count, to.type, op);
  }

  /// Once every host's part is in.
  void finish(const slice& total) const noexcept {
    if (divisor == 1) return;
    const reduce_source source{total.data};
    const weighted_sum work{{&source, 1}, {&total.data, 1}, total.count, 1, divisor};
    total.type == dtype::f64 ? portable::sum<double>(work, total.type) : portable::sum<float>(work, total.type);
  }

  dtype partial = dtype::f32;   ///< In which partial results are held.
  dtype crossing = dtype::f32;  ///< In which they travel.
  dtype result = dtype::f32;    ///< In which finished results travel.
  reduce_op op = reduce_op::sum;
  double factor = 1;  ///< For each term.
  double divisor = 1;
};

}  // namespace lockstep::detail
