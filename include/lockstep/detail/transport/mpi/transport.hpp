// The Transport over MPI, for CPUs on several hosts.
//
// MPI only moves bytes. Each rank reduces its own part of a tensor, in rank order and with the host's
// kernels, so half types work, every rank gets the same bits, and those are shared memory's bits too.
#pragma once

#include <mpi.h>

#include <array>
#include <climits>
#include <memory>
#include <tuple>
#include <vector>

#include "lockstep/detail/device/host/device.hpp"
#include "lockstep/detail/transport/mpi/idle_polling.hpp"
#include "lockstep/detail/transport/mpi/requests.hpp"

namespace lockstep {
namespace mpi {

struct options {
  /// The job's ranks, in the job's order. It stays the caller's: lockstep talks on a duplicate.
  MPI_Comm communicator = MPI_COMM_WORLD;
  /// Move buckets on a thread of their own during backward, if MPI grants MPI_THREAD_MULTIPLE.
  bool progress_thread = true;
  /// Larger transfers are cut into messages of this size, from 1 to INT_MAX. The same on every rank.
  std::size_t largest_message_bytes = std::size_t{1} << 30U;
};

}  // namespace mpi

namespace detail {

class mpi_transport {
 public:
  using device_type = host_device;
  static constexpr bool reduces_slices = false;

  mpi_transport(job& member, const mpi::options& options)
      : state_(state_of(member)),
        rank_(member.rank().value()),
        size_(member.size()),
        requests_(state_, options.largest_message_bytes),
        device_(connect(options) && options.progress_thread) {
    state_.announce("cpu", "MPI");
  }
  mpi_transport(const mpi_transport&) = delete;
  mpi_transport& operator=(const mpi_transport&) = delete;

  ~mpi_transport() {
    device_.cancel();
    // MPI has no way to stop a transfer that has begun, so its memory must stay.
    if (requests_.abandoned()) std::ignore = buffers_.release();
  }

  device_type& device() noexcept { return device_; }
  void verify() const noexcept {}

  void barrier(const call& made) { agree(made); }

  void all_reduce(const call& made, slice inout) {
    agree(made);
    if (inout.bytes() * static_cast<std::size_t>(size_) <= small_bytes) {
      // One exchange, in which every rank reduces everything.
      return reduce_part([&](int) { return inout; }, inout.count, inout.data, made.signature.op);
    }
    const partition parts = even_parts(inout.count);
    reduce_parts(inout, parts, parts.part_of(inout, rank_).data, made.signature.op);
    gather_parts(inout, parts);
  }

  void reduce(const call& made, slice inout) {
    agree(made);
    const int root = made.signature.root;
    const partition parts = even_parts(inout.count);
    const slice own = parts.part_of(inout, rank_);
    void* const result = rank_ == root ? own.data : room(buffers_->result, own.bytes());
    reduce_parts(inout, parts, result, made.signature.op);
    if (rank_ != root) requests_.send(result, own.bytes(), root, collective_tag);
    for (int peer = 0; rank_ == root && peer < size_; ++peer) {
      if (peer != root) receive_slice(parts.part_of(inout, peer), peer);
    }
    requests_.wait();
  }

  void broadcast(const call& made, slice inout) {
    agree(made);
    requests_.broadcast(inout.data, inout.bytes(), made.signature.root);
    requests_.wait();
  }

  void reduce_scatter(const call& made, slice whole, void* mine, partition parts) {
    agree(made);
    reduce_parts(whole, parts, mine, made.signature.op);
  }

  void all_gather(const call& made, const void* mine, slice whole, partition parts) {
    agree(made);
    const slice own = parts.part_of(whole, rank_);
    copy_bytes(own.data, mine, own.bytes());
    gather_parts(whole, parts);
  }

  void all_to_all(const call& made, slice out, partition sent, slice in, partition received) {
    agree(made);
    exchange([&](int to) { return sent.part_of(out, to); }, [&](int from) { return received.part_of(in, from); });
    const slice own = sent.part_of(out, rank_);
    copy_bytes(received.part_of(in, rank_).data, own.data, own.bytes());
  }

  void send(const call& made, slice out) {
    buffers_->header = made.signature;
    requests_.send(&buffers_->header, sizeof(call_signature), made.signature.root, direct_tag);
    requests_.send(out.data, out.bytes(), made.signature.root, direct_tag);
    requests_.wait();
  }

  void receive(const call& made, slice in) {
    const int peer = made.signature.root;
    requests_.receive(&buffers_->header, sizeof(call_signature), peer, direct_tag);
    requests_.wait(true);
    call_signature expected = made.signature;
    expected.kind = operation::send;
    expected.root = rank_;
    if (buffers_->header != expected) {
      state_.monitor.raise(error(error_kind::mismatch,
                                 concat("rank ", peer, " called ", describe(buffers_->header), ", but rank ", rank_,
                                        " called ", describe(made), "; both sides must give the same size and dtype")));
    }
    requests_.receive(in.data, in.bytes(), peer, direct_tag);
    requests_.wait();
  }

 private:
  static constexpr int collective_tag = 1;
  static constexpr int direct_tag = 2;
  static constexpr std::size_t small_bytes = std::size_t{32} << 10U;
  /// What one round of a reduction receives, so that it is still in the cache when it is summed.
  static constexpr std::size_t staging_bytes = std::size_t{4} << 20U;
  static constexpr std::size_t least_piece_bytes = std::size_t{64} << 10U;

