// The one memfd that the members of a group share: a header, a block for each rank, then their heaps.
// It has no name, so it cannot outlive the job, and the size of /dev/shm does not bind it.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>

#include "lockstep/detail/group/descriptor_handover.hpp"
#include "lockstep/detail/transport/shm/signal.hpp"

namespace lockstep::detail::shm {

// A multiple of every page size in use.
inline constexpr std::size_t page_bytes = 64 * 1024;

/// What a rank tells the others in one round.
struct letter {
  call_signature signature;
  double scale;
  std::uint64_t note;
  std::uint64_t balance;
};

struct alignas(128) mailbox {
  // One cache line, so that it crosses in one transfer.
  signal_word round;
  letter mail;
  /// In box(sender, receiver): how many receives from that sender the receiver has posted.
  alignas(64) std::atomic<std::uint32_t> receives_posted;
};

/// The one message that a rank is sending to a single peer.
struct outgoing_message {
  alignas(128) std::atomic<std::uint32_t> receiver;  // the peer's rank + 1 while the message is on offer
  call_signature signature;
  std::atomic<std::uint32_t> written;  // pieces
  alignas(128) std::atomic<std::uint32_t> taken;
};

struct heap_chunk {
  std::uint64_t file_offset;
  std::uint64_t bytes;
};

inline constexpr std::size_t max_heap_chunks = 128;

struct rank_block {
  outgoing_message message;
  alignas(128) signal_word doorbell;                 // advances whenever a peer has moved a message of this rank's on
  alignas(128) std::atomic<std::uint32_t> visiting;  // set while this thread is in its peers' own memory
  alignas(128) std::array<heap_chunk, max_heap_chunks> chunks;
};

struct segment_header {
  std::atomic<std::uint64_t> heap_bytes;
  alignas(128) std::atomic<std::uint32_t> abandoned;
};

class mapping {
 public:
  mapping() = default;
  /// Empty on failure, with errno set. A forked child gets it only if it is `inherited`.
  mapping(int file, std::uint64_t offset, std::size_t bytes, bool inherited = false) noexcept {
    void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, static_cast<off_t>(offset));
    if (address == MAP_FAILED) return;
    data_ = {static_cast<std::byte*>(address), unmap{bytes, fork_registry::generation()}};
    if (!inherited) ::madvise(address, bytes, MADV_DONTFORK);
  }

  std::byte* data() const noexcept { return data_.get(); }
  std::size_t size() const noexcept { return data_ ? data_.get_deleter().bytes : 0; }

 private:
  struct unmap {
    std::size_t bytes;
    unsigned generation;
    /// In a child, something else may be at that address.
    void operator()(std::byte* data) const noexcept {
      if (generation == fork_registry::generation()) ::munmap(data, bytes);
    }
  };

  std::unique_ptr<std::byte, unmap> data_;
};

class segment {
 public:
  static constexpr std::size_t outbox_bytes = 64 * 1024;
  static constexpr std::size_t message_piece_bytes = 64 * 1024;

  /// Collective. Ranks that are threads get the same object, and so the same addresses.
  LOCKSTEP_DETAIL_COLD static std::shared_ptr<segment> open(group& members) {
    std::shared_ptr<segment> result;
    if (members.rank() == 0) result = std::make_shared<segment>(members, create_file(members));
    if (members.membership().ranks_are_threads()) {
      return std::static_pointer_cast<segment>(members.share_object(result));
    }
    unique_fd file = share_descriptor(members, result ? result->file() : -1);
    return result ? result : std::make_shared<segment>(members, std::move(file));
  }

  segment(const group& members, unique_fd file)
      : file_(std::move(file)),
        ranks_(static_cast<std::size_t>(members.size())),
        map_(file_.get(), 0, control_bytes(ranks_)) {
    if (map_.data() == nullptr) fail(members.job_rank(), "map");
  }

  int file() const noexcept { return file_.get(); }
  std::size_t control_bytes() const noexcept { return map_.size(); }
  static std::size_t control_bytes(std::size_t ranks) noexcept { return page_bytes + ranks * rank_bytes(ranks); }
  segment_header& header() const noexcept { return *reinterpret_cast<segment_header*>(map_.data()); }
  rank_block& block(int rank) const noexcept { return *reinterpret_cast<rank_block*>(start_of(rank)); }

  std::byte* outbox(int rank, std::uint32_t round) const noexcept {
    return start_of(rank) + page_bytes + (round & 1U) * outbox_bytes;
  }
  std::byte* message_piece(int rank, std::uint32_t piece) const noexcept {
    return start_of(rank) + page_bytes + 2 * outbox_bytes + (piece & 1U) * message_piece_bytes;
  }

  /// A rank has a mailbox and a slot for each other rank. Together they are small enough to stay in its cache.
  std::size_t slot_bytes() const noexcept { return slot_bytes_; }
  mailbox& box(int rank, int peer) const noexcept {
    return reinterpret_cast<mailbox*>(slot(rank, static_cast<int>(ranks_)))[peer];
  }
  std::byte* slot(int rank, int peer) const noexcept {
    return start_of(rank) + fixed_bytes + static_cast<std::size_t>(peer > rank ? peer - 1 : peer) * slot_bytes_;
  }

  /// Backs a range of the file with memory now, so that touching it cannot be a bus error. Sets errno.
  static bool commit(int file, std::uint64_t offset, std::size_t bytes) noexcept {
    rlimit limit{};
    if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY && offset + bytes > limit.rlim_cur) {
      errno = EFBIG;  // the kernel would end the process with SIGXFSZ
      return false;
    }
    while (::fallocate(file, 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
      if (errno != EINTR) return false;
    }
    return true;
  }

  [[noreturn]] LOCKSTEP_DETAIL_COLD static void fail(global_rank rank, const char* verb) {
    const int code = errno;
    throw error(error_kind::system, rank,
                concat("cannot ", verb, " shared memory: ", std::strerror(code),
                       code == EFBIG ? "; raise `ulimit -f`, which counts it as a file"
                                     : "; free some memory, or raise the limits that `ulimit -a` shows"));
  }

 private:
  static_assert(sizeof(rank_block) <= page_bytes);

  static constexpr std::size_t fixed_bytes = page_bytes + 2 * outbox_bytes + 2 * message_piece_bytes;

  /// A rank's slots come to 256 KiB up to 2,048 ranks. With less, the rounds begin to show between cores that share no
  /// cache.
  static std::size_t slot_bytes(std::size_t ranks) noexcept {
    return std::max<std::size_t>(256 * 1024 / std::max<std::size_t>(ranks - 1, 1) / 128, 1) * 128;
  }
  static std::size_t rank_bytes(std::size_t ranks) noexcept {
    return round_up(fixed_bytes + (ranks - 1) * slot_bytes(ranks) + ranks * sizeof(mailbox), page_bytes);
  }

  std::byte* start_of(int rank) const noexcept {
    return map_.data() + page_bytes + static_cast<std::size_t>(rank) * rank_bytes_;
  }

  static unique_fd create_file(const group& members) {
    unique_fd file(::memfd_create("lockstep", MFD_CLOEXEC));
    if (file.get() < 0 || !commit(file.get(), 0, control_bytes(static_cast<std::size_t>(members.size())))) {
      fail(members.job_rank(), "create");
    }
    return file;
  }

  unique_fd file_;
  std::size_t ranks_;
  std::size_t slot_bytes_ = slot_bytes(ranks_);
  std::size_t rank_bytes_ = rank_bytes(ranks_);
  mapping map_;
};

}  // namespace lockstep::detail::shm
