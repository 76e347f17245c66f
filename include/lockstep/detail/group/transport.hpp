// What moves and reduces a group's data. Shared memory, the hierarchy of hosts and NCCL each implement it.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail {

class network;

namespace shm {
class heap;
}  // namespace shm

/// One of the sends and receives that are posted together. Its call says which it is, and with which member.
struct transfer {
  static constexpr std::size_t none = SIZE_MAX;

  const call* made = nullptr;
  slice data;
  std::size_t follows = none;  ///< The transfer before it in the same direction with the same member.

  bool sends() const noexcept { return made->signature.kind == operation::send; }
  int peer() const noexcept { return made->root; }
};

/// Fails the job unless a receive fits the send that has arrived for it.
inline void require_match(const group& members, const call_signature& sent, const call& receive) {
  const call_signature& expected = receive.signature;
  if (sent.count == expected.count && sent.type == expected.type && orders_agree(sent.order(), expected.order()))
    return;
  members.monitor().raise(
      error(error_kind::mismatch, members.job_rank(receive.root),
            concat("called ", describe(sent), ", but rank ", members.job_rank().value(), " called ", describe(receive),
                   members.suffix(), "; both sides must give the same size and dtype, and one layout")));
}

/// Collectives that scale, pack, reduce and unpack lists of slices in one pass, so that buckets need no flat buffer.
/// The reductions sum `scale` times each member's slices, and return whether a result is infinite or NaN.
/// What crosses between hosts does so as `wire`.
class fused_collectives {
 public:
  virtual bool all_reduce_slices(const call& made, slice_list inout, double scale, dtype wire) = 0;
  virtual bool reduce_scatter_slices(const call& made, slice_list inout, partition parts, double scale, dtype wire) = 0;
  virtual void all_gather_slices(const call& made, slice_list inout, partition parts) = 0;
  virtual bool spans_hosts() const noexcept { return false; }

 protected:
  ~fused_collectives() = default;
};

/// Where some data lies in the memory of a device allocator.
struct pooled_place {
  std::size_t slab = 0;  ///< Counted in the order of their making.
  std::size_t offset = 0;
  std::size_t padding = 0;  ///< The bytes after the data that belong to nobody.
};

/// Several sums for the price of one launch, and the memory in which they run fastest.
template <class Stream>
class grouped_collectives {
 public:
  /// Sums each of `runs` in place, on one of the device's streams. Every member must give the same counts and dtypes.
  virtual void all_reduce_together(const call& made, slice_list runs, Stream stream) = 0;

  virtual bool is_pooled(const void* data) const = 0;
  virtual std::optional<pooled_place> place_in_pool(const slice& data) const = 0;
  /// From then on, a run in that slab must have the same place on every member.
  virtual void register_slab(std::size_t slab) = 0;

 protected:
  ~grouped_collectives() = default;
};

/// A transport borrows its group, and owns a device with a queue for that group alone.
///
/// The operations are called inside a task of that device, with its memory, one at a time, and never in a group of
/// one. Each comes with its call, which is already in the group's log and names the reduction and the root. A transport
/// either compares the members' calls before it returns data, or leaves that to `verify`. It keeps no deadline: it
/// waits until the monitor says that the job has failed, and then throws the cause.
template <class Device>
class transport {
 public:
  transport() = default;
  transport(const transport&) = delete;
  transport& operator=(const transport&) = delete;
  virtual ~transport() = default;

  virtual Device& device() noexcept = 0;

  /// Outside a task, on every member, each with the group that its `split` gave. Blocks.
  virtual std::unique_ptr<transport> split(group& part) = 0;
  /// Outside a task, once the queue is done. Returns when all calls so far are known to have matched.
  virtual void verify(call_site site) = 0;

  virtual void barrier(const call& made) = 0;
  /// Every member gets the same bits.
  virtual void all_reduce(const call& made, slice inout) = 0;
  /// Only the root's `inout` changes.
  virtual void reduce(const call& made, slice inout) = 0;
  virtual void broadcast(const call& made, slice inout) = 0;
  /// For these two the parts may be uneven, and `mine` may be this member's own part of `whole`.
  virtual void reduce_scatter(const call& made, slice whole, void* mine, partition parts) = 0;
  virtual void all_gather(const call& made, const void* mine, slice whole, partition parts) = 0;
  /// Also serves gather and scatter.
  virtual void all_to_all(const call& made, slice out, partition sent, slice in, partition received) = 0;
  /// No transfer waits for another, except for the one that it `follows`. None names this member itself.
  virtual void send_receive(span<const transfer> transfers) = 0;

  /// The memory of `host::allocator`. Null where that is ordinary memory.
  virtual std::shared_ptr<shm::heap> heap() const noexcept { return nullptr; }
  /// What joins the group's hosts. Null on one host, and for GPUs.
  virtual detail::network* network_between_hosts() noexcept { return nullptr; }
  /// Null for a transport that needs its buckets in a flat buffer.
  virtual fused_collectives* fused() noexcept { return nullptr; }
  virtual grouped_collectives<typename Device::stream_type>* grouped() noexcept { return nullptr; }
};

}  // namespace lockstep::detail
