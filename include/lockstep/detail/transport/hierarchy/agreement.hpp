// Opens every collective between hosts: no data moves until all members are known to be making this very call. A small
// all-reduce travels with the check, so that it costs no further round trip.
//
// Each host's first member merges what its host says, and those members gather each other's in log2(hosts) steps.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/detail/transport/hierarchy/host_map.hpp"
#include "lockstep/detail/transport/hierarchy/precision.hpp"
#include "lockstep/detail/transport/network/network.hpp"
#include "lockstep/detail/transport/network/polling.hpp"
#include "lockstep/detail/transport/shm/rounds.hpp"

namespace lockstep::detail {

/// It uses one tag, and batches 0 and 1.
class call_agreement {
 public:
  call_agreement(const group& members, const host_map& hosts, shm::rounds& local, network& wire, message_tag tag)
      : group_(members), hosts_(hosts), local_(local), network_(wire), tag_(tag), claims_(hosts.hosts()) {}

  /// Whether `all_reduce` can take this call.
  bool can_carry(const call& made) const noexcept {
    const std::size_t bytes = made.signature.count * size_of(precision_of(made).partial);
    return bytes <= largest_rider_bytes && bytes * hosts_.hosts() <= largest_table_bytes;
  }

  /// Returns once every member has made the call, and throws if one has made another.
  void open(const call& made) { run(made, {nullptr, 0, dtype::u8}); }

  /// Does that too.
  void all_reduce(const call& made, slice inout) { run(made, inout); }

 private:
  static constexpr std::size_t largest_rider_bytes = std::size_t{8} << 10U;
  static constexpr std::size_t largest_table_bytes = std::size_t{64} << 10U;
  static constexpr std::size_t rider_offset = 64;

  /// What some members say of their call. Plain data.
  struct claim {
    std::uint64_t hash = 0;
    std::uint64_t balance = 0;
    std::uint32_t order = any_order;
    std::uint32_t is_disputed = 0;

    bool fits(const claim& other) const noexcept {
      return hash == other.hash && is_disputed == 0 && other.is_disputed == 0 &&
             orders_agree(static_cast<axis_order>(order), static_cast<axis_order>(other.order));
    }

    void merge(const claim& other) noexcept {
      is_disputed = fits(other) ? 0 : 1;
      balance += other.balance;
      if (order == any_order) order = other.order;
    }
  };

  reduction_precision precision_of(const call& made) const noexcept { return {made.signature, group_.size()}; }

  void run(const call& made, const slice& rider) {
    const reduction_precision precision = precision_of(made);
    const call_signature& own = made.signature;
    const auto rider_in = [&](const std::byte* box, dtype type) {
      return slice{const_cast<std::byte*>(box) + rider_offset, rider.count, type};
    };
    store_unaligned(local_.outbox(), claim{fold_signature(own.sequence, own), made.balance, own.order(), 0});
    convert_elements({rider, rider_in(local_.outbox(), precision.partial), precision.factor});
    local_.next();
    if (local_.rank() == 0) {
      const slice row{nullptr, rider.count, precision.partial};
      merge_host(row, precision);
      if (!gather_hosts(row.bytes())) raise_mismatch(made);
      // Every host adds the rows in the same order, and so gets the same bits.
      sources_.clear();
      for (std::size_t host = 0; host < hosts_.hosts(); ++host)
        sources_.push_back({rows_.data() + (host + hosts_.hosts() - hosts_.own_host()) % hosts_.hosts() * row.bytes()});
      const slice total = rider_in(local_.outbox(), precision.partial);
      reduce_elements(sources_, {&total.data, 1}, total.count, total.type, precision.op);
      precision.finish(total);
    }
    local_.next();
    convert_elements({rider_in(local_.inbox(0), precision.partial), rider});
  }

  void merge_host(const slice& row, const reduction_precision& precision) {
    claims_[0] = load_unaligned<claim>(local_.inbox(0));
    sources_.clear();
    for (int peer = 0; peer < local_.size(); ++peer) {
      if (peer != 0) claims_[0].merge(load_unaligned<claim>(local_.inbox(peer)));
      sources_.push_back({local_.inbox(peer) + rider_offset});
    }
    if (rows_.size() < row.bytes() * hosts_.hosts()) rows_.resize(row.bytes() * hosts_.hosts());
    void* const target = rows_.data();
    reduce_elements(sources_, {&target, 1}, row.count, row.type, precision.op);
  }

  /// Entry i of both tables is for the host i ahead. Each step doubles the entries. Returns whether all agree.
  bool gather_hosts(std::size_t row_bytes) {
    const auto finish = [&] { poll_until(group_, [&] { return network_.test(0); }); };
    claim all = claims_[0];
    for (std::size_t known = 1; known < hosts_.hosts() && all.is_disputed == 0; known *= 2) {
      const std::size_t entries = std::min(known, hosts_.hosts() - known);
      const int to = hosts_.behind(known)[0];
      const int from = hosts_.ahead(known)[0];
      network_.post_receive(0, &claims_[known], entries * sizeof(claim), from, tag_);
      network_.post_send(1, claims_.data(), entries * sizeof(claim), to, tag_);
      network_.post_send(1, rows_.data(), entries * row_bytes, to, tag_);
      finish();
      for (std::size_t entry = known; entry < known + entries; ++entry) all.merge(claims_[entry]);
      if (all.is_disputed != 0) break;
      // Only now is the size of the rows known to be the same there.
      network_.post_receive(1, rows_.data() + known * row_bytes, entries * row_bytes, from, tag_);
      poll_until(group_, [&] { return network_.test(1); });
    }
    return all.is_disputed == 0 && all.balance == 0;
  }

  [[noreturn]] LOCKSTEP_DETAIL_COLD void raise_mismatch(const call& made) const {
    raise_unless_diagnosed(group_.monitor(), error(error_kind::mismatch, concat("ranks made different calls: rank ",
                                                                                group_.job_rank().value(), " called ",
                                                                                describe(made), group_.suffix())));
  }

  const group& group_;
  const host_map& hosts_;
  shm::rounds& local_;
  network& network_;
  message_tag tag_;
  std::vector<claim> claims_;
  std::vector<std::byte> rows_;
  std::vector<reduce_source> sources_;
};

}  // namespace lockstep::detail
