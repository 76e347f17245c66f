// What identifies a call between ranks, so that ranks can check that they make the same one.
#pragma once

#include <cstdint>
#include <string>

#include "lockstep/detail/base/call_site.hpp"
#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/base/layout.hpp"
#include "lockstep/detail/base/text.hpp"
#include "lockstep/dtype.hpp"

namespace lockstep::detail {

enum class operation : std::uint8_t {
  // With a tensor.
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
  send,
  receive,
  // Without.
  barrier,
  replay,
  // Exchanges of small data, over the control connections.
  connect,
  split,
  check,
  exchange,
};

/// A tag's low bits must agree between ranks. Those above hold an `axis_order`.
inline constexpr unsigned tag_bits = 48;
inline constexpr std::uint64_t tag_mask = (std::uint64_t{1} << tag_bits) - 1;
/// In the tag of a step's weights.
inline constexpr std::uint64_t keeps_sum_tag = std::uint64_t{1} << (tag_bits - 1);

/// The low bits of a tag that is about a unit hold its number in the group. The rest is 0, unless the call
/// fetches another unit ahead.
inline constexpr unsigned unit_bits = 24;

/// Plain data, without padding, that travels between ranks as it is.
struct call_signature {
  std::uint64_t sequence = 0;  ///< From 1, over a group's collectives. 0 for send and receive.
  std::uint64_t count = 0;     ///< Elements; 0 where ranks may differ.
  std::uint64_t tag = 0;       ///< Whatever else must agree: a bucket's index, a hash of uneven counts.
  std::int32_t root = -1;      ///< The root, or the peer of a send or receive, as a rank of the job.
  operation kind = operation::barrier;
  purpose reason = purpose::user;
  reduce_op op = reduce_op::sum;
  dtype type = dtype::u8;

  constexpr std::uint64_t plain_tag() const noexcept { return tag & tag_mask; }
  constexpr bool is_about_unit() const noexcept { return reason >= purpose::unit_forward; }
  constexpr std::size_t unit() const noexcept { return tag % (std::uint64_t{1} << unit_bits); }
  constexpr axis_order order() const noexcept { return static_cast<axis_order>(tag >> tag_bits); }

  /// Whether the two calls match. It is not transitive, since a flat tensor matches any layout.
  friend bool operator==(const call_signature& a, const call_signature& b) noexcept {
    return a.sequence == b.sequence && a.count == b.count && a.plain_tag() == b.plain_tag() && a.root == b.root &&
           a.kind == b.kind && a.reason == b.reason && a.op == b.op && a.type == b.type &&
           orders_agree(a.order(), b.order());
  }
  friend bool operator!=(const call_signature& a, const call_signature& b) noexcept { return !(a == b); }
};

struct call {
  call_signature signature;
  call_site site;
  /// Sums to 0 over the ranks exactly when the counts of an uneven all-to-all agree in pairs.
  std::uint64_t balance = 0;
  int root = -1;  ///< The root or the peer, as an index in the group.
  const char* unit_name = nullptr;
};

/// What a caller knows of a call beyond its arguments.
struct call_context {
  constexpr call_context() noexcept = default;
  constexpr call_context(purpose why, call_site where, std::uint64_t agreed = 0, axis_order order = any_order) noexcept
      : reason(why), site(where), tag((agreed & tag_mask) | std::uint64_t{order} << tag_bits) {}

  constexpr call_context with_tag(std::uint64_t agreed) const noexcept {
    return {reason, site, agreed, static_cast<axis_order>(tag >> tag_bits)};
  }
  constexpr call_context with_order(axis_order order) const noexcept { return {reason, site, tag, order}; }

