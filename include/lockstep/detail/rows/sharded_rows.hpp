// A table whose rows are dealt to the ranks, so that it may outgrow one device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/rows/row_exchange.hpp"

namespace lockstep {
namespace detail {

/// The rows of this rank's shard that others asked for.
struct requested_rows {
  const char* shard;
  const std::uint64_t* keys;
  std::uint64_t first_key;
  std::size_t row_bytes;

  std::uintptr_t address_bits() const noexcept { return reinterpret_cast<std::uintptr_t>(shard); }
  LOCKSTEP_DETAIL_HOST_DEVICE const char* operator()(std::size_t i) const noexcept {
    return shard + (keys[i] - first_key) * row_bytes;
  }
};

/// The row for each of the caller's indices: straight from the shard, or from those that arrived.
struct looked_up_rows {
  requested_rows own;
  const char* arrived;
  const std::uint32_t* group_of;
  std::size_t own_begin;
  std::size_t own_count;

  std::uintptr_t address_bits() const noexcept {
    return own.address_bits() | reinterpret_cast<std::uintptr_t>(arrived);
  }
  LOCKSTEP_DETAIL_HOST_DEVICE const char* operator()(std::size_t i) const noexcept {
    // Selects, not branches: whose row comes next is a coin toss.
    const std::size_t group = group_of[i];
    const std::size_t is_own = group - own_begin < own_count ? SIZE_MAX : 0;
    const std::size_t arrival = group - (group > own_begin ? own_count : 0);
    const std::size_t row = ((own.keys[group] - own.first_key) & is_own) | (arrival & ~is_own);
    return (is_own != 0 ? own.shard : arrived) + row * own.row_bytes;
  }
};

}  // namespace detail

/// Rank r owns rows r, r + W, r + 2W and so on, which keeps the load even when rows are sorted by frequency.
/// The caller keeps those rows, packed, with their optimizer state beside them; this object routes lookups to the
/// owners and gradients back. Its own memory follows the rows touched. On a GPU, include <lockstep/cuda/rows.cuh>.
template <class Transport>
class sharded_table {
  using exchange = detail::row_exchange<Transport>;
  using tensor = const detail::any_tensor&;

 public:
  /// `rows` is of the whole table. It does not communicate; the first `lookup` checks that ranks agree.
  sharded_table(const communicator<Transport>& world, std::string name, std::uint64_t rows, std::size_t width,
                dtype type = dtype::f32)
      : exchange_(world, detail::purpose::sharded_table, std::move(name), rows, width, type, world.size()) {}

  /// How many rows this rank owns, which may be none.
  std::size_t local_rows() const noexcept {
    return (exchange_.rows() + exchange_.ranks() - 1 - exchange_.rank()) / exchange_.ranks();
  }
  /// Which row of the table is this rank's row `local`.
  std::uint64_t global_row(std::size_t local) const noexcept { return local * exchange_.ranks() + exchange_.rank(); }

  /// Fills `out` with the table's row for each of `indices`, which may repeat. `shard` is this rank's `local_rows()`
  /// rows. All three are borrowed. Every rank must call it, with indices or without. It waits for a GPU to count the
  /// rows. An index out of range makes every rank throw, and the job may go on.
  void lookup(tensor shard, tensor indices, tensor out, const typename exchange::options& call = {}) {
    exchange_.require_indices(indices);
    require_table_rows("its shard", shard, local_rows());
    require_table_rows("the output", out, indices.size());
    if (out.read_only()) exchange_.refuse("must write to an output that is const; pass one that is not");
    looked_up_.reset();
    exchange_.run(call, [&] {
      route(indices);
      fetch(static_cast<const char*>(shard.data()), indices.size(), out.data());
    });
    looked_up_ = indices.size();
  }

  /// Sends the owners `gradients`, one row for each index of the last `lookup`, and returns the merged gradients of
  /// this rank's own rows, indexed as in its shard. Every rank must call it. It waits for a GPU to count the rows.
  sparse_rows reduce(tensor gradients, const weight& counts_as, const typename exchange::options& call = {}) {
    if (!looked_up_) exchange_.refuse("got gradients, but no lookup has said whose they are; call lookup first");
    exchange_.require_rows("gradients", gradients, *looked_up_);
    exchange_.require_weight(counts_as);
    sparse_rows result;
    exchange_.run(call, [&] { result = deliver(gradients, counts_as); });
    return result;
  }

 private:
  void require_table_rows(const char* role, const tensor_view& view, std::size_t count) const {
    exchange_.require_rows(role, view, count);
    if (count == 0 || view.type() == exchange_.type()) return;
    exchange_.refuse("holds ", name_of(exchange_.type()), ", but got ", name_of(view.type()), " as ", role);
  }

  std::uint64_t first_key() const noexcept { return exchange_.rank() * exchange_.rows_per_way(); }

