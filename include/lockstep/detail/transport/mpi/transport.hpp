// The transport over MPI, for CPUs on several hosts.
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

#include "lockstep/detail/base/buffer.hpp"
#include "lockstep/detail/device/host/device.hpp"
#include "lockstep/detail/group/transport.hpp"
#include "lockstep/detail/transport/mpi/requests.hpp"

namespace lockstep::detail {

class mpi_transport final : public transport<host_device> {
 public:
  /// On every rank of the job, and blocks. The arguments are as in `mpi::options`.
  mpi_transport(group& members, MPI_Comm borrowed, bool progress_thread, std::size_t largest_message)
      : mpi_transport(members, join(members, borrowed, largest_message), progress_thread, largest_message) {
    if (size_ > 1) {
      const mpi_session::turn turn(*session_);
      requests_.open(borrowed);
    }
    members.announce("cpu, MPI");
  }

  ~mpi_transport() override {
    device_.cancel();
    if (session_) session_->free(requests_.communicator());
    // MPI has no way to stop a transfer that has begun, so its memory must stay.
    if (requests_.abandoned()) std::ignore = buffers_.release();
  }

  host_device& device() noexcept override { return device_; }

  std::unique_ptr<transport> split(group& part) override {
    std::unique_ptr<mpi_transport> made(
        new mpi_transport(part, session_, progress_thread_, requests_.largest_message()));
    if (size_ > 1) {
      const mpi_session::turn turn(*session_);
      made->requests_.open(requests_, part);
    }
    part.announce("cpu, MPI");
    return made;
  }

  /// Every call begins with `agree`.
  void verify(call_site /*site*/) override {}

  void barrier(const call& made) override {
    const mpi_session::turn turn(*session_);
    agree(made);
  }

  void all_reduce(const call& made, slice inout) override {
    const mpi_session::turn turn(*session_);
    agree(made);
    if (inout.bytes() * static_cast<std::size_t>(size_) <= small_bytes) {
      // One exchange, in which every rank reduces everything.
      return reduce_part([&](int) { return inout; }, inout.count, inout.data, made.signature.op);
    }
    const partition parts = even_parts(inout.count);
    reduce_parts(inout, parts, parts.part_of(inout, rank_).data, made.signature.op);
    gather_parts(inout, parts);
  }

  void reduce(const call& made, slice inout) override {
    const mpi_session::turn turn(*session_);
    agree(made);
    const int root = made.root;
    const partition parts = even_parts(inout.count);
    const slice own = parts.part_of(inout, rank_);
    void* const result = rank_ == root ? own.data : buffers_->result.reserve(device_, own.bytes());
    reduce_parts(inout, parts, result, made.signature.op);
    if (rank_ != root) requests_.send(result, own.bytes(), root, collective_tag);
    for (int peer = 0; rank_ == root && peer < size_; ++peer) {
      if (peer != root) receive_slice(parts.part_of(inout, peer), peer);
    }
    requests_.wait();
  }

  void broadcast(const call& made, slice inout) override {
    const mpi_session::turn turn(*session_);
    agree(made);
    requests_.broadcast(inout.data, inout.bytes(), made.root);
    requests_.wait();
  }

  void reduce_scatter(const call& made, slice whole, void* mine, partition parts) override {
    const mpi_session::turn turn(*session_);
    agree(made);
    reduce_parts(whole, parts, mine, made.signature.op);
  }

  void all_gather(const call& made, const void* mine, slice whole, partition parts) override {
    const mpi_session::turn turn(*session_);
    agree(made);
    const slice own = parts.part_of(whole, rank_);
    copy_bytes(own.data, mine, own.bytes());
    gather_parts(whole, parts);
  }

  void all_to_all(const call& made, slice out, partition sent, slice in, partition received) override {
    const mpi_session::turn turn(*session_);
    agree(made);
    exchange([&](int to) { return sent.part_of(out, to); }, [&](int from) { return received.part_of(in, from); });
    const slice own = sent.part_of(out, rank_);
    copy_bytes(received.part_of(in, rank_).data, own.data, own.bytes());
  }

