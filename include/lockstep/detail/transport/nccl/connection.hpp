// A group's NCCL communicator within its job: start-up under the deadline, calls, errors, and how long its end may
// take.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/cuda/options.hpp"
#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/transport/nccl/handle.hpp"

namespace lockstep::detail {

/// A communicator of our own is non-blocking, since only then may another thread abort it. Any call
/// may therefore answer `ncclInProgress`, and nothing may touch its stream until that has passed.
class nccl_connection {
 public:
  /// Collective. The rank's GPU must be current.
  nccl_connection(group& members, const cuda::options& options)
      : monitor_(members.monitor()),
        rank_(members.job_rank()),
        owned_(options.nccl == nullptr),
        may_abort_(owned_ || options.may_abort),
        can_survive_(members.job().survival() != nullptr) {
    int gpu = 0;
    check_cuda(cudaGetDevice(&gpu), "find the current GPU");
    const auto start = [lent = options.nccl, id = meet(members), size = members.size(),
                        rank = members.rank()](ncclComm_t& made) {
      made = lent;
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      return lent != nullptr ? ncclSuccess : ncclCommInitRankConfig(&made, size, id, rank, &config);
    };
    handle_.emplace(gpu, start, options.on_abort);
    try {
      if (may_abort_) failure_ = monitor_.on_failure([this] { handle_->end(ending::abort); });
      wait_for_start();
      // The owner of a borrowed one may be using it, and NCCL allows one thread at a time.
      if (owned_) tick_ = monitor_.on_tick([this] { look_for_errors(); });
    } catch (...) {
      finish();
      throw;
    }
  }
  nccl_connection(const nccl_connection&) = delete;
  nccl_connection& operator=(const nccl_connection&) = delete;
  ~nccl_connection() { finish(); }

  bool owned() const noexcept { return owned_; }

  /// Whether a full launch queue would keep a caller inside NCCL, where an abort would free the communicator under it.
  bool must_keep_queue_short() const noexcept {
    constexpr int first_with_launch_thread = 22300;
    int version = 0;
    ncclGetVersion(&version);
    return may_abort_ && (handle_->may_block() || version < first_with_launch_thread);
  }

  /// Makes NCCL calls through `calls(ncclComm_t)`, and returns once their work is on its stream.
  template <class Calls>
  void issue(const call& made, const Calls& calls) {
    monitor_.throw_if_failed();
    ncclResult_t result = handle_->use(calls);
    if (result == ncclInProgress)
      poll_until([&] { return (result = handle_->status()) != ncclInProgress || monitor_.failed(); });
    // NCCL's thread may yet queue the call, on tensors that the exception will free. The abort joins that thread.
    if (result == ncclInProgress && can_survive_)
      poll_until([&] { return handle_->has_reached(stage::ended); }, nccl_handle::patience);
    if (result != ncclSuccess) fail(result, describe(made));
  }

  void keep_registered(std::shared_ptr<void> memory) { handle_->keep(std::move(memory)); }

  /// Its work is complete, and it gets no more. `close` or the destructor then ends it in good order.
  void retire() noexcept {
    tick_ = {};
    is_retired_ = true;
  }

  /// Starts the end, and gives it a moment unless the peers have yet to hear of an exception. They may be waiting for
  /// this rank in a call that it never made, and learn so only as it leaves the job. So the destructor, which comes
  /// after that, does the rest of the waiting.
  void close() noexcept {
    start_end();
    if (is_retired_ || monitor_.failed()) wait_for_end(nccl_handle::patience);
  }

 private:
  using ending = nccl_handle::ending;
  using stage = nccl_handle::stage;
  using clock = std::chrono::steady_clock;

  /// Several times what NCCL takes when it waits for nothing.
  static constexpr double longest_end_seconds = 10;

  /// NCCL's start-up has no deadline, so the ranks first meet where there is one.
  ncclUniqueId meet(group& members) {
    ncclUniqueId id{};
    std::string mine(1, owned_ ? 'o' : 'b');
    if (owned_ && members.rank() == 0) {
      const ncclResult_t result = ncclGetUniqueId(&id);
      if (result != ncclSuccess) fail(result, "start-up");
      mine.append(reinterpret_cast<const char*>(&id), sizeof id);
    }
    const std::string told = members.decide(operation::connect, {}, mine, [&](const std::vector<std::string>& all) {
      for (std::size_t rank = 1; rank < all.size(); ++rank) {
        if (all[rank][0] == all[0][0]) continue;
        monitor_.raise(
            error(error_kind::mismatch, members.job_rank(static_cast<int>(rank)),
                  "differs from rank 0 in whether it lends an NCCL communicator; lend one on all ranks or on none"));
      }
      return all[0];
    });
    if (owned_) std::memcpy(&id, &told[1], sizeof id);
    return id;
  }

