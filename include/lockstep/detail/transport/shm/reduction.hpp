// Reduces and gathers over shared memory. Each rank owns a range of the elements: it reduces that
// range from all ranks, and hands the result to all. Either half can be left out, which gives
// all-reduce, reduce-scatter, reduce, all-gather and broadcast from one algorithm.
//
// Where every rank's memory is reachable (the shared heap, or ranks that are threads), the owner
// works on it directly, in one pass. Otherwise the data goes through small staging slots.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "lockstep/detail/device/host/reduce.hpp"
#include "lockstep/detail/transport/shm/heap.hpp"
#include "lockstep/detail/transport/shm/rounds.hpp"

namespace lockstep::detail::shm {

struct reduction_request {
  slice_list data;                  ///< Of the call's dtype, and cut at the same places on every rank.
  std::optional<partition> owners;  ///< Even shares if absent.
  bool reduces = true;
  bool gathers = true;
  double scale = 1;            ///< This rank's weight in a floating sum.
  void* own_result = nullptr;  ///< Where the owned range goes, if not back to `data`.
  bool check = false;          ///< Whether to look for non-finite results.
};

class reduction {
 public:
  /// `memory` is null when ranks are threads, where every address is reachable.
  reduction(rounds& peers, heap* memory)
      : rounds_(peers),
        heap_(memory),
        me_(static_cast<std::size_t>(peers.rank())),
        size_(static_cast<std::size_t>(peers.size())),
        sources_(size_),
        targets_(size_),
        even_offsets_(size_ + 1) {}

  /// Returns whether any result is non-finite: the same on all ranks if it gathers, else of the owned range.
  bool run(const call& made, const reduction_request& request) {
    prepare(made, request);
    const std::uint64_t reach = publish_reach();
    if (reach == unreachable) stage_piece(0);
    try {
      rounds_.open(made, reach, request.scale);
      std::size_t reachable = 0;
      for (std::size_t peer = 0; peer < size_; ++peer) {
        sources_[peer] = {nullptr, mail(peer).scale, peer != me_};
        reachable += mail(peer).note != unreachable ? 1U : 0U;
      }
      if (reachable == size_) return run_directly();
      if (reachable != 0) {
        stage_piece(0);
        rounds_.next();
      }
      return is_one_shot() ? reduce_piece(0, false) : run_staged();
    } catch (...) {
      if (heap_ == nullptr) outwait_visitors();
      throw;
    }
  }

 private:
  // What a mailbox's note says in the first round; anything else is the location of a single slice.
  static constexpr std::uint64_t unreachable = 0;
  static constexpr std::uint64_t table_in_outbox = 1;

  // Below these sizes, the one round of staging beats the two rounds of the alternatives.
  static constexpr std::size_t smallest_direct_bytes = 1024;
  static constexpr std::size_t largest_one_shot_bytes = 1024;
  // Two ranks pass as many bytes between them either way.
  static constexpr std::size_t largest_one_shot_bytes_of_two = 32 * 1024;
  // From this size on, a rank's own data is taken to have left its core's cache.
  static constexpr std::size_t smallest_cold_bytes = 2 * 1024 * 1024;

  void prepare(const call& made, const reduction_request& request) {
    request_ = &request;
    op_ = made.signature.op;
    type_ = made.signature.type;
    width_ = size_of(type_);
    ends_.clear();
    count_ = 0;
    for (const slice& each : request.data) ends_.push_back(count_ += each.count);
    if (!request.owners) {
      // Shares are whole cache lines, so that two owners never write to one.
      const std::size_t share = round_up<std::size_t>(divide_rounding_up(count_, size_), 64);
      for (std::size_t rank = 0; rank <= size_; ++rank) even_offsets_[rank] = std::min(count_, rank * share);
    }
  }

  const letter& mail(std::size_t peer) const noexcept { return rounds_.mail(static_cast<int>(peer)); }
  const std::byte* inbox(std::size_t peer) const noexcept { return rounds_.inbox(static_cast<int>(peer)); }
  bool is_cold() const noexcept { return count_ * width_ >= smallest_cold_bytes; }
  partition owners() const noexcept { return request_->owners.value_or(partition(even_offsets_)); }
  std::size_t begin_of(std::size_t rank) const noexcept { return owners().begin(static_cast<int>(rank)); }
  std::size_t end_of(std::size_t rank) const noexcept { return owners().end(static_cast<int>(rank)); }

  /// Calls `visit(slice index, offset in that slice, offset from begin, count)` over [begin, end).
  template <class Visit>
  void for_each_piece(std::size_t begin, std::size_t end, const Visit& visit) const {
    auto index = static_cast<std::size_t>(std::upper_bound(ends_.begin(), ends_.end(), begin) - ends_.begin());
    for (std::size_t at = begin; at < end; ++index) {
      const std::size_t count = std::min(end, ends_[index]) - at;
      if (count != 0) visit(index, at - (ends_[index] - request_->data[index].count), at - begin, count);
      at += count;
    }
  }

