// Checks a data_parallel's options, and works out what follows from them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/engine/bucket_plan.hpp"
#include "lockstep/step.hpp"

namespace lockstep::detail {

/// Small buckets cost the host almost nothing and overlap more finely; NCCL needs large ones for its bandwidth.
inline std::size_t bucket_bytes_for(const data_parallel_options& options, memory_kind memory) noexcept {
  if (options.bucket_bytes != 0) return options.bucket_bytes;
  return (memory == memory_kind::host ? std::size_t{4} : std::size_t{25}) << 20U;
}

LOCKSTEP_DETAIL_COLD inline void require_valid(const data_parallel_options& options, global_rank rank, int ranks) {
  const dtype wire = options.wire_type.value_or(dtype::f32);
  if (wire != dtype::f32 && !is_half(wire) && wire != dtype::i8)
    throw error(error_kind::usage, rank, concat("wire_type is ", name_of(wire), "; choose fp32, fp16, bf16 or int8"));
  const std::size_t leaves = options.leaves;
  if (leaves == 0) return;
  if ((leaves & (leaves - 1)) != 0 || leaves > 4096) {
    throw error(error_kind::usage, rank,
                concat("reproducible mode got ", leaves, " leaves; choose a power of two up to 4096"));
  }
  if (leaves < static_cast<std::size_t>(ranks)) {
    throw error(
        error_kind::usage, rank,
        concat("reproducible mode has ", leaves, " leaves for ", ranks, " ranks; use more leaves, or fewer ranks"));
  }
  if (wire != dtype::f32) {
    throw error(error_kind::usage, rank, "reproducible mode moves its sums in full precision; leave wire_type out");
  }
}

/// Every parameter once: those of `options.order`, then the rest in reverse.
LOCKSTEP_DETAIL_COLD inline std::vector<std::size_t> ready_order(const data_parallel_options& options,
                                                                 std::size_t parameters, global_rank rank) {
  std::vector<std::size_t> order;
  std::vector<char> listed(parameters);
  const auto list = [&](std::size_t index) {
    if (listed[index] == 0) order.push_back(index);
    listed[index] = 1;
  };
  for (const slot each : options.order) {
    if (each.index() >= parameters) {
      throw error(error_kind::usage, rank,
                  concat("`order` names slot ", each.index(), " of ", parameters, "; use slots from `add`"));
    }
    list(each.index());
  }
  for (const std::size_t index : reverse_order(parameters)) list(index);
  return order;
}

/// Lines like those of `describe_model`.
LOCKSTEP_DETAIL_COLD inline std::string describe_options(const data_parallel_options& options,
                                                         const std::vector<std::size_t>& order) {
  std::uint64_t order_hash = 0;
  for (const std::size_t index : order) order_hash = fold(order_hash, index);
  return concat("bucket_bytes ", options.bucket_bytes, '\0', "an `order` with hash ", order_hash, '\0', "wire_type ",
                options.wire_type ? name_of(*options.wire_type) : "left out", '\0', "shard_optimizer ",
                options.shard_optimizer ? "on" : "off", '\0', "leaves ", options.leaves, '\0', "replica_check ",
                options.replica_check == on_drift::ignore ? "off" : "on", '\0');
}

}  // namespace lockstep::detail
