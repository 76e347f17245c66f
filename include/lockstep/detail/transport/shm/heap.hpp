// Memory that a rank allocates by itself and that its peers can reach, so that it is reduced in place.
#pragma once

#include <array>
#include <atomic>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "lockstep/detail/transport/shm/segment.hpp"

namespace lockstep::detail::shm {

/// Names a place in a rank's heap in any process: the chunk + 1, then 48 bits of offset. 0 is nowhere.
using location = std::uint64_t;

/// Grows by chunks of the shared file, which peers map when they first meet them. Thread-safe, but for `resolve`.
class heap {
 public:
  /// It may outlive the group.
  heap(std::shared_ptr<segment> shared, const group& members)
      : segment_(std::move(shared)),
        rank_(members.rank()),
        job_rank_(members.job_rank()),
        peers_(static_cast<std::size_t>(members.size())) {}

  void* allocate(std::size_t bytes) {
    if (bytes > offset_mask / 2) throw std::bad_alloc();
    bytes = padded(bytes);
    const std::lock_guard lock(mutex_);
    auto gap = free_.begin();
    while (gap != free_.end() && gap->second < bytes) ++gap;
    if (gap == free_.end()) gap = grow(bytes);
    const auto [place, available] = *gap;
    const std::uint64_t file_offset =
        segment_->block(rank_).chunks[chunk_of(place)].file_offset + (place & offset_mask);
    if (!segment::commit(segment_->file(), file_offset, bytes)) refuse();
    if (available > bytes) free_.emplace(place + bytes, available - bytes);
    free_.erase(gap);
    return own_[chunk_of(place)].data() + (place & offset_mask);
  }

  void deallocate(void* data, std::size_t bytes) noexcept {
    bytes = padded(bytes);
    location place = locate(data);
    const std::lock_guard lock(mutex_);
    const std::size_t first_page = round_up<std::size_t>(place & offset_mask, page_bytes);
    const std::size_t end_page = ((place & offset_mask) + bytes) / page_bytes * page_bytes;
    if (first_page < end_page) ::madvise(own_[chunk_of(place)].data() + first_page, end_page - first_page, MADV_REMOVE);

    auto next = free_.lower_bound(place);
    if (next != free_.end() && next->first == place + bytes) {
      bytes += next->second;
      next = free_.erase(next);
    }
    if (next != free_.begin() && std::prev(next)->first + std::prev(next)->second == place) {
      std::prev(next)->second += bytes;
    } else {
      try {
        free_.emplace_hint(next, place, bytes);
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the range is merely not reused
      }
    }
  }

  /// Where `data` lies in this rank's heap, or 0.
  location locate(const void* data) const noexcept {
    const std::size_t chunks = chunk_count_.load(std::memory_order_acquire);
    for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
      const auto offset = reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(own_[chunk].data());
      if (offset < own_[chunk].size()) return start_of(chunk) | offset;
    }
    return 0;
  }

  /// This process's address for a location in a peer's heap.
  std::byte* resolve(int peer, location place) {
    std::vector<mapping>& known = peers_[static_cast<std::size_t>(peer)];
    const std::size_t chunk = chunk_of(place);
    if (chunk >= known.size()) known.resize(chunk + 1);
    if (known[chunk].data() == nullptr) known[chunk] = map(segment_->block(peer).chunks.at(chunk));
    return known[chunk].data() + (place & offset_mask);
  }

 private:
  static constexpr std::uint64_t offset_mask = (std::uint64_t{1} << 48U) - 1;

  static std::size_t padded(std::size_t bytes) noexcept {
    return round_up<std::size_t>(std::max<std::size_t>(bytes, 1), 128);
  }
  static location start_of(std::size_t chunk) noexcept { return std::uint64_t{chunk + 1} << 48U; }
  static std::size_t chunk_of(location place) noexcept { return (place >> 48U) - 1; }

  [[noreturn]] void refuse() const { segment::fail(job_rank_, "allocate"); }

  mapping map(const heap_chunk& chunk) const {
    mapping result(segment_->file(), chunk.file_offset, chunk.bytes);
    if (result.data() == nullptr) segment::fail(job_rank_, "map");
    ::madvise(result.data(), result.size(), MADV_HUGEPAGE);
    return result;
  }

  std::map<location, std::size_t>::iterator grow(std::size_t least) {
    constexpr std::size_t huge_page = std::size_t{2} << 20U;
    const std::size_t index = chunk_count_.load(std::memory_order_relaxed);
    if (index == max_heap_chunks) throw std::bad_alloc();
    // A chunk costs only addresses until it is allocated from, and growing by half bounds their number.
    const std::size_t bytes = round_up(std::max({least, 16 * huge_page, mapped_bytes_ / 2}), huge_page);
    const heap_chunk chunk{
        round_up(segment_->control_bytes(), huge_page) + segment_->header().heap_bytes.fetch_add(bytes), bytes};
    own_[index] = map(chunk);
    segment_->block(rank_).chunks[index] = chunk;
    mapped_bytes_ += bytes;
    chunk_count_.store(index + 1, std::memory_order_release);
    return free_.emplace(start_of(index), bytes).first;
  }

  std::shared_ptr<segment> segment_;
  int rank_;
  global_rank job_rank_;
  std::mutex mutex_;
  std::map<location, std::size_t> free_;
  std::array<mapping, max_heap_chunks> own_;
  std::atomic<std::size_t> chunk_count_{0};
  std::size_t mapped_bytes_ = 0;
  std::vector<std::vector<mapping>> peers_;
};

}  // namespace lockstep::detail::shm