  struct buffers {
    std::array<std::uint64_t, 2> agreement{};
    call_signature header;
    host_memory staging;
    host_memory result;
  };

  /// Returns whether a second thread may call MPI.
  bool connect(const mpi::options& options) {
    if (options.largest_message_bytes == 0 || options.largest_message_bytes > INT_MAX) {
      throw error(error_kind::usage, concat("mpi::options::largest_message_bytes must be from 1 to ", INT_MAX));
    }
    if (size_ == 1) return false;
    join_mpi(state_, options.communicator);
    const std::string own = concat(options.largest_message_bytes);
    for (const std::string& other : state_.control.all_gather(own)) {
      if (other == own) continue;
      state_.monitor.raise(error(error_kind::mismatch, "mpi::options::largest_message_bytes differs between ranks"));
    }
    requests_.open(options.communicator);
    int provided = 0;
    MPI_Query_thread(&provided);
    if (provided != MPI_THREAD_MULTIPLE) return false;
    poll_mpi_when_idle(state_);
    return true;
  }

  static void* room(host_memory& memory, std::size_t bytes) {
    if (memory.size() < bytes) memory = host_memory(bytes);
    return memory.data();
  }

  /// No data moves until every rank is known to be making this very call.
  void agree(const call& made) {
    const std::uint64_t hash = fold_signature(made.signature.sequence, made.signature);
    auto& words = buffers_->agreement;
    words = {hash, made.balance};
    requests_.sum(words.data(), static_cast<int>(words.size()));
    requests_.wait(true);
    if (words[0] == hash * static_cast<std::uint64_t>(size_) && words[1] == 0) return;
    // The next heartbeats show the coordinator both calls, and it can say how they differ.
    for (int pauses = 0; pauses < 400 && !state_.monitor.failed(); ++pauses) pause_for(0.005);
    state_.monitor.raise(
        error(error_kind::mismatch, concat("ranks made different calls: rank ", rank_, " called ", describe(made))));
  }

  partition even_parts(std::size_t count) {
    const auto ranks = static_cast<std::size_t>(size_);
    offsets_.resize(ranks + 1);
    for (std::size_t rank = 0; rank <= ranks; ++rank)
      offsets_[rank] = count / ranks * rank + std::min(rank, count % ranks);
    return partition(offsets_);
  }

  void receive_slice(const slice& in, int from) { requests_.receive(in.data, in.bytes(), from, collective_tag); }

  /// With every other rank. Each starts at its neighbours, so that no rank is everyone's first.
  template <class Outgoing, class Incoming>
  void exchange(const Outgoing& outgoing, const Incoming& incoming) {
    for (int step = 1; step < size_; ++step) {
      const int from = (rank_ + size_ - step) % size_;
      receive_slice(incoming(from), from);
    }
    for (int step = 1; step < size_; ++step) {
      const int to = (rank_ + step) % size_;
      const slice out = outgoing(to);
      requests_.send(out.data, out.bytes(), to, collective_tag);
    }
    requests_.wait();
  }

  /// Gives each rank `piece(rank)`, of at most `longest` elements, and reduces this rank's pieces into `result`.
  template <class Piece>
  void reduce_part(const Piece& piece, std::size_t longest, void* result, reduce_op op) {
    const slice own = piece(rank_);
    const std::size_t stride = (longest * size_of(own.type) + 63) / 64 * 64;
    auto* const staging = static_cast<std::byte*>(room(buffers_->staging, stride * static_cast<std::size_t>(size_)));
    const auto staged = [&](int from) {
      return slice{staging + stride * static_cast<std::size_t>(from), own.count, own.type};
    };
    exchange(piece, staged);
    sources_.clear();
    for (int from = 0; from < size_; ++from) sources_.push_back({from == rank_ ? own.data : staged(from).data, 1});
    reduce_elements(sources_, {&result, 1}, own.count, own.type, op);
  }

  void reduce_parts(const slice& whole, partition parts, void* mine, reduce_op op) {
    const std::size_t longest = parts.largest();
    const std::size_t piece_bytes = std::max(least_piece_bytes, staging_bytes / static_cast<std::size_t>(size_));
    const std::size_t step = std::min(longest, piece_bytes / size_of(whole.type));
    const slice result{mine, parts.count(rank_), whole.type};
    for (std::size_t done = 0; done < longest; done += step) {
      const auto next_of = [&](const slice& part) {
        const std::size_t first = std::min(done, part.count);
        return part.part(first, std::min(step, part.count - first));
      };
      reduce_part([&](int rank) { return next_of(parts.part_of(whole, rank)); }, step, next_of(result).data, op);
    }
  }

  void gather_parts(const slice& whole, partition parts) {
    exchange([&](int) { return parts.part_of(whole, rank_); }, [&](int from) { return parts.part_of(whole, from); });
  }

  job_state& state_;
  int rank_;
  int size_;
  std::unique_ptr<buffers> buffers_ = std::make_unique<buffers>();
  std::vector<std::size_t> offsets_;
  std::vector<reduce_source> sources_;
  mpi_requests requests_;
  host_device device_;
};

}  // namespace detail
}  // namespace lockstep
