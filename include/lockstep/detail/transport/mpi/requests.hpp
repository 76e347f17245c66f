// Non-blocking MPI transfers of any size, and a wait for them that ends when the job fails.
#pragma once

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <cstddef>
#include <ctime>
#include <vector>

#include "lockstep/detail/transport/mpi/session.hpp"

namespace lockstep::detail {

/// Owns a duplicate of the communicator, so that our messages never meet the program's.
class mpi_requests {
 public:
  /// MPI counts in `int`, so a transfer goes in pieces of at most `largest_message` bytes.
  mpi_requests(job_state& state, std::size_t largest_message) noexcept
      : state_(state), largest_message_(largest_message) {}
  mpi_requests(const mpi_requests&) = delete;
  mpi_requests& operator=(const mpi_requests&) = delete;

  ~mpi_requests() {
    if (ranks_ != MPI_COMM_NULL && !state_.monitor.failed() && !mpi_is_finalized()) MPI_Comm_free(&ranks_);
  }

  void open(MPI_Comm borrowed) {
    const mpi_watchdog deadline(state_.monitor, "MPI_Comm_dup");
    check_mpi(state_, MPI_Comm_dup(borrowed, &ranks_), "MPI_Comm_dup");
    check_mpi(state_, MPI_Comm_set_errhandler(ranks_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  }

  void send(const void* data, std::size_t bytes, int to, int tag) {
    in_pieces(bytes, "MPI_Isend", [&](std::size_t at, int size) {
      return MPI_Isend(static_cast<const std::byte*>(data) + at, size, MPI_BYTE, to, tag, ranks_, add(false));
    });
  }

  void receive(void* data, std::size_t bytes, int from, int tag) {
    in_pieces(bytes, "MPI_Irecv", [&](std::size_t at, int size) {
      return MPI_Irecv(static_cast<std::byte*>(data) + at, size, MPI_BYTE, from, tag, ranks_, add(true));
    });
  }

  void broadcast(void* data, std::size_t bytes, int root) {
    in_pieces(bytes, "MPI_Ibcast", [&](std::size_t at, int size) {
      return MPI_Ibcast(static_cast<std::byte*>(data) + at, size, MPI_BYTE, root, ranks_, add(false));
    });
  }

  void sum(std::uint64_t* words, int count) {
    check_mpi(state_, MPI_Iallreduce(MPI_IN_PLACE, words, count, MPI_UINT64_T, MPI_SUM, ranks_, add(false)),
              "MPI_Iallreduce");
  }

  /// MPI moves data only while it is polled, so this sleeps only if the wait is for ranks to arrive.
  void wait(bool may_sleep = false) {
    constexpr unsigned eager_polls = 64;
    constexpr unsigned polls_before_sleep = 4096;
    for (unsigned polls = 0; !state_.monitor.failed(); polls += polls < polls_before_sleep ? 1 : 0) {
      int done = 0;
      const int code = MPI_Testall(static_cast<int>(pending_.size()), pending_.data(), &done, statuses());
      if (code != MPI_SUCCESS) fail(code);
      if (done != 0) {
        pending_.clear();
        receives_.clear();
        return;
      }
      if (may_sleep && polls == polls_before_sleep) {
        const timespec nap{0, 50'000};
        ::nanosleep(&nap, nullptr);
      } else if (polls >= eager_polls || state_.oversubscribed) {
        ::sched_yield();
      }
    }
    // Receives that have not begun must not write to the caller's memory later.
    for (const std::size_t index : std::exchange(receives_, {})) {
      if (pending_[index] != MPI_REQUEST_NULL) MPI_Cancel(&pending_[index]);
    }
    state_.monitor.throw_if_failed();
  }

  /// Whether a failure has left transfers behind, which MPI may yet carry on.
  bool abandoned() const noexcept { return !pending_.empty(); }

 private:
  template <class Start>
  void in_pieces(std::size_t bytes, const char* function, const Start& start) {
    for (std::size_t at = 0; at < bytes; at += largest_message_) {
      check_mpi(state_, start(at, static_cast<int>(std::min(largest_message_, bytes - at))), function);
    }
  }

  MPI_Request* add(bool is_receive) {
    if (is_receive) receives_.push_back(pending_.size());
    return &pending_.emplace_back(MPI_REQUEST_NULL);
  }

  MPI_Status* statuses() {
    statuses_.resize(pending_.size());
    return statuses_.data();
  }

  void fail(int code) {
    for (const MPI_Status& status : statuses_) {
      const bool telling = status.MPI_ERROR != MPI_SUCCESS && status.MPI_ERROR != MPI_ERR_PENDING;
      if (code == MPI_ERR_IN_STATUS && telling) code = status.MPI_ERROR;
    }
    check_mpi(state_, code, "an MPI transfer");
  }

  job_state& state_;
  std::size_t largest_message_;
  MPI_Comm ranks_ = MPI_COMM_NULL;
  std::vector<MPI_Request> pending_;
  std::vector<MPI_Status> statuses_;
  std::vector<std::size_t> receives_;
};

}  // namespace lockstep::detail