  purpose reason = purpose::user;
  call_site site;
  std::uint64_t tag = 0;
};

constexpr bool has_tensor(operation kind) noexcept { return kind < operation::barrier; }

constexpr bool is_collective(operation kind) noexcept { return kind != operation::send && kind != operation::receive; }

/// Messages number the collectives that the program can count, so they skip the library's own exchanges.
constexpr bool is_numbered(operation kind) noexcept {
  return is_collective(kind) && (kind < operation::connect || kind == operation::split);
}

constexpr bool reduces(operation kind) noexcept {
  return kind == operation::all_reduce || kind == operation::reduce || kind == operation::reduce_scatter;
}

/// It leaves out the order of axes, which need not be equal to agree.
constexpr std::uint64_t fold_signature(std::uint64_t hash, const call_signature& s) noexcept {
  const std::uint64_t kinds = std::uint64_t{static_cast<std::uint32_t>(s.root)} << 32U |
                              static_cast<std::uint64_t>(s.kind) << 24U | static_cast<std::uint64_t>(s.reason) << 16U |
                              static_cast<std::uint64_t>(s.op) << 8U | static_cast<std::uint64_t>(s.type);
  return mix(hash ^ (mix(kinds) + mix(s.count + 1) * 3 + mix(s.plain_tag() + 2) * 5));
}

constexpr const char* name_of(reduce_op op) noexcept {
  switch (op) {
    case reduce_op::sum: return "sum";
    case reduce_op::mean: return "mean";
    case reduce_op::min: return "min";
    case reduce_op::max: return "max";
  }
  return "an unknown reduction";
}

constexpr const char* name_of(operation kind) noexcept {
  switch (kind) {
    case operation::barrier: return "barrier";
    case operation::all_reduce: return "all_reduce";
    case operation::reduce: return "reduce";
    case operation::broadcast: return "broadcast";
    case operation::all_gather: return "all_gather";
    case operation::gather: return "gather";
    case operation::scatter: return "scatter";
    case operation::reduce_scatter: return "reduce_scatter";
    case operation::all_to_all: return "all_to_all";
    case operation::send: return "send";
    case operation::receive: return "receive";
    case operation::replay: return "replay";
    case operation::connect: return "the set-up of a communicator";
    case operation::split: return "split";
    case operation::check: return "check()";
    case operation::exchange: return "an exchange";
  }
  return "an unknown call";
}

constexpr const char* name_of(purpose reason) noexcept {
  switch (reason) {
    case purpose::user: return "the program";
    case purpose::set_up: return "set-up";
    case purpose::step_begin: return "the start of a step";
    case purpose::bucket: return "gradient bucket";
    case purpose::step_finish: return "the end of a step";
    case purpose::replica_check: return "the replica check";
    case purpose::gradient_norm: return "the gradient norm";
    case purpose::sharded_weights: return "the weights of bucket";
    case purpose::buffers: return "buffers";
    case purpose::metrics: return "metrics";
    case purpose::batch_norm: return "batch-norm statistics";
    case purpose::sparse_rows: return "sparse rows";
    case purpose::sharded_table: return "a sharded table";
    case purpose::checkpoint: return "a checkpoint";
    case purpose::report: return "the report";
    case purpose::pipeline: return "a pipeline";
    case purpose::step_totals: return "the end of a step's last micro-batch";
    case purpose::remote_calls: return "a remote::service";
    case purpose::remote_step: return "a remote::optimizer";
    case purpose::remote_shutdown: return "the shutdown of a remote::service";
    case purpose::unit_forward: return "the forward pass of unit";
    case purpose::unit_backward: return "the backward pass of unit";
    case purpose::unit_gradients: return "the gradients of unit";
  }
  return "an unknown purpose";
}

/// "all_reduce(sum, 8 x fp32) for gradient bucket 2".
LOCKSTEP_DETAIL_COLD inline std::string describe(const call_signature& s, const char* unit_name = nullptr) {
  std::string text = name_of(s.kind);
  if (has_tensor(s.kind)) {
    text += reduces(s.kind) ? concat("(", name_of(s.op), ", ") : "(";
    if (s.count != 0 || s.kind != operation::all_to_all) text += concat(s.count, " x ");
    text += lockstep::name_of(s.type);
    if (s.root >= 0) text += concat(is_collective(s.kind) ? ", root " : ", peer ", s.root);
    if (s.order() > row_major) text += concat(", in permuted layout ", s.order() - row_major);
    if (s.order() == row_major && s.reason == purpose::user) text += ", row-major";
    text += ")";
  }
  const bool fetches_ahead = s.is_about_unit() && s.plain_tag() != s.unit();
  if (s.reason != purpose::user) text += concat(fetches_ahead ? " for the next unit, in " : " for ", name_of(s.reason));
  if (s.is_about_unit()) return unit_name != nullptr ? concat(text, " '", unit_name, "'") : concat(text, " ", s.unit());
  const std::uint64_t tag = s.plain_tag();
  if (s.reason == purpose::bucket || s.reason == purpose::sharded_weights) return concat(text, " ", tag);
  if (s.kind == operation::replay) return tag == 0 ? text : concat(text, " of graph ", tag % 1000000);
  if (s.reason != purpose::step_begin && s.reason != purpose::step_totals)
    return tag == 0 ? text : concat(text, " [layout ", tag % 1000000, "]");
  if (const std::uint64_t model = tag & ~keeps_sum_tag; model != 0) text += concat(" of model ", model + 1);
  return (tag & keeps_sum_tag) != 0 ? text + " with keep_sum()" : text;
}

/// The same, with "at train.cpp:42".
LOCKSTEP_DETAIL_COLD inline std::string describe(const call& made) {
  const std::string text = describe(made.signature, made.unit_name);
  return made.site.line == 0 ? text : concat(text, " at ", made.site.file, ":", made.site.line);
}

/// What to do about two calls that do not match.
constexpr const char* remedy_for(const call_signature& a, const call_signature& b) noexcept {
  const bool is_saving = a.reason == purpose::checkpoint || b.reason == purpose::checkpoint;
  if (is_saving || (!a.is_about_unit() && !b.is_about_unit()))
    return "every rank must make the same collectives in the same order";
  return "every rank must gather, release and reduce the same units, in as many passes and micro-batches, also in "
         "validation and "
         "when it has no samples";
}

}  // namespace lockstep::detail
