// One rank's dealings with its peers: joining, connecting, closing, and what NCCL's kernels do on the streams' threads.
// Collectives hang until they are aborted if they differ in kind, root, bytes, grouping or registration. Those that
// differ only in type or operation complete with nonsense.
#pragma once

#include <csignal>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "cuda/standin/nccl_fabric.hpp"
#include "cuda/standin/nccl_transfer.hpp"
#include "lockstep/detail/base/hash.hpp"

namespace standin {

/// What blocks here ends when the rank is aborted, and then returns false.
class endpoint {
 public:
  static inline std::atomic<bool> spoils_sends{false};

  endpoint(std::shared_ptr<fabric> links, int rank, int size, std::uint64_t host, int gpu)
      : links_(std::move(links)), rank_(rank), size_(size), own_(links_->at(rank)) {
    own_.host = host;
    own_.gpu = gpu;
    own_.process = ::getpid();
    ring_all();
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  int gpu() const { return own_.gpu; }

  bool wait_for_all_to_join() const {
    return wait_for_all([&](int peer) { return links_->at(peer).process != 0; });
  }

  bool finds_a_shared_gpu() const {
    std::set<std::pair<std::uint64_t, int>> gpus;
    for (int peer = 0; peer < size_; ++peer) gpus.emplace(links_->at(peer).host, links_->at(peer).gpu);
    return static_cast<int>(gpus.size()) < size_;
  }

  /// Whether these transfers need no connection that this rank has not asked for before.
  bool is_connected(const std::vector<transfer>& group) const {
    return std::all_of(group.begin(), group.end(), [&](const transfer& each) { return own_side(each).load(); });
  }

  /// Waits until the peers have asked for the same connections.
  bool connect(const std::vector<transfer>& group) const {
    if (is_connected(group)) return true;
    for (const transfer& each : group) own_side(each) = true;
    ring_all();
    return std::all_of(group.begin(), group.end(), [&](const transfer& each) {
      if (each.is_collective()) return wait_for_all([&](int peer) { return links_->at(peer).connected.load(); });
      const fabric::channel& path = channel_of(each);
      return wait([&] { return path.sender_connected && path.receiver_connected; });
    });
  }

  void connect_ahead() {
    own_.connected = true;
    ring_all();
  }

  /// One launch. Its collectives go one at a time, and so do its messages on each channel.
  void run(const std::vector<transfer>& group) {
    const std::lock_guard one_at_a_time(running_);
    std::vector<progress> steps;
    std::uint64_t signature = 0;
    for (const transfer& each : group) {
      steps.push_back({&each});
      if (!each.is_collective()) continue;
      for (const std::size_t fact : {static_cast<std::size_t>(each.kind), each.bytes(),
                                     static_cast<std::size_t>(each.root), static_cast<std::size_t>(each.registered)})
        signature = lockstep::detail::fold(signature, fact);
    }
    wait([&] {
      std::set<const void*> busy;
      for (progress& step : steps) {
        const void* const lane = &own_side(*step.call);
        if (step.done || busy.count(lane) != 0) continue;
        step.done = !own_.cut && advance(step, signature);
        if (!step.done) busy.insert(lane);
      }
      return busy.empty();
    });
    if (has_spoilt_send_) {
      // Time for the receiver to act on it.
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      std::raise(SIGKILL);
    }
  }

  void cut() { own_.cut = true; }

  void abort() {
    own_.aborted = true;
    links_->ring(rank_);
  }

  void close() {
    own_.closed = true;
    ring_all();
  }

  /// For those on this host, which hold connections to this rank's proxy thread. Not even an abort ends this wait.
  void wait_for_peers_to_close() const {
    const auto has_closed = [&](int peer) {
      const fabric::member& other = links_->at(peer);
      return other.process == 0 || other.closed || other.host != own_.host || links_->has_died(peer);
    };
    links_->wait(rank_, [&] { return holds_for_all(has_closed); });
  }

 private:
  struct progress {
    const transfer* call;
    bool offered = false;
    bool done = false;
  };

  void ring_all() const {
    for (int peer = 0; peer < size_; ++peer) links_->ring(peer);
  }

  template <class Holds>
  bool holds_for_all(const Holds& holds) const {
    for (int peer = 0; peer < size_; ++peer) {
      if (!holds(peer)) return false;
    }
    return true;
  }

  template <class Done>
  bool wait(const Done& done) const {
    links_->wait(rank_, [&] { return own_.aborted || done(); });
    return !own_.aborted;
  }

  template <class Holds>
  bool wait_for_all(const Holds& holds) const {
    return wait([&] { return holds_for_all(holds); });
  }

  bool is_up(int peer) const { return !links_->at(peer).cut && !links_->at(peer).aborted; }

  fabric::channel& channel_of(const transfer& message) const {
    return message.kind == transfer_kind::send ? links_->between(rank_, message.root)
                                               : links_->between(message.root, rank_);
  }

  std::atomic<bool>& own_side(const transfer& call) const {
    if (call.is_collective()) return own_.connected;
    return call.kind == transfer_kind::send ? channel_of(call).sender_connected : channel_of(call).receiver_connected;
  }

  /// Does what it can without waiting, and says whether that was all.
  bool advance(progress& step, std::uint64_t signature) {
    const bool is_new = !std::exchange(step.offered, true);
    if (step.call->is_collective()) return advance_collective(*step.call, is_new, signature);
    return step.call->kind == transfer_kind::send ? advance_send(*step.call, is_new) : advance_receive(*step.call);
  }

  /// Nothing is buffered: a send ends when its receive has.
  bool advance_send(const transfer& call, bool is_new) {
    fabric::channel& path = channel_of(call);
    if (is_new) {
      links_->write(fabric::message_slot(rank_, call.root), call.from, call.bytes());
      if (spoils_sends) spoil(call);
      path.bytes = call.bytes();
      ++path.sent;
      links_->ring(call.root);
    }
    return path.received == path.sent;
  }

  void spoil(const transfer& send) {
    std::string bytes(static_cast<const char*>(send.from), send.bytes());
    bytes.back() = static_cast<char>(~bytes.back());
    links_->write(fabric::message_slot(rank_, send.root), bytes.data(), bytes.size());
    has_spoilt_send_ = true;
  }

  bool advance_receive(const transfer& call) {
    fabric::channel& path = channel_of(call);
    if (path.received == path.sent || path.bytes != call.bytes() || !is_up(call.root)) return false;
    links_->read(fabric::message_slot(call.root, rank_), 0, call.to, call.bytes());
    ++path.received;
    links_->ring(call.root);
    return true;
  }

  bool advance_collective(const transfer& call, bool is_new, std::uint64_t signature) {
    if (is_new) {
      links_->write(fabric::input_slot(rank_), call.from, call.bytes_read(rank_, size_));
      own_.signature = signature;
      ++own_.collectives_offered;
      if (rank_ != 0) links_->ring(0);
    }
    const auto agrees = [&](int peer) {
      const fabric::member& other = links_->at(peer);
      return other.collectives_offered == own_.collectives_offered && other.signature == signature && is_up(peer);
    };
    if (rank_ == 0 && holds_for_all(agrees)) compute(call);
    if (links_->at(0).collectives_done != own_.collectives_offered) return false;
    const std::size_t part = call.kind == transfer_kind::reduce_scatter ? static_cast<std::size_t>(rank_) : 0;
    links_->read(fabric::result_slot, part * call.bytes(), call.to, call.bytes_written(rank_, size_));
    return true;
  }

  /// Rank 0 does it for all.
  void compute(const transfer& call) {
    std::vector<std::vector<char>> inputs(static_cast<std::size_t>(size_));
    std::vector<transfer> calls;
    for (std::vector<char>& input : inputs) {
      const auto peer = static_cast<int>(calls.size());
      input.resize(call.bytes_read(peer, size_));
      links_->read(fabric::input_slot(peer), 0, input.data(), input.size());
      calls.push_back(call);
      calls.back().from = input.data();
    }
    const std::vector<char> result = result_of(calls);
    links_->write(fabric::result_slot, result.data(), result.size());
    ++own_.collectives_done;
    for (int peer = 1; peer < size_; ++peer) links_->ring(peer);
  }

  std::shared_ptr<fabric> links_;
  int rank_;
  int size_;
  fabric::member& own_;
  std::mutex running_;
  bool has_spoilt_send_ = false;
};

}  // namespace standin