  static std::chrono::nanoseconds duration_of(double seconds) noexcept {
    return std::chrono::duration_cast<std::chrono::nanoseconds>(std::chrono::duration<double>(std::min(seconds, 1e9)));
  }

  /// A launcher that can go on puts out the rank that a timeout names, and this one only tells of the trouble.
  void wait_for_start() {
    const double limit = monitor_.timeout_seconds();
    if (!poll_until([&] { return handle_->has_reached(stage::running) || monitor_.failed(); }, duration_of(limit))) {
      monitor_.raise(error(can_survive_ ? error_kind::system : error_kind::timeout, rank_,
                           concat("NCCL did not connect the ranks within ", limit,
                                  " s; see what NCCL_DEBUG=INFO prints, and check NCCL_SOCKET_IFNAME")));
    }
    monitor_.throw_if_failed();
    if (const ncclResult_t result = handle_->start_result(); result != ncclSuccess)
      fail(result, "start-up, which needs a GPU of its own for each rank");
  }

  error error_from(ncclResult_t result, const std::string& where) const {
    const std::string detail = ncclGetLastError(nullptr);
    return {error_kind::system, rank_,
            concat("NCCL failed in ", where, ": ", ncclGetErrorString(result),
                   detail.empty() ? "" : " (" + detail + ")", "; NCCL_DEBUG=WARN prints more")};
  }

  /// A broken connection usually follows from a peer's death, which the monitor is about to name.
  static bool may_follow_a_death(ncclResult_t result) noexcept {
    return result == ncclRemoteError || result == ncclSystemError;
  }

  [[noreturn]] LOCKSTEP_DETAIL_COLD void fail(ncclResult_t result, const std::string& where) {
    if (may_follow_a_death(result)) poll_until([&] { return monitor_.failed(); }, nccl_handle::patience);
    monitor_.raise(error_from(result, where));
  }

  /// On the monitor's thread.
  void look_for_errors() {
    const ncclResult_t status = handle_->status_if_free();
    if (status == ncclSuccess || status == ncclInProgress) return;
    const auto now = clock::now();
    report_at_ = std::min(report_at_, may_follow_a_death(status) ? now + nccl_handle::patience : now);
    if (now >= report_at_) monitor_.report(error_from(status, "the background"));
  }

  void start_end() noexcept {
    if (std::exchange(is_ending_, true)) return;
    end_started_ = clock::now();
    tick_ = {};
    if (!owned_) failure_ = {};
    if (is_retired_ && !monitor_.failed()) {
      handle_->end(owned_ ? ending::destroy : ending::let_go);
    } else {
      handle_->end(may_abort_ ? ending::abort : ending::let_go);
      // The program hears of the abort before it goes on, unless NCCL has never come back from its start-up.
      if (!owned_ || handle_->has_reached(stage::running))
        poll_until([&] { return handle_->has_reached(stage::aborting); });
    }
    handle_->drop_callback();
  }

  bool wait_for_end(std::chrono::nanoseconds limit) const noexcept {
    return poll_until([&] { return handle_->has_reached(stage::ended); }, end_started_ + limit - clock::now());
  }

  void finish() noexcept {
    start_end();
    const double limit = std::clamp(monitor_.timeout_seconds(), 1.0, longest_end_seconds);
    // Destroying waits only for peers, and one that is still at work is no fault.
    if (wait_for_end(duration_of(limit)) || handle_->has_reached(stage::destroying)) return;
    monitor_.warn(concat("warning: rank ", rank_.value(), ": NCCL has not ended its communicator after ", limit,
                         " s, so that is leaked; NCCL waits for the host's other ranks, and for every graph that "
                         "captured a call: destroy such graphs before the communicator"));
  }

  detail::monitor& monitor_;
  global_rank rank_;
  bool owned_;
  bool may_abort_;
  bool can_survive_;
  bool is_retired_ = false;
  bool is_ending_ = false;
  clock::time_point end_started_;
  clock::time_point report_at_ = clock::time_point::max();
  std::optional<nccl_handle> handle_;
  subscription failure_;
  subscription tick_;
};

}  // namespace lockstep::detail
