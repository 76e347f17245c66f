// MPI as the network between hosts. It only moves bytes, on a communicator that is the group's alone, so that our
// messages never meet the program's.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/detail/transport/mpi/session.hpp"
#include "lockstep/detail/transport/network/network.hpp"

namespace lockstep::detail {

/// On every rank of the job, and blocks. Starts MPI if need be. Null in a job of one, which does not start it.
inline std::shared_ptr<mpi_session> join_mpi(group& members, MPI_Comm borrowed, std::size_t largest_message) {
  if (largest_message == 0 || largest_message > INT_MAX) {
    throw error(error_kind::usage, concat("mpi::options::largest_message_bytes must be from 1 to ", INT_MAX));
  }
  if (members.size() == 1) {
    mpi_session::require_no_other_ranks(members.job(), borrowed);
    return nullptr;
  }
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

class mpi_network final : public network {
 public:
  /// On every rank, and blocks. MPI counts in `int`, so a transfer goes in pieces of at most `largest_message` bytes.
  static std::unique_ptr<network> open(monitor& job, std::shared_ptr<mpi_session> session, MPI_Comm borrowed,
                                       std::size_t largest_message) {
    auto made = std::make_unique<mpi_network>(job, std::move(session), largest_message);
    const turn own(*made);
    const mpi_watchdog deadline(job, "MPI_Comm_dup");
    check_mpi(job, MPI_Comm_dup(borrowed, &made->ranks_), "MPI_Comm_dup");
    check_mpi(job, MPI_Comm_set_errhandler(made->ranks_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    return made;
  }

  mpi_network(monitor& job, std::shared_ptr<mpi_session> session, std::size_t largest_message) noexcept
      : monitor_(job), session_(std::move(session)), largest_message_(largest_message) {}
  ~mpi_network() override { session_->free(ranks_); }

  std::string name() const override { return "MPI"; }
  bool allows_threads() const noexcept override { return session_->allows_threads(); }

  /// The new communicator inherits the error handler.
  std::unique_ptr<network> split(const group& part) override {
    auto made = std::make_unique<mpi_network>(monitor_, session_, largest_message_);
    const turn own(*this);
    const mpi_watchdog deadline(monitor_, "MPI_Comm_split");
    const int colour = part.size() == 1 ? MPI_UNDEFINED : part.job_rank(0).value();
    check_mpi(monitor_, MPI_Comm_split(ranks_, colour, part.rank(), &made->ranks_), "MPI_Comm_split");
    return made;
  }

  void post_send(transfer_batch batch, const void* data, std::size_t bytes, int to, message_tag tag) override {
    in_pieces(bytes, "MPI_Isend", [&](std::size_t at, int size) {
      return MPI_Isend(static_cast<const std::byte*>(data) + at, size, MPI_BYTE, to, tag, ranks_, add(batch, false));
    });
  }

  void post_receive(transfer_batch batch, void* data, std::size_t bytes, int from, message_tag tag) override {
    in_pieces(bytes, "MPI_Irecv", [&](std::size_t at, int size) {
      return MPI_Irecv(static_cast<std::byte*>(data) + at, size, MPI_BYTE, from, tag, ranks_, add(batch, true));
    });
  }

  bool test(transfer_batch batch) override {
    if (batch >= batches_.size()) return true;
    if (session_->is_abandoned()) return false;
    pending& own = batches_[batch];
    int done = 0;
    statuses_.resize(own.requests.size());
    const int code = MPI_Testall(static_cast<int>(own.requests.size()), own.requests.data(), &done, statuses_.data());
    if (code != MPI_SUCCESS) fail(code);
    if (done == 0) return false;
    own.requests.clear();
    own.receives.clear();
    return true;
  }

  /// MPI has no way to stop a transfer that has begun.
  bool has_strays() const noexcept override {
    return std::any_of(batches_.begin(), batches_.end(), [](const pending& each) { return !each.requests.empty(); });
  }

 private:
  struct pending {
    std::vector<MPI_Request> requests;
    std::vector<std::size_t> receives;
  };

  void begin_turn() override { turn_.emplace(*session_); }

  void end_turn(bool has_failed) noexcept override {
    for (std::size_t batch = 0; has_failed && batch < batches_.size(); ++batch) {
      pending& own = batches_[batch];
      for (const std::size_t index : std::exchange(own.receives, {})) {
        if (own.requests[index] != MPI_REQUEST_NULL) MPI_Cancel(&own.requests[index]);
      }
    }
    if (has_failed && monitor_.failed() && has_strays()) session_->abandon();
    turn_.reset();
  }

  template <class Start>
  void in_pieces(std::size_t bytes, const char* function, const Start& start) {
    for (std::size_t at = 0; at < bytes; at += largest_message_) {
      check_mpi(monitor_, start(at, static_cast<int>(std::min(largest_message_, bytes - at))), function);
    }
  }

  MPI_Request* add(transfer_batch batch, bool is_receive) {
    if (batch >= batches_.size()) batches_.resize(batch + 1);
    pending& own = batches_[batch];
    if (is_receive) own.receives.push_back(own.requests.size());
    return &own.requests.emplace_back(MPI_REQUEST_NULL);
  }

  void fail(int code) {
    for (const MPI_Status& status : statuses_) {
      const bool telling = status.MPI_ERROR != MPI_SUCCESS && status.MPI_ERROR != MPI_ERR_PENDING;
      if (code == MPI_ERR_IN_STATUS && telling) code = status.MPI_ERROR;
    }
    check_mpi(monitor_, code, "an MPI transfer");
  }

  monitor& monitor_;
  std::shared_ptr<mpi_session> session_;
  std::size_t largest_message_;
  MPI_Comm ranks_ = MPI_COMM_NULL;
  std::optional<mpi_session::turn> turn_;
  std::vector<pending> batches_;
  std::vector<MPI_Status> statuses_;
};

}  // namespace lockstep::detail
