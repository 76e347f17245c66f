// The life of one ncclComm_t: start-up under the deadline, calls, asynchronous errors, abort and shutdown.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/cuda/options.hpp"
#include "lockstep/detail/device/cuda/poll.hpp"
#include "lockstep/detail/device/cuda/runtime.hpp"
#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/os/fork.hpp"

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
        on_abort_(options.on_abort),
        handle_(options.nccl) {
    check_cuda(cudaGetDevice(&gpu_), "find the current GPU");
    const ncclUniqueId id = meet(members);
    failure_ = monitor_.on_failure([this] { start_abort(); });
    try {
      if (owned_) initialise(id, members);
      tick_ = monitor_.on_tick([this] { look_for_errors(); });
    } catch (...) {
      finish(false);
      throw;
    }
  }
  nccl_connection(const nccl_connection&) = delete;
  nccl_connection& operator=(const nccl_connection&) = delete;
  ~nccl_connection() { finish(is_retired_); }

  bool owned() const noexcept { return owned_; }

  /// Makes NCCL calls through `calls(ncclComm_t)`, and returns once their work is on its stream.
  template <class Calls>
  void issue(const call& made, const Calls& calls) {
    const ncclResult_t result = settle(with_handle(calls));
    if (result != ncclSuccess) fail(result, describe(made));
  }

  /// Its work is complete, and it gets no more. The destructor finishes it.
  void retire() noexcept {
    tick_ = {};
    is_retired_ = true;
  }

  /// Gives up the communicator: in good order if its work is `complete` and the job is sound.
  void finish(bool complete) noexcept {
    tick_ = {};
    failure_ = {};
    if (aborter_.joinable()) aborter_.join();
    if (complete && !monitor_.failed()) {
      if (!owned_) handle_ = nullptr;
      // Finalising may wait for peers, and they may be waiting for this rank in a call that it never made.
      const auto finalize = [](ncclComm_t handle) { return ncclCommFinalize(handle); };
      if (owned_ && settle(with_handle(finalize), patience) == ncclSuccess) ncclCommDestroy(handle_.exchange(nullptr));
    }
    abort();
  }

 private:
  /// Longer than a healthy rank spends inside one NCCL call, or the monitor needs to name a lost rank.
  static constexpr std::chrono::seconds patience{1};

  /// NCCL's start-up has no deadline, so the ranks first meet where there is one.
  ncclUniqueId meet(group& members) {
    ncclUniqueId id{};
    std::string mine(1, owned_ ? 'o' : 'b');
    if (owned_ && members.rank() == 0) {
      const ncclResult_t result = ncclGetUniqueId(&id);
      if (result != ncclSuccess) fail(result, "start-up");
      mine.append(reinterpret_cast<const char*>(&id), sizeof id);
    }
    const std::vector<std::string> all = members.all_gather(operation::connect, {}, mine);
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank][0] == all[0][0]) continue;
      monitor_.raise(
          error(error_kind::mismatch, members.job_rank(static_cast<int>(rank)),
                "differs from rank 0 in whether it lends an NCCL communicator; lend one on all ranks or on none"));
    }
    if (owned_) std::memcpy(&id, &all[0][1], sizeof id);
    return id;
  }

  void initialise(const ncclUniqueId& id, const group& members) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result = ncclSuccess;
    {
      const std::lock_guard lock(mutex_);
      ncclComm_t handle = nullptr;
      result = ncclCommInitRankConfig(&handle, members.size(), id, members.rank(), &config);
      handle_ = handle;
    }
    const std::chrono::duration<double> deadline(std::min(monitor_.timeout_seconds(), 1e9));
    result = settle(result, std::chrono::duration_cast<std::chrono::nanoseconds>(deadline));
    if (result == ncclInProgress) {
      monitor_.raise(error(error_kind::timeout, rank_,
                           concat("NCCL did not connect the ranks within ", deadline.count(),
                                  " s; see what NCCL_DEBUG=INFO prints, and check NCCL_SOCKET_IFNAME")));
    }
    if (result != ncclSuccess) fail(result, "start-up, which needs a GPU of its own for each rank");
  }

  template <class Calls>
  ncclResult_t with_handle(const Calls& calls) {
    const std::lock_guard lock(mutex_);
    ncclComm_t handle = handle_;
    return handle == nullptr || monitor_.failed() ? ncclInvalidUsage : calls(handle);
  }

  static ncclResult_t status_of(ncclComm_t handle) noexcept {
    ncclResult_t status = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError(handle, &status);
    return result == ncclSuccess ? status : result;
  }

  ncclResult_t settle(ncclResult_t result, std::chrono::nanoseconds limit = std::chrono::nanoseconds::max()) {
    if (result == ncclInProgress)
      poll_until([&] { return (result = with_handle(status_of)) != ncclInProgress; }, limit);
    return result;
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
    if (may_follow_a_death(result)) poll_until([&] { return monitor_.failed(); }, patience);
    monitor_.raise(error_from(result, where));
  }

  /// On the monitor's thread, which must never wait for a thread that is inside NCCL.
  void look_for_errors() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || handle_ == nullptr || monitor_.failed()) return;
    const ncclResult_t status = status_of(handle_);
    lock.unlock();
    if (status == ncclSuccess || status == ncclInProgress) return;
    const auto now = std::chrono::steady_clock::now();
    report_at_ = std::min(report_at_, may_follow_a_death(status) ? now + patience : now);
    if (now >= report_at_) monitor_.report(error_from(status, "the background"));
  }

  /// An abort waits for captured graphs to be destroyed, so neither the monitor nor the program can run it.
  void start_abort() {
    if (!may_abort_ || abort_started_.exchange(true)) return;
    aborter_ = std::thread([this] {
      cudaSetDevice(gpu_);  // A new thread starts on GPU 0, which is another rank's.
      abort();
    });
  }

  void abort() noexcept {
    // A blocking communicator can keep the lock inside NCCL for ever, and only an abort gets it out.
    const bool locked = poll_until([&] { return mutex_.try_lock(); }, patience);
    ncclComm_t handle = handle_.exchange(nullptr);
    if (locked) mutex_.unlock();
    if (handle == nullptr || !may_abort_) return;
    if (on_abort_) on_abort_();
    ncclCommAbort(handle);
  }

  detail::monitor& monitor_;
  global_rank rank_;
  int gpu_ = 0;
  bool is_retired_ = false;
  bool owned_;
  bool may_abort_;
  std::function<void()> on_abort_;
  std::mutex mutex_;  // Held inside NCCL.
  std::atomic<ncclComm_t> handle_;
  std::atomic<bool> abort_started_{false};
  std::chrono::steady_clock::time_point report_at_ = std::chrono::steady_clock::time_point::max();
  std::thread aborter_;
  subscription failure_;
  subscription tick_;
  /// A forked child must neither abort its parent's communicator nor wait for a thread that it lacks.
  fork_hook on_fork_{[this] {
    handle_ = nullptr;
    renew(mutex_, aborter_);
  }};
};

}  // namespace lockstep::detail