  /// A header goes ahead of each message, so that no data is taken unless it fits.
  void send_receive(span<const transfer> transfers) override {
    const mpi_session::turn turn(*session_);
    std::vector<header>& headers = buffers_->headers;
    headers.resize(transfers.size());
    bool only_headers = true;
    for (std::size_t index = 0; index < transfers.size(); ++index) {
      const transfer& each = transfers[index];
      header& own = headers[index] = {each.made->signature, requests_.begun(), 0, !each.sends()};
      if (each.sends()) {
        requests_.send(&own.signature, sizeof own.signature, each.peer(), header_tag);
        requests_.send(each.data.data, each.data.bytes(), each.peer(), message_tag);
        only_headers = false;
      } else {
        requests_.receive(&own.signature, sizeof own.signature, each.peer(), header_tag);
      }
      own.end_request = requests_.begun();
    }
    const auto take_headers = [&] {
      bool all = true;
      for (std::size_t index = 0; index < transfers.size(); ++index) {
        const transfer& each = transfers[index];
        header& own = headers[index];
        const bool is_next = each.follows == transfer::none || !headers[each.follows].is_awaited;
        if (own.is_awaited && is_next && requests_.test(own.first_request, own.end_request)) {
          require_match(group_, own.signature, *each.made);
          requests_.receive(each.data.data, each.data.bytes(), each.peer(), message_tag);
          own.is_awaited = only_headers = false;
        }
        all = all && !own.is_awaited;
      }
      return all;
    };
    requests_.poll_until(take_headers, only_headers);
    requests_.wait();
  }

 private:
  static constexpr int collective_tag = 1;
  static constexpr int header_tag = 2;
  static constexpr int message_tag = 3;
  static constexpr std::size_t small_bytes = std::size_t{32} << 10U;
  /// What one round of a reduction receives, so that it is still in the cache when it is summed.
  static constexpr std::size_t staging_bytes = std::size_t{4} << 20U;
  static constexpr std::size_t least_piece_bytes = std::size_t{64} << 10U;

  struct header {
    call_signature signature;
    std::size_t first_request;
    std::size_t end_request;
    bool is_awaited;
  };

  struct buffers {
    std::array<std::uint64_t, 5> agreement{};
    std::vector<header> headers;
    growing_buffer<host_device> staging;
    growing_buffer<host_device> result;
  };

  mpi_transport(group& members, std::shared_ptr<mpi_session> session, bool progress_thread, std::size_t largest_message)
      : group_(members),
        rank_(members.rank()),
        size_(members.size()),
        session_(std::move(session)),
        progress_thread_(progress_thread),
        requests_(members, largest_message),
        device_(progress_thread && size_ > 1 && session_->allows_threads()) {}

  /// Null in a job of one, which does not touch MPI.
  static std::shared_ptr<mpi_session> join(group& members, MPI_Comm borrowed, std::size_t largest_message) {
    if (largest_message == 0 || largest_message > INT_MAX) {
      throw error(error_kind::usage, concat("mpi::options::largest_message_bytes must be from 1 to ", INT_MAX));
    }
    if (members.size() == 1) return nullptr;
    // A rank that is missing here costs the others an exception; inside MPI's start it would cost them their process.
    if (members.job().has_met()) members.broadcast(operation::connect, {}, {});
    auto session = mpi_session::join(members.job(), borrowed);
    const std::string own = concat(largest_message);
    if (members.broadcast(operation::connect, {}, own) != own) {
      members.monitor().raise(error(error_kind::mismatch, "mpi::options::largest_message_bytes differs between ranks"));
    }
    // Nor may MPI_Comm_dup be entered while another rank is about to fail.
    members.broadcast(operation::connect, {}, {});
    return session;
  }

  /// No data moves until every rank is known to be making this very call.
  void agree(const call& made) {
    const std::uint64_t hash = fold_signature(made.signature.sequence, made.signature);
    auto& words = buffers_->agreement;
    const std::uint64_t order = made.signature.order();
    words = {hash, made.balance, order != any_order ? 1U : 0U, order, order * order};
    requests_.sum(words.data(), static_cast<int>(words.size()));
    requests_.wait(true);
    // The orders that were stated are all equal exactly when their variance is 0.
    const bool has_one_order = words[2] * words[4] == words[3] * words[3];
    if (words[0] == hash * static_cast<std::uint64_t>(size_) && words[1] == 0 && has_one_order) return;
    // The next heartbeats show the coordinator both calls, and it can say how they differ.
    for (int pauses = 0; pauses < 400 && !group_.monitor().failed(); ++pauses) pause_for(0.005);
    group_.monitor().raise(
        error(error_kind::mismatch, concat("ranks made different calls: rank ", group_.job_rank().value(), " called ",
                                           describe(made), group_.suffix())));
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
    auto* const staging =
        static_cast<std::byte*>(buffers_->staging.reserve(device_, stride * static_cast<std::size_t>(size_)));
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

  const group& group_;
  int rank_;
  int size_;
  std::shared_ptr<mpi_session> session_;
  bool progress_thread_;
  std::unique_ptr<buffers> buffers_ = std::make_unique<buffers>();
  std::vector<std::size_t> offsets_;
  std::vector<reduce_source> sources_;
  mpi_requests requests_;
  host_device device_;
};

}  // namespace lockstep::detail