  void* result_address(std::size_t index, std::size_t offset, std::size_t place_in_own_range) const noexcept {
    return request_->own_result != nullptr ? advance(request_->own_result, place_in_own_range * width_)
                                           : request_->data[index].at(offset);
  }

  bool reduce_into(std::size_t targets, std::size_t count) const noexcept {
    for (std::size_t peer = 0; peer < size_; ++peer) {
      if (peer != me_) prefetch_start(sources_[peer].data, std::min(count * width_, start_bytes_));
    }
    return reduce_elements(sources_, {targets_.data(), targets}, count, type_, op_, request_->check);
  }

  bool anyone_noted() const noexcept {
    bool noted = false;
    for (std::size_t peer = 0; peer < size_; ++peer) noted |= mail(peer).note != 0;
    return noted;
  }

  // Directly, in the ranks' own memory.

  location locate(const void* data) const noexcept {
    return heap_ != nullptr ? heap_->locate(data) : reinterpret_cast<std::uintptr_t>(data);
  }

  std::uint64_t publish_reach() const noexcept {
    const slice_list data = request_->data;
    if (count_ * width_ < smallest_direct_bytes) return unreachable;
    if (data.size() == 1) return locate(data[0].data);
    if (data.size() * sizeof(location) > segment::outbox_bytes) return unreachable;
    for (std::size_t index = 0; index < data.size(); ++index) {
      const location place = locate(data[index].data);
      if (place == 0 && data[index].count != 0) return unreachable;
      store_unaligned(rounds_.outbox() + index * sizeof place, place);
    }
    return table_in_outbox;
  }

  std::byte* address_at(std::size_t peer, std::size_t index, std::size_t offset) const {
    if (peer == me_) return request_->data[index].at(offset);
    const std::uint64_t note = mail(peer).note;
    const location place =
        note == table_in_outbox ? load_unaligned<location>(inbox(peer) + index * sizeof place) : note;
    std::byte* start = heap_ != nullptr ? heap_->resolve(static_cast<int>(peer), place) : bit_cast<std::byte*>(place);
    return start + offset * width_;
  }

  bool run_directly() {
    // A thread whose call throws may free its tensors, so it first waits for visitors to leave them.
    std::atomic<std::uint32_t>& visiting = rounds_.shared().block(rounds_.rank()).visiting;
    if (heap_ == nullptr) {
      visiting.store(1);
      if (rounds_.shared().header().abandoned.load() != 0) {
        visiting.store(0);
        rounds_.monitor().raise_after_peer(
            error(error_kind::rank_lost, "a rank gave up in the middle of a collective"));
      }
    }
    const bool non_finite = request_->reduces ? reduce_directly() : (gather_directly(), false);
    if (heap_ == nullptr) visiting.store(0, std::memory_order_release);
    rounds_.next(non_finite ? 1 : 0);
    return request_->gathers ? anyone_noted() : non_finite;
  }

  bool reduce_directly() {
    bool non_finite = false;
    for_each_piece(begin_of(me_), end_of(me_),
                   [&](std::size_t index, std::size_t offset, std::size_t place, std::size_t count) {
                     for (std::size_t peer = 0; peer < size_; ++peer)
                       sources_[peer].data = targets_[peer] = address_at(peer, index, offset);
                     if (!request_->gathers) targets_[0] = result_address(index, offset, place);
                     non_finite |= reduce_into(request_->gathers ? size_ : 1, count);
                   });
    return non_finite;
  }

  void gather_directly() const {
    for (std::size_t step = 1; step < size_; ++step) {
      const std::size_t peer = (me_ + step) % size_;
      for_each_piece(begin_of(peer), end_of(peer),
                     [&](std::size_t index, std::size_t offset, std::size_t, std::size_t count) {
                       copy_bytes(request_->data[index].at(offset), address_at(peer, index, offset), count * width_);
                     });
    }
  }

  void outwait_visitors() const noexcept {
    rounds_.shared().header().abandoned.store(1);
    for (int peer = 0; peer < rounds_.size(); ++peer) {
      while (peer != rounds_.rank() && rounds_.shared().block(peer).visiting.load() != 0) ::sched_yield();
    }
  }

  // Through the slots, a piece of each range at a time: one round takes the pieces to their owners,
  // which reduce them where they lie, and the next takes the results back.

  using range = std::pair<std::size_t, std::size_t>;

  /// Every rank reduces all of a small message, in the same order, and so needs no second round.
  bool is_one_shot() const noexcept {
    const std::size_t limit = size_ == 2 ? largest_one_shot_bytes_of_two : largest_one_shot_bytes;
    return request_->reduces && request_->gathers && count_ * width_ * (size_ - 1) <= limit;
  }

  /// What several peers will only read is written once, to the outbox.
  bool uses_outbox() const noexcept { return !request_->reduces && size_ > 2; }
  std::size_t piece_count() const noexcept {
    return (uses_outbox() ? segment::outbox_bytes : rounds_.slot_bytes()) / width_;
  }
  std::byte* slot(std::size_t peer) const noexcept { return rounds_.slot(static_cast<int>(peer)); }