  /// Tells each owner which of its rows this rank wants. A rank's own rows never pass through the transport.
  void route(const tensor_view& indices) {
    auto& device = exchange_.device();
    const std::size_t me = exchange_.rank();
    mine_ = exchange_.announce(indices);
    wanted_.assign(1, 0);
    served_.assign(1, 0);
    for (std::size_t peer = 0; peer < exchange_.ranks(); ++peer) {
      wanted_.push_back(wanted_.back() + (peer == me ? 0 : exchange_.rows_to(peer)));
      served_.push_back(served_.back() + (peer == me ? 0 : exchange_.rows_from(peer)));
    }
    own_begin_ = wanted_[me];
    own_count_ = exchange_.rows_to(me);
    if (exchange_.ranks() == 1) return;

    // Keys: those that others want, then this rank's own, then those that it wants of others.
    keys_ = key_memory_.template fit<std::uint64_t>(device, served_.back() + own_count_ + wanted_.back());
    std::uint64_t* outgoing = keys_ + served_.back() + own_count_;
    const auto copy = [&](std::uint64_t* to, std::size_t first, std::size_t count) {
      if (count != 0) device.copy(to, mine_.keys + first, count * sizeof *to);
    };
    copy(keys_ + served_.back(), own_begin_, own_count_);
    copy(outgoing, 0, own_begin_);
    copy(outgoing + own_begin_, own_begin_ + own_count_, wanted_.back() - own_begin_);
    exchange_.link().all_to_all(exchange_.context(), {outgoing, wanted_.back(), dtype::u64}, detail::partition(wanted_),
                                {keys_, served_.back(), dtype::u64}, detail::partition(served_));
  }

  void fetch(const char* shard, std::size_t count, void* out) {
    const std::size_t row_bytes = exchange_.width() * size_of(exchange_.type());
    char* served = owner_rows_.fit(exchange_.device(), served_.back() * row_bytes);
    char* arrived = visiting_rows_.fit(exchange_.device(), wanted_.back() * row_bytes);
    exchange_.engine().gather(detail::requested_rows{shard, keys_, first_key(), row_bytes}, served_.back(), row_bytes,
                              served);
    swap_rows(served, served_, arrived, wanted_, exchange_.type());
    const detail::requested_rows own{shard, mine_.keys, first_key(), row_bytes};
    exchange_.engine().gather(detail::looked_up_rows{own, arrived, mine_.group_of, own_begin_, own_count_}, count,
                              row_bytes, out);
  }

  sparse_rows deliver(const tensor_view& gradients, const weight& counts_as) {
    detail::rank_facts& reported = detail::state_of(exchange_.link().job()).training.numbers;
    reported.shards_optimizer |= !reported.has_replica;
    auto& device = exchange_.device();
    const std::size_t row_bytes = exchange_.sum_row_bytes();
    detail::row_merge merge = exchange_.weighted_merge(mine_, gradients, counts_as);
    const auto merge_into = [&](void* out, std::size_t first, std::size_t count) {
      merge.out = out;
      merge.first = first;
      merge.count = count;
      exchange_.engine().merge(merge);
    };
    if (exchange_.ranks() == 1) {
      merge_into(merged_.fit(device, own_count_ * row_bytes), 0, own_count_);
      return exchange_.result(mine_, own_count_, merge.out, 0);
    }

    char* outgoing = visiting_rows_.fit(device, wanted_.back() * row_bytes);
    char* incoming = owner_rows_.fit(device, served_.back() * row_bytes);
    merge_into(outgoing, 0, own_begin_);
    merge_into(outgoing + own_begin_ * row_bytes, own_begin_ + own_count_, wanted_.back() - own_begin_);
    swap_rows(outgoing, wanted_, incoming, served_, merge.sum_type);

    // This rank's own gradients go straight to their places in the result, and the others' are added there.
    const detail::row_groups all = exchange_.regroup(keys_, served_.back() + own_count_, first_key());
    const std::size_t count = exchange_.count_of(all);
    char* merged = merged_.fit(device, count * row_bytes);
    merge.places = all.group_of + served_.back();
    merge_into(merged, own_begin_, own_count_);
    exchange_.engine().merge({all, 0, count, merge.width, incoming, merge.sum_type, nullptr, merged, merge.sum_type,
                              nullptr, static_cast<std::uint32_t>(served_.back())});
    return exchange_.result(all, count, merged, served_.back());
  }

  void swap_rows(void* out, const std::vector<std::size_t>& sent, void* in, const std::vector<std::size_t>& received,
                 dtype type) {
    if (exchange_.ranks() == 1) return;
    const detail::partition out_parts = exchange_.in_elements(sent, sent_elements_);
    const detail::partition in_parts = exchange_.in_elements(received, received_elements_);
    exchange_.link().all_to_all(exchange_.context(), {out, out_parts.total(), type}, out_parts,
                                {in, in_parts.total(), type}, in_parts);
  }

  exchange exchange_;

  // The route of the last lookup, which gradients take in reverse.
  std::optional<std::size_t> looked_up_;
  detail::row_groups mine_;
  std::size_t own_begin_ = 0;
  std::size_t own_count_ = 0;
  std::vector<std::size_t> wanted_;  // offsets, by owner, of the rows that this rank wants of others
  std::vector<std::size_t> served_;  // offsets, by rank, of the rows that others want of this one
  std::uint64_t* keys_ = nullptr;

  std::vector<std::size_t> sent_elements_;
  std::vector<std::size_t> received_elements_;
  detail::growing_memory<typename exchange::device_type> key_memory_;
  detail::growing_memory<typename exchange::device_type> owner_rows_;
  detail::growing_memory<typename exchange::device_type> visiting_rows_;
  detail::growing_memory<typename exchange::device_type> merged_;
};

}  // namespace lockstep
