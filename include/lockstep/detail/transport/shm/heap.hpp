// Memory that a rank allocates by itself and that its peers can reach, so that it is reduced in place.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "lockstep/detail/os/cgroup.hpp"
#include "lockstep/detail/transport/shm/free_ranges.hpp"
#include "lockstep/detail/transport/shm/segment.hpp"

namespace lockstep::detail::shm {

/// Names a place in a rank's heap in any process: the chunk + 1, then 48 bits of offset. 0 is nowhere.
using location = std::uint64_t;

/// Says who asked for how much, which a plain `std::bad_alloc` cannot.
class LOCKSTEP_DETAIL_EXPORT out_of_memory : public std::bad_alloc {
 public:
  explicit out_of_memory(const std::string& message) : message_(error_kind::system, message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  error message_;
};

/// Grows by chunks of the shared file, which peers map when they first meet them. Thread-safe, but for `resolve`.
class heap {
 public:
  /// It may outlive the group.
  heap(std::shared_ptr<segment> shared, const group& members)
      : segment_(std::move(shared)),
        rank_(members.rank()),
        job_rank_(members.job_rank()),
        peers_(static_cast<std::size_t>(members.size())) {}

  /// Throws `std::bad_alloc` for more than there is memory for, before taking any.
  void* allocate(std::size_t bytes) {
    // Which ranges are free is only the parent's to know.
    if (owner_.is_inherited()) return ::operator new(bytes, alignment);
    if (bytes > offset_mask / 2) throw std::bad_alloc();
    bytes = padded(bytes);
    const std::lock_guard lock(mutex_);
    // Asking costs as much as backing a few hundred KiB.
    unchecked_bytes_ += bytes;
    if (unchecked_bytes_ >= commit_step) require_memory(bytes);
    if (!free_.has_room_for(bytes)) grow(bytes);
    const location place = free_.take(bytes);
    try {
      commit(place, bytes);
    } catch (...) {
      release(place, bytes);
      throw;
    }
    return own_[chunk_of(place)].data() + (place & offset_mask);
  }

  /// A forked child shares its parent's blocks, and leaves them as they are.
  void deallocate(void* data, std::size_t bytes) noexcept {
    const location place = locate(data);
    if (place == 0) return ::operator delete(data, alignment);
    if (owner_.is_inherited()) return;
    const std::lock_guard lock(mutex_);
    release(place, padded(bytes));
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
    if (known[chunk].data() == nullptr) known[chunk] = map(segment_->block(peer).chunks.at(chunk), false);
    return known[chunk].data() + (place & offset_mask);
  }

 private:
  static constexpr std::uint64_t offset_mask = (std::uint64_t{1} << 48U) - 1;
  static constexpr std::size_t commit_step = std::size_t{32} << 20U;
  static constexpr std::align_val_t alignment{128};

  static std::size_t padded(std::size_t bytes) noexcept {
    return round_up<std::size_t>(std::max<std::size_t>(bytes, 1), 128);
  }
  static location start_of(std::size_t chunk) noexcept { return std::uint64_t{chunk + 1} << 48U; }
  static std::size_t chunk_of(location place) noexcept { return (place >> 48U) - 1; }

  /// The kernel does not refuse shared memory that it lacks: it takes all that there is, and then kills something.
  LOCKSTEP_DETAIL_COLD void require_memory(std::size_t bytes) {
    if (const std::size_t left = memory_left(); bytes > left) {
      throw out_of_memory(concat("host::allocator needs ", bytes, " bytes, but only ", left,
                                 " are left on this host and within its cgroup's limit"));
    }
    unchecked_bytes_ = 0;
  }

  /// In steps, since other ranks may be taking the same memory.
  void commit(location place, std::size_t bytes) {
    const std::uint64_t start = segment_->block(rank_).chunks[chunk_of(place)].file_offset + (place & offset_mask);
    for (std::size_t done = 0; done < bytes; done += commit_step) {
      if (done != 0) require_memory(bytes - done);
      if (!segment::commit(segment_->file(), start + done, std::min(commit_step, bytes - done))) {
        segment::fail(job_rank_, "allocate");
      }
    }
  }

  void release(location place, std::size_t bytes) noexcept {
    const std::size_t first_page = round_up<std::size_t>(place & offset_mask, page_bytes);
    const std::size_t end_page = ((place & offset_mask) + bytes) / page_bytes * page_bytes;
    if (first_page < end_page) ::madvise(own_[chunk_of(place)].data() + first_page, end_page - first_page, MADV_REMOVE);
    free_.add(place, bytes);
  }

  mapping map(const heap_chunk& chunk, bool inherited) const {
    mapping result(segment_->file(), chunk.file_offset, chunk.bytes, inherited);
    if (result.data() == nullptr) segment::fail(job_rank_, "map");
    ::madvise(result.data(), result.size(), MADV_HUGEPAGE);
    return result;
  }

  void grow(std::size_t least) {
    constexpr std::size_t huge_page = std::size_t{2} << 20U;
    const std::size_t index = chunk_count_.load(std::memory_order_relaxed);
    if (index == max_heap_chunks) throw std::bad_alloc();
    // A chunk costs only addresses until it is allocated from, and growing by half bounds their number.
    const std::size_t bytes = round_up(std::max({least, 16 * huge_page, mapped_bytes_ / 2}), huge_page);
    const heap_chunk chunk{
        round_up(segment_->control_bytes(), huge_page) + segment_->header().heap_bytes.fetch_add(bytes), bytes};
    own_[index] = map(chunk, true);
    segment_->block(rank_).chunks[index] = chunk;
    mapped_bytes_ += bytes;
    chunk_count_.store(index + 1, std::memory_order_release);
    free_.add(start_of(index), bytes);
  }

  std::shared_ptr<segment> segment_;
  int rank_;
  global_rank job_rank_;
  std::mutex mutex_;
  process_mark owner_;
  free_ranges free_;
  std::size_t unchecked_bytes_ = 0;
  std::array<mapping, max_heap_chunks> own_;
  std::atomic<std::size_t> chunk_count_{0};
  std::size_t mapped_bytes_ = 0;
  std::vector<std::vector<mapping>> peers_;
};

}  // namespace lockstep::detail::shm
