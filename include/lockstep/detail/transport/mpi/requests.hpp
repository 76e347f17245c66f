// Non-blocking MPI transfers of any size, and a wait for them that ends when the job fails.
#pragma once

#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <cstddef>
#include <ctime>
#include <exception>
#include <vector>

#include "lockstep/detail/transport/mpi/session.hpp"

namespace lockstep::detail {

/// Opens an MPI communicator that is the group's alone, so that our messages never meet the program's.
class mpi_requests {
 public:
  /// MPI counts in `int`, so a transfer goes in pieces of at most `largest_message` bytes.
  mpi_requests(const group& members, std::size_t largest_message) noexcept
      : monitor_(members.monitor()),
        yields_(members.membership().oversubscribed()),
        largest_message_(largest_message) {}
  mpi_requests(const mpi_requests&) = delete;
  mpi_requests& operator=(const mpi_requests&) = delete;

  /// For its owner to free.
  MPI_Comm communicator() const noexcept { return ranks_; }

  void open(MPI_Comm borrowed) {
    const mpi_watchdog deadline(monitor_, "MPI_Comm_dup");
    check_mpi(monitor_, MPI_Comm_dup(borrowed, &ranks_), "MPI_Comm_dup");
    check_mpi(monitor_, MPI_Comm_set_errhandler(ranks_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  }

  /// On every member of `parent`. The new communicator inherits its error handler.
  void open(const mpi_requests& parent, const group& part) {
    const mpi_watchdog deadline(monitor_, "MPI_Comm_split");
    const int colour = part.size() == 1 ? MPI_UNDEFINED : part.job_rank(0).value();
    check_mpi(monitor_, MPI_Comm_split(parent.ranks_, colour, part.rank(), &ranks_), "MPI_Comm_split");
  }

  std::size_t largest_message() const noexcept { return largest_message_; }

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
    check_mpi(monitor_, MPI_Iallreduce(MPI_IN_PLACE, words, count, MPI_UINT64_T, MPI_SUM, ranks_, add(false)),
              "MPI_Iallreduce");
  }

  /// How many requests have begun since the last `wait`.
  std::size_t begun() const noexcept { return pending_.size(); }

  /// Whether requests [first, end) of those are complete.
  bool test(std::size_t first, std::size_t end) {
    int done = 0;
    statuses_.resize(end - first);
    const int code = MPI_Testall(static_cast<int>(end - first), pending_.data() + first, &done, statuses_.data());
    if (code != MPI_SUCCESS) fail(code);
    return done != 0;
  }

  /// Returns once `done()`, which must poll MPI. MPI moves data only while it is polled, so `may_sleep` should be set
  /// only while the wait is for ranks to arrive. It may change meanwhile.
  template <class Done>
  void poll_until(const Done& done, const bool& may_sleep) {
    constexpr unsigned eager_polls = 64;
    constexpr unsigned polls_before_sleep = 4096;
    const cancel_on_failure guard{*this};
    for (unsigned polls = 0;; polls += polls < polls_before_sleep ? 1 : 0) {
      monitor_.throw_if_failed();
      if (done()) return;
      if (may_sleep && polls == polls_before_sleep) {
        const timespec nap{0, 50'000};
        ::nanosleep(&nap, nullptr);
      } else if (polls >= eager_polls || yields_) {
        ::sched_yield();
      }
    }
  }

  void wait(bool may_sleep = false) {
    poll_until([this] { return test(0, begun()); }, may_sleep);
    pending_.clear();
    receives_.clear();
  }

  /// Whether a failure has left transfers behind, which MPI may yet carry on.
  bool abandoned() const noexcept { return !pending_.empty(); }

 private:
  /// Receives that have not begun must not write to the caller's memory after it has been told of a failure.
  struct cancel_on_failure {
    mpi_requests& requests;
    int exceptions_before = std::uncaught_exceptions();

    ~cancel_on_failure() {
      if (std::uncaught_exceptions() == exceptions_before) return;
      for (const std::size_t index : std::exchange(requests.receives_, {})) {
        if (requests.pending_[index] != MPI_REQUEST_NULL) MPI_Cancel(&requests.pending_[index]);
      }
    }
  };

  template <class Start>
  void in_pieces(std::size_t bytes, const char* function, const Start& start) {
    for (std::size_t at = 0; at < bytes; at += largest_message_) {
      check_mpi(monitor_, start(at, static_cast<int>(std::min(largest_message_, bytes - at))), function);
    }
  }

  MPI_Request* add(bool is_receive) {
    if (is_receive) receives_.push_back(pending_.size());
    return &pending_.emplace_back(MPI_REQUEST_NULL);
  }

  void fail(int code) {
    for (const MPI_Status& status : statuses_) {
      const bool telling = status.MPI_ERROR != MPI_SUCCESS && status.MPI_ERROR != MPI_ERR_PENDING;
      if (code == MPI_ERR_IN_STATUS && telling) code = status.MPI_ERROR;
    }
    check_mpi(monitor_, code, "an MPI transfer");
  }

  monitor& monitor_;
  bool yields_;
  std::size_t largest_message_;
  MPI_Comm ranks_ = MPI_COMM_NULL;
  std::vector<MPI_Request> pending_;
  std::vector<MPI_Status> statuses_;
  std::vector<std::size_t> receives_;
};

}  // namespace lockstep::detail
