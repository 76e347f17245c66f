// Streams of bytes between the ranks of one host: a ring in shared memory for each sender and receiver.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "lockstep/detail/remote/frame.hpp"
#include "lockstep/detail/transport/shm/segment.hpp"

namespace lockstep::detail::rpc {

/// A rank's. Waking a sleeper takes a system call, which a sender leaves out while a thread there is polling.
struct doorbell {
  alignas(128) shm::signal_word rings;
  alignas(128) std::atomic<std::uint32_t> pollers;

  void ring() noexcept {
    rings.value.fetch_add(1);
    if (pollers.load() == 0) rings.wake();
  }
};

/// One thread at a time writes to each peer, and one reads. Ranks are indices among those of the host.
class shm_link {
 public:
  /// On every member, and blocks.
  LOCKSTEP_DETAIL_COLD explicit shm_link(group& host)
      : own_(static_cast<std::size_t>(host.rank())),
        ranks_(static_cast<std::size_t>(host.size())),
        job_rank_(host.job_rank()),
        sent_(ranks_) {
    if (own_ == 0) memory_ = map(create_file());
    if (ranks_ == 1) return;
    if (host.membership().ranks_are_threads()) {
      memory_ = std::static_pointer_cast<memory>(host.share_object(memory_));
    } else if (unique_fd file = share_descriptor(host, memory_ ? memory_->file.get() : -1); !memory_) {
      memory_ = map(std::move(file));
    }
  }

  doorbell& own_bell() const noexcept { return bell(own_); }

  /// As much as there is room for. Returns whether that was anything.
  bool write(std::size_t peer, unsent_bytes& rest) {
    // A ring gets its memory when it is first needed, since most pairs of ranks never talk.
    if (!std::exchange(sent_[peer].has_memory, true) &&
        !shm::segment::commit(memory_->file.get(), ring_offset(own_, peer), ring_bytes_))
      shm::segment::fail(job_rank_, "get");
    counters& ring = counters_of(own_, peer);
    std::uint64_t& known_read = sent_[peer].known_read;
    const std::uint64_t before = ring.written.load(std::memory_order_relaxed);
    std::uint64_t written = before;
    while (rest.left() != 0) {
      const std::size_t at = written % ring_bytes_;
      std::size_t bytes = std::min({rest.left(), chunk_bytes, ring_bytes_ - at});
      if (written - known_read + bytes > ring_bytes_) known_read = ring.read.load(std::memory_order_acquire);
      bytes = std::min<std::size_t>(bytes, ring_bytes_ - (written - known_read));
      if (bytes == 0) break;
      rest.take(memory_->map.data() + ring_offset(own_, peer) + at, bytes);
      ring.written.store(written += bytes, std::memory_order_release);
      bell(peer).ring();
    }
    return written != before;
  }

  /// Calls `deliver(peer, bytes)` with what has come. Returns whether there was any.
  template <class Deliver>
  bool read(const Deliver& deliver) {
    bool has_moved = false;
    for (std::size_t peer = 0; peer < ranks_; ++peer) {
      counters& ring = counters_of(peer, own_);
      const std::uint64_t written = ring.written.load(std::memory_order_acquire);
      for (std::uint64_t done = ring.read.load(std::memory_order_relaxed); done != written; has_moved = true) {
        const std::size_t at = done % ring_bytes_;
        const std::size_t bytes = std::min({static_cast<std::size_t>(written - done), chunk_bytes, ring_bytes_ - at});
        deliver(peer, {reinterpret_cast<const char*>(memory_->map.data()) + ring_offset(peer, own_) + at, bytes});
        ring.read.store(done += bytes, std::memory_order_release);
      }
    }
    return has_moved;
  }

 private:
  /// The receiver copies one chunk out while the sender copies the next in.
  static constexpr std::size_t chunk_bytes = 32 * 1024;

  struct counters {
    alignas(128) std::atomic<std::uint64_t> written;
    alignas(128) std::atomic<std::uint64_t> read;
  };

  struct memory {
    unique_fd file;
    shm::mapping map;
  };

  struct sender_side {
    std::uint64_t known_read = 0;
    bool has_memory = false;
  };

  doorbell& bell(std::size_t rank) const noexcept { return reinterpret_cast<doorbell*>(memory_->map.data())[rank]; }
  counters& counters_of(std::size_t from, std::size_t to) const noexcept {
    return reinterpret_cast<counters*>(memory_->map.data() + ranks_ * sizeof(doorbell))[to * ranks_ + from];
  }
  std::size_t ring_offset(std::size_t from, std::size_t to) const noexcept {
    return control_bytes_ + (from * ranks_ + to) * ring_bytes_;
  }
  std::size_t file_bytes() const noexcept { return ring_offset(ranks_, 0); }

  LOCKSTEP_DETAIL_COLD unique_fd create_file() const {
    unique_fd file(::memfd_create("lockstep-calls", MFD_CLOEXEC));
    if (!file || !shm::segment::commit(file.get(), 0, control_bytes_) ||
        !shm::segment::commit(file.get(), file_bytes() - 1, 1))
      shm::segment::fail(job_rank_, "create");
    return file;
  }

  LOCKSTEP_DETAIL_COLD std::shared_ptr<memory> map(unique_fd file) const {
    shm::mapping all(file.get(), 0, file_bytes());
    if (all.data() == nullptr) shm::segment::fail(job_rank_, "map");
    return std::make_shared<memory>(memory{std::move(file), std::move(all)});
  }

  const std::size_t own_;
  const std::size_t ranks_;
  const global_rank job_rank_;
  const std::size_t ring_bytes_ = ranks_ <= 32 ? 256 * 1024 : 64 * 1024;
  const std::size_t control_bytes_ = round_up(ranks_ * (sizeof(doorbell) + ranks_ * sizeof(counters)), shm::page_bytes);
  std::vector<sender_side> sent_;
  std::shared_ptr<memory> memory_;
};

}  // namespace lockstep::detail::rpc
