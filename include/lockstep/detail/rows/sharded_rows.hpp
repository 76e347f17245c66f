// A table whose rows are dealt to the ranks, so that it may outgrow one device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/rows/row_exchange.hpp"
#include "lockstep/detail/rows/row_resizer.hpp"

namespace lockstep::detail {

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

/// All that a `sharded_table` does, once for each device. sparse.hpp gives the contract of each call.
template <class Device>
class sharded_rows {
 public:
  using stream_type = typename Device::stream_type;

  sharded_rows(const std::shared_ptr<device_comm<Device>>& comm, std::string name, std::uint64_t rows,
               std::size_t width, dtype type)
      : exchange_(comm, purpose::sharded_table, std::move(name), rows, width, type, comm->size()) {}

  void lookup(const tensor_view& shard, const tensor_view& indices, const tensor_view& out, stream_type stream,
              call_site site) {
    resizer_.require_moved("lookup");
    exchange_.require_indices(indices);
    require_table_rows("its shard", shard, extent()->local_rows());
    require_table_rows("the output", out, indices.size());
    if (out.read_only()) exchange_.refuse("must write to an output that is const; pass one that is not");
    if (argument_checks::overlap(out, shard) || argument_checks::overlap(out, indices)) {
      exchange_.refuse("got an output that overlaps its shard or the indices; give it memory of its own");
    }
    looked_up_.reset();
    was_resized_ = false;
    exchange_.run(stream, site, [&] {
      route(indices);
      fetch(static_cast<const char*>(shard.data()), indices.size(), out.data());
    });
    looked_up_ = indices.size();
  }

  sparse_rows reduce(const tensor_view& gradients, const weight_data& counts_as, stream_type stream, call_site site) {
    if (!looked_up_ && was_resized_) {
      exchange_.refuse(
          "got gradients, but has had no lookup since its resize; call reduce before resize, or look up again");
    }
    if (!looked_up_) exchange_.refuse("got gradients, but no lookup has said whose they are; call lookup first");
    exchange_.require_rows("gradients", gradients, *looked_up_);
    exchange_.require_weight(counts_as);
    sparse_rows result;
    exchange_.run(stream, site, [&] { result = deliver(gradients, counts_as); });
    return result;
  }

  const resize_plan& resize(const tensor_view& copies, std::uint64_t appended, stream_type stream, call_site site) {
    const resize_plan& plan = resizer_.resize(copies, appended, stream, site);
    looked_up_.reset();
    was_resized_ = true;
    return plan;
  }

  void move_rows(const tensor_view& from, const tensor_view& to, bool zeroes_clones, stream_type stream,
                 call_site site) {
    resizer_.move(from, to, zeroes_clones, stream, site);
  }

  std::optional<std::uint64_t> old_row(std::size_t local) const { return resizer_.old_row(local); }
  std::optional<std::uint64_t> new_row(std::uint64_t old) const { return resizer_.new_row(old); }
  const std::shared_ptr<table_extent>& extent() const noexcept { return exchange_.extent(); }
  bool stop_requested() const noexcept { return exchange_.stop_requested(); }
  device_comm<Device>& comm() const noexcept { return exchange_.comm(); }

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
    exchange_.comm().all_to_all(exchange_.context(), {outgoing, wanted_.back(), dtype::u64}, partition(wanted_),
                                {keys_, served_.back(), dtype::u64}, partition(served_));
  }

  void fetch(const char* shard, std::size_t count, void* out) {
    const std::size_t row_bytes = exchange_.width() * size_of(exchange_.type());
    char* served = owner_rows_.fit(exchange_.device(), served_.back() * row_bytes);
    char* arrived = visiting_rows_.fit(exchange_.device(), wanted_.back() * row_bytes);
    exchange_.engine().gather(requested_rows{shard, keys_, first_key(), row_bytes}, served_.back(), row_bytes, served);
    swap_rows(served, served_, arrived, wanted_, exchange_.type());
    const requested_rows own{shard, mine_.keys, first_key(), row_bytes};
    exchange_.engine().gather(looked_up_rows{own, arrived, mine_.group_of, own_begin_, own_count_}, count, row_bytes,
                              out);
  }

  sparse_rows deliver(const tensor_view& gradients, const weight_data& counts_as) {
    exchange_.comm().record().note_sharded_table();
    auto& device = exchange_.device();
    const std::size_t row_bytes = exchange_.sum_row_bytes();
    row_merge merge = exchange_.weighted_merge(mine_, gradients, counts_as);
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
    const row_groups all = exchange_.regroup(keys_, served_.back() + own_count_, first_key());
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
    const partition out_parts = exchange_.in_elements(sent, sent_elements_);
    const partition in_parts = exchange_.in_elements(received, received_elements_);
    exchange_.comm().all_to_all(exchange_.context(), {out, out_parts.total(), type}, out_parts,
                                {in, in_parts.total(), type}, in_parts);
  }

  row_exchange<Device> exchange_;
  row_resizer<Device> resizer_{exchange_};
  bool was_resized_ = false;  // since the last lookup

  // The route of the last lookup, which gradients take in reverse.
  std::optional<std::size_t> looked_up_;
  row_groups mine_;
  std::size_t own_begin_ = 0;
  std::size_t own_count_ = 0;
  std::vector<std::size_t> wanted_;  // offsets, by owner, of the rows that this rank wants of others
  std::vector<std::size_t> served_;  // offsets, by rank, of the rows that others want of this one
  std::uint64_t* keys_ = nullptr;

  std::vector<std::size_t> sent_elements_;
  std::vector<std::size_t> received_elements_;
  growing_buffer<Device> key_memory_;
  growing_buffer<Device> owner_rows_;
  growing_buffer<Device> visiting_rows_;
  growing_buffer<Device> merged_;
};

}  // namespace lockstep::detail
