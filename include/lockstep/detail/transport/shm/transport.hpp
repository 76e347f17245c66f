// The Transport for the processes or threads of one host. docs/architecture.md gives the contract.
#pragma once

#include <memory>
#include <vector>

#include "lockstep/detail/device/host/device.hpp"
#include "lockstep/detail/transport/shm/messages.hpp"
#include "lockstep/detail/transport/shm/reduction.hpp"

namespace lockstep::detail {

class shm_transport {
 public:
  using device_type = host_device;
  static constexpr bool reduces_slices = true;

  explicit shm_transport(job& owner) : device_(owner.size() > 1 && state_of(owner).spare_cores > 0) {
    job_state& state = state_of(owner);
    if (!state.single_host) {
      throw error(error_kind::launch,
                  "this job spans hosts, but lockstep::host::connect joins the ranks of one host only; use "
                  "lockstep::mpi::connect for CPUs, which needs a build with MPI, or lockstep::cuda::connect for GPUs");
    }
    if (owner.size() > 1) link_ = std::make_unique<link>(owner, shm::segment::open(owner));
    state.announce("cpu", "shared memory");
  }

  shm_transport(const shm_transport&) = delete;
  shm_transport& operator=(const shm_transport&) = delete;
  ~shm_transport() { device_.cancel(); }

  device_type& device() noexcept { return device_; }

  /// Null where any memory is reduced in place: in a world of one, or of threads.
  std::shared_ptr<shm::heap> heap() const noexcept { return link_ ? link_->heap : nullptr; }

  void verify() const noexcept {}
  void barrier(const call& made) { link_->rounds.open(made); }
  void all_reduce(const call& made, slice inout) { run(made, {only(inout), std::nullopt}); }
  void reduce(const call& made, slice inout) { run(made, {only(inout), root_owns_all(made), true, false}); }
  void broadcast(const call& made, slice inout) { run(made, {only(inout), root_owns_all(made), false, true}); }

  void reduce_scatter(const call& made, slice whole, void* mine, partition parts) {
    run(made, {only(whole), parts, true, false, 1, mine});
  }

  void all_gather(const call& made, const void* mine, slice whole, partition parts) {
    const slice own = parts.part_of(whole, link_->rounds.rank());
    copy_bytes(own.data, mine, own.bytes());
    run(made, {only(whole), parts, false, true});
  }

  void all_to_all(const call& made, slice out, partition sent, slice in, partition received) {
    shm::all_to_all(link_->rounds, made, out, sent, in, received);
  }

  void send(const call& made, slice out) { shm::send(link_->rounds, made, out); }
  void receive(const call& made, slice in) { shm::receive(link_->rounds, made, in); }

  // Scaling, packing, reducing and unpacking in one pass. The reductions return whether a result is non-finite.

  bool all_reduce_slices(const call& made, slice_list inout, double scale) {
    return run(made, {inout, std::nullopt, true, true, scale, nullptr, true});
  }
  bool reduce_scatter_slices(const call& made, slice_list inout, partition parts, double scale) {
    return run(made, {inout, parts, true, false, scale, nullptr, true});
  }
  void all_gather_slices(const call& made, slice_list inout, partition parts) {
    run(made, {inout, parts, false, true});
  }

 private:
  struct link {
    link(job& owner, const std::shared_ptr<shm::segment>& shared)
        : heap(state_of(owner).ranks_are_threads
                   ? nullptr
                   : std::make_shared<shm::heap>(shared, owner.rank().value(), owner.size())),
          rounds(owner, shared),
          reduction(rounds, heap.get()) {
      state_of(owner).training.transport_bytes = shared->control_bytes() / static_cast<std::size_t>(owner.size());
    }

    std::shared_ptr<shm::heap> heap;
    shm::rounds rounds;
    shm::reduction reduction;
  };

  bool run(const call& made, const shm::reduction_request& request) { return link_->reduction.run(made, request); }

  partition root_owns_all(const call& made) {
    return all_at(made.signature.root, link_->rounds.size(), made.signature.count, offsets_);
  }

  device_type device_;
  std::unique_ptr<link> link_;
  std::vector<std::size_t> offsets_;
};

}  // namespace lockstep::detail
