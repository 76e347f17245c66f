// The transport for the processes or threads of one host. Each group has a segment of its own.
#pragma once

#include <memory>
#include <vector>

#include "lockstep/detail/device/host/device.hpp"
#include "lockstep/detail/transport/shm/all_to_all.hpp"
#include "lockstep/detail/transport/shm/peers.hpp"

namespace lockstep::detail {

class shm_transport : public transport<host_device>, private fused_collectives {
 public:
  /// On every member, and blocks. With a `progress_thread`, buckets are reduced while the caller computes.
  LOCKSTEP_DETAIL_COLD shm_transport(group& members, bool progress_thread)
      : progress_thread_(progress_thread), device_(progress_thread && members.size() > 1) {
    if (members.size() > 1) peers_ = std::make_unique<shm::peers>(members);
    members.announce("cpu, shared memory", 0, peers_ ? peers_->own_bytes() : 0);
  }

  ~shm_transport() override { device_.cancel(); }

  /// Null where any memory is reduced in place: in a group of one, or of threads.
  std::shared_ptr<shm::heap> heap() const noexcept override { return peers_ ? peers_->heap : nullptr; }

  host_device& device() noexcept override { return device_; }
  fused_collectives* fused() noexcept override { return this; }

  LOCKSTEP_DETAIL_COLD std::unique_ptr<transport> split(group& part) override {
    return std::make_unique<shm_transport>(part, progress_thread_);
  }

  /// The first round of every call compares the signatures.
  void verify(call_site /*site*/) override {}

  void barrier(const call& made) override { peers_->rounds.open(made); }
  void all_reduce(const call& made, slice inout) override { run(made, {only(inout), std::nullopt}); }
  void reduce(const call& made, slice inout) override { run(made, {only(inout), root_owns_all(made), true, false}); }
  void broadcast(const call& made, slice inout) override { run(made, {only(inout), root_owns_all(made), false, true}); }

  void reduce_scatter(const call& made, slice whole, void* mine, partition parts) override {
    run(made, {only(whole), parts, true, false, 1, mine});
  }

  void all_gather(const call& made, const void* mine, slice whole, partition parts) override {
    const slice own = parts.part_of(whole, peers_->rounds.rank());
    copy_bytes(own.data, mine, own.bytes());
    run(made, {only(whole), parts, false, true});
  }

  void all_to_all(const call& made, slice out, partition sent, slice in, partition received) override {
    shm::all_to_all(
        peers_->rounds, made, [&](int to) { return sent.part_of(out, to); },
        [&](int from) { return received.part_of(in, from); });
  }

  void send_receive(span<const transfer> transfers) override { peers_->messages.run(transfers); }

 private:
  bool all_reduce_slices(const call& made, slice_list inout, double scale, dtype /*wire*/) override {
    return run(made, {inout, std::nullopt, true, true, scale, nullptr, true});
  }
  bool reduce_scatter_slices(const call& made, slice_list inout, partition parts, double scale,
                             dtype /*wire*/) override {
    return run(made, {inout, parts, true, false, scale, nullptr, true});
  }
  void all_gather_slices(const call& made, slice_list inout, partition parts) override {
    run(made, {inout, parts, false, true});
  }

  bool run(const call& made, const shm::reduction_request& request) { return peers_->reduction.run(made, request); }

  partition root_owns_all(const call& made) {
    return all_at(made.root, peers_->rounds.size(), made.signature.count, offsets_);
  }

  bool progress_thread_;
  host_device device_;
  std::unique_ptr<shm::peers> peers_;
  std::vector<std::size_t> offsets_;
};

}  // namespace lockstep::detail
