// Numbers and records each call, and hands it to the transport. A world of one never gets that far.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/control/call_log.hpp"
#include "lockstep/detail/device/device_clock.hpp"
#include "lockstep/job.hpp"

namespace lockstep::detail {

struct call_context {
  purpose reason = purpose::user;
  call_site site;
  std::uint64_t tag = 0;
};

/// The operations are called inside a task of the device, with the device's memory.
template <class Transport>
class channel {
 public:
  using device_type = typename Transport::device_type;
  using stream_type = typename device_type::stream_type;

  template <class... Arguments>
  explicit channel(lockstep::job& job, Arguments&&... arguments)
      : job_(job),
        state_(state_of(job)),
        rank_(job.rank().value()),
        size_(job.size()),
        transport_(job, std::forward<Arguments>(arguments)...) {}

  lockstep::job& job() const noexcept { return job_; }
  detail::monitor& monitor() const noexcept { return state_.monitor; }
  Transport& transport() noexcept { return transport_; }
  device_type& device() noexcept { return transport_.device(); }
  device_clock<device_type>& clock() noexcept { return clock_; }
  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }
  stream_type stream() const noexcept { return stream_; }
  void set_stream(stream_type stream) noexcept { stream_ = stream; }

  /// 0 for the first model bound to this connection, then 1, and so on.
  std::uint64_t number_binding() noexcept { return bindings_++; }

  /// Throws a usage error in this rank's name. The job goes on if the caller catches it.
  template <class... Pieces>
  [[noreturn]] LOCKSTEP_DETAIL_COLD void refuse(const Pieces&... pieces) const {
    throw error(error_kind::usage, global_rank(rank_), concat(pieces...));
  }

  /// Outside a task: blocks until all calls so far are done and known to have matched.
  void check() {
    monitor().throw_if_failed();
    device().wait();
    if (size_ > 1) transport_.verify();
  }

  void barrier(const call_context& context) {
    make(context, operation::barrier, {nullptr, 0, dtype::u8}, [&](const call& made) { transport_.barrier(made); });
  }

  void all_reduce(const call_context& context, slice inout, reduce_op op) {
    make(context, operation::all_reduce, inout, [&](const call& made) { transport_.all_reduce(made, inout); }, op);
  }

  void reduce(const call_context& context, slice inout, reduce_op op, int root) {
    make(context, operation::reduce, inout, [&](const call& made) { transport_.reduce(made, inout); }, op, root);
  }

  void broadcast(const call_context& context, slice inout, int root) {
    const auto send = [&](const call& made) { transport_.broadcast(made, inout); };
    make(context, operation::broadcast, inout, send, reduce_op::sum, root);
  }

  void reduce_scatter(const call_context& context, slice whole, void* mine, partition parts, reduce_op op) {
    const auto send = [&](const call& made) { transport_.reduce_scatter(made, whole, mine, parts); };
    if (!make(with_layout(context, parts), operation::reduce_scatter, whole, send, op)) copy(mine, whole.data, whole);
  }

  void all_gather(const call_context& context, const void* mine, slice whole, partition parts) {
    const auto send = [&](const call& made) { transport_.all_gather(made, mine, whole, parts); };
    if (!make(with_layout(context, parts), operation::all_gather, whole, send)) copy(whole.data, mine, whole);
  }

  /// Also makes a gather or a scatter, as `kind` and `root` say. `agreed` is a count that all ranks share.
  void all_to_all(const call_context& context, slice out, partition sent, slice in, partition received,
                  operation kind = operation::all_to_all, int root = -1, std::size_t agreed = 0) {
    std::uint64_t balance = 0;
    for (int peer = 0; peer < size_; ++peer) {
      balance += pair_hash(rank_, peer, sent.count(peer)) - pair_hash(peer, rank_, received.count(peer));
    }
    const auto send = [&](const call& made) { transport_.all_to_all(made, out, sent, in, received); };
    if (!make(context, kind, {nullptr, agreed, out.type}, send, reduce_op::sum, root, balance, out.bytes()))
      copy(in.data, out.data, in);
  }

  void send(const call_context& context, slice out, int peer) {
    make(context, operation::send, out, [&](const call& made) { transport_.send(made, out); }, reduce_op::sum, peer);
  }

  void receive(const call_context& context, slice in, int peer) {
    const auto take = [&](const call& made) { transport_.receive(made, in); };
    make(context, operation::receive, in, take, reduce_op::sum, peer);
  }

  /// Logs a call on `data`'s count and dtype while `perform(call)` runs. False in a world of one.
  /// `bytes` is what it moves, where that is not `data`.
  template <class Perform>
  bool make(const call_context& context, operation kind, const slice& data, const Perform& perform,
            reduce_op op = reduce_op::sum, int root = -1, std::uint64_t balance = 0, std::size_t bytes = 0) {
    monitor().throw_if_failed();
    if (size_ == 1) return false;
    const std::uint64_t tag = (context.tag & own_tag_mask) | number_ << connection_shift;
    call made{{0, data.count, tag, root, kind, context.reason, op, data.type}, context.site, balance};
    state_.calls.enter(made);
    const leave_on_exit guard{state_.calls};
    const bool may_hide = context.reason == purpose::bucket || context.reason == purpose::step_begin;
    // A graph holds compute too.
    const open_span timed = kind == operation::replay
                                ? open_span{}
                                : state_.timer.open(&clock_, may_hide ? span_kind::gradient_call : span_kind::call,
                                                    nullptr, bytes != 0 ? bytes : data.bytes());
    perform(made);
    state_.timer.close(timed, nullptr);
    return true;
  }

 private:
  struct leave_on_exit {
    call_log& calls;
    ~leave_on_exit() { calls.leave(); }
  };

  static std::uint64_t pair_hash(int from, int to, std::size_t count) noexcept {
    return fold(static_cast<std::uint64_t>(from) << 32U | static_cast<std::uint64_t>(to), count);
  }

  /// The user's uneven counts must agree too. The library's own follow from what set-up has checked.
  static call_context with_layout(call_context context, partition parts) noexcept {
    if (context.reason == purpose::user && !parts.is_even()) {
      for (int rank = 0; rank < parts.ranks(); ++rank) context.tag = fold(context.tag, parts.count(rank));
    }
    return context;
  }

  void copy(void* to, const void* from, const slice& extent) {
    if (to != from && extent.count != 0) device().copy(to, from, extent.bytes());
  }

  lockstep::job& job_;
  job_state& state_;
  int rank_;
  int size_;
  std::uint64_t number_ = state_.connections++;
  std::uint64_t bindings_ = 0;
  stream_type stream_{};
  Transport transport_;
  device_clock<device_type> clock_{transport_.device(), state_.timer};
};

/// Makes `memory` hold at least `bytes`, without keeping its contents. Returns its address.
template <class Device>
void* reserve(Device& device, typename Device::memory& memory, std::size_t bytes) {
  if (memory.size() < bytes) {
    memory = {};
    memory = device.allocate(bytes);
  }
  return memory.data();
}

}  // namespace lockstep::detail
