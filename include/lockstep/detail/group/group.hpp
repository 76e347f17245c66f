// Small messages between all ranks, through rank 0. Transports use them to set themselves up.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lockstep/detail/control/monitor.hpp"

namespace lockstep::detail {

/// Every call is collective and blocks, under the deadline. It throws if the job fails. The parts of one
/// exchange may come to 64 MiB.
class control {
 public:
  control(monitor& watcher, int rank, int size) noexcept : monitor_(watcher), rank_(rank), size_(size) {}

  /// Every rank's part, in rank order.
  std::vector<std::string> all_gather(std::string_view mine) { return gather_parts(exchange_kind::all_gather, mine); }

  std::string broadcast(std::string_view from_rank0) {
    return gather_parts(exchange_kind::broadcast, rank_ == 0 ? from_rank0 : std::string_view()).front();
  }

  /// On one host only. Rank 0 keeps its descriptor, and every rank gets a copy of its own.
  unique_fd share_descriptor(int fd_on_rank0) {
    if (size_ == 1) return duplicate_fd(fd_on_rank0);
    unique_fd copy = monitor_.exchange(exchange_kind::descriptor, {}, rank_ == 0 ? fd_on_rank0 : -1).descriptor;
    if (!copy) {
      monitor_.raise(error(error_kind::system,
                           "did not receive rank 0's descriptor: the ranks are on different hosts, or this one has "
                           "too many open files (ulimit -n)"));
    }
    return copy;
  }

 private:
  std::vector<std::string> gather_parts(exchange_kind kind, std::string_view mine) {
    monitor_.throw_if_failed();
    if (size_ == 1) return {std::string(mine)};
    if (mine.size() > largest_control_message - 64) {
      monitor_.raise(error(error_kind::usage, "a set-up message is larger than 64 MiB"));
    }
    const control_message outcome = monitor_.exchange(kind, mine);
    wire_reader in(outcome.body);
    std::vector<std::string> parts(static_cast<std::size_t>(size_));
    for (std::string& part : parts) part = in.get_text();
    return parts;
  }

  monitor& monitor_;
  int rank_;
  int size_;
};

}  // namespace lockstep::detail