  range piece_of(std::size_t rank, std::size_t piece) const noexcept {
    if (is_one_shot()) return {0, count_};
    const std::size_t begin = std::min(end_of(rank), begin_of(rank) + piece * piece_count());
    return {begin, std::min(end_of(rank), begin + piece_count())};
  }

  void stage(range part, std::byte* to) const noexcept {
    for_each_piece(part.first, part.second,
                   [&](std::size_t index, std::size_t offset, std::size_t place, std::size_t count) {
                     copy_in_cache(to + place * width_, request_->data[index].at(offset), count * width_, is_cold());
                   });
  }

  range sent_to(std::size_t peer, std::size_t piece) const noexcept {
    return piece_of(request_->reduces ? peer : me_, piece);
  }

  void stage_piece(std::size_t piece) const noexcept {
    if (uses_outbox()) return stage(piece_of(me_, piece), rounds_.outbox());
    for (std::size_t peer = 0; peer < size_; ++peer) {
      if (peer != me_) stage(sent_to(peer, piece), slot(peer));
    }
  }

  bool reduce_piece(std::size_t piece, bool sends_back) {
    sources_[me_].cold = is_cold();
    const auto [begin, end] = piece_of(me_, piece);
    const std::size_t done = begin - std::min(begin, begin_of(me_));
    bool non_finite = false;
    for_each_piece(begin, end, [&](std::size_t index, std::size_t offset, std::size_t place, std::size_t count) {
      for (std::size_t peer = 0; peer < size_; ++peer)
        sources_[peer].data = targets_[peer] = slot(peer) + place * width_;
      sources_[me_].data = request_->data[index].at(offset);
      targets_[sends_back ? me_ : 0] = result_address(index, offset, done + place);
      non_finite |= reduce_into(sends_back ? size_ : 1, count);
    });
    return non_finite;
  }

  void collect(range part, const std::byte* from) const noexcept {
    for_each_piece(part.first, part.second,
                   [&](std::size_t index, std::size_t offset, std::size_t place, std::size_t count) {
                     copy_in_cache(request_->data[index].at(offset), from + place * width_, count * width_);
                   });
  }

  /// In one pass over the slot, which lets the reads from memory overlap those from the peer's cache.
  void collect_and_stage(range arrived, range leaving, std::byte* through) const noexcept {
    const std::size_t common = std::min(arrived.second - arrived.first, leaving.second - leaving.first);
    for_each_piece(arrived.first, arrived.first + common,
                   [&](std::size_t index, std::size_t offset, std::size_t place, std::size_t count) {
                     std::byte* const to = request_->data[index].at(offset);
                     for_each_piece(leaving.first + place, leaving.first + place + count,
                                    [&](std::size_t refill, std::size_t first, std::size_t done, std::size_t length) {
                                      copy_and_refill(to + done * width_, through + (place + done) * width_,
                                                      request_->data[refill].at(first), length * width_, is_cold());
                                    });
                   });
    collect({arrived.first + common, arrived.second}, through + common * width_);
    stage({leaving.first + common, leaving.second}, through + common * width_);
  }

  /// Takes the results of a piece, if any come, and stages the next. The piece after the last is empty.
  void move_on_from(std::size_t piece) const noexcept {
    if (!request_->gathers) return stage_piece(piece + 1);
    for (std::size_t peer = 0; peer < size_; ++peer) {
      if (peer == me_) continue;
      if (uses_outbox()) {
        collect(piece_of(peer, piece), inbox(peer));
      } else {
        collect_and_stage(piece_of(peer, piece), sent_to(peer, piece + 1), slot(peer));
      }
    }
    if (uses_outbox()) stage_piece(piece + 1);
  }

  /// The first piece has been staged, and its round made.
  bool run_staged() {
    const bool both = request_->reduces && request_->gathers;
    const std::size_t pieces = divide_rounding_up(owners().largest(), piece_count());
    bool non_finite = false;
    for (std::size_t piece = 0; piece < pieces; ++piece) {
      if (piece != 0) rounds_.next();
      if (request_->reduces) non_finite |= reduce_piece(piece, both);
      if (both) {
        rounds_.next(non_finite ? 1 : 0);
        non_finite = anyone_noted();
      }
      move_on_from(piece);
    }
    return non_finite;
  }

  rounds& rounds_;
  heap* heap_;
  std::size_t me_;
  std::size_t size_;
  std::size_t start_bytes_ = prefetch_distance / std::max<std::size_t>(size_ - 1, 1);  // of each peer's data
  std::vector<reduce_source> sources_;
  std::vector<void*> targets_;
  std::vector<std::size_t> even_offsets_;

  // The call in hand.
  const reduction_request* request_ = nullptr;
  reduce_op op_ = reduce_op::sum;
  dtype type_ = dtype::f32;
  std::size_t width_ = 0;
  std::size_t count_ = 0;
  std::vector<std::size_t> ends_;  // where each slice ends in the concatenation
};

}  // namespace lockstep::detail::shm
