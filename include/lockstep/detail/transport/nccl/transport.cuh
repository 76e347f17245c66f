// The transport over NCCL. A call returns once its work is on the device's queue; the monitor compares
// the ranks' calls beside the data path, and a failure aborts the communicator.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "lockstep/detail/device/cuda/device.cuh"
#include "lockstep/detail/group/transport.hpp"
#include "lockstep/detail/transport/nccl/calls.hpp"
#include "lockstep/detail/transport/nccl/connection.hpp"
#include "lockstep/detail/transport/nccl/gpu_choice.hpp"
#include "lockstep/detail/transport/nccl/launch_barrier.hpp"
#include "lockstep/detail/transport/nccl/launch_order.hpp"
#include "lockstep/detail/transport/nccl/launch_window.hpp"
#include "lockstep/detail/transport/nccl/memory_pool.hpp"
#include "lockstep/detail/transport/nccl/wide_integers.cuh"

namespace lockstep::detail {

class nccl_transport final : public transport<cuda_device>, public grouped_collectives<cudaStream_t> {
 public:
  /// On every member, and blocks.
  nccl_transport(group& members, const cuda::options& options)
      : group_(members),
        monitor_(members.monitor()),
        rank_(members.rank()),
        size_(members.size()),
        device_(monitor_, members.job_rank(), choose_gpu(members, options),
                members.membership().ranks_are_threads() && members.membership().size() > 1),
        pool_(members.job().shared<memory_pool>(concat("pool of GPU ", device_.gpu()), device_.heap())) {
    if (survivor_) device_.outlive_failures();
    if (size_ > 1) {
      staging_ = device_.allocate(staging_bytes);
      const int gpu = device_.gpu();
      const auto order = members.job().shared<launch_order>(concat("GPU ", gpu), monitor_, members.job_rank(), gpu);
      launches_.emplace(order, members.log());
      if (members.membership().ranks_are_threads()) {
        barrier_.emplace(members);
        members.job().exit_hooks().keep(order);  // It has pinned memory to free: see `split`.
      }
      connection_ = std::make_shared<nccl_connection>(members, options);
      members.job().exit_hooks().keep(connection_);
      if (survivor_) members.job().exit_hooks().keep(order);  // The same, once an abort has let the queue run out.
      if (connection_->must_keep_queue_short()) window_.emplace(monitor_);
    }
    announce(members);
  }

  /// Waits for the queue, under the deadline. While an exception unwinds, the peers have yet to hear of
  /// it and may never make their side of a call, so the wait is short.
  ~nccl_transport() override {
    const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
    const relaxed_capture_mode relaxed;
    cudaError_t status = cudaErrorNotReady;
    poll_until([&] { return !is_pending(status = query_streams()) || monitor_.failed(); },
               unwinding ? std::chrono::milliseconds(250) : std::chrono::nanoseconds::max());
    if (survivor_ && monitor_.failed()) {
      survivor_->keep(pool_);
      survivor_->keep(device_.heap());
    }
    if (!connection_) return;
    const bool complete = status == cudaSuccess && !(unwinding && connection_->owned());
    if (complete) connection_->retire();
    if (!complete || !ends_with_job_) connection_->close();
    connection_.reset();
  }

  cuda_device& device() noexcept override { return device_; }
  grouped_collectives* grouped() noexcept override { return this; }
  /// All groups on this GPU share it.
  const std::shared_ptr<memory_pool>& pool() const noexcept { return pool_; }

  /// A group starts a communicator of its own from a fresh id. Unlike ncclCommSplit, that works in every NCCL, and
  /// leaves a borrowed parent alone.
  std::unique_ptr<transport> split(group& part) override {
    cuda::options same_gpu;
    same_gpu.device = device_.gpu();
    auto made = std::make_unique<nccl_transport>(part, same_gpu);
    // Ranks drop a group at different points, while others wait for them elsewhere. ncclCommDestroy waits for peers,
    // and so does cudaFree where they share the process, so both are left until the rank has left the job.
    made->ends_with_job_ = true;
    part.job().exit_hooks().keep(pool_);
    if (part.membership().ranks_are_threads()) part.job().exit_hooks().keep(made->device_.heap());
    return made;
  }

  void verify(call_site site) override {
    launches_->publish();
    group_.verify_calls(site);
  }

  void barrier(const call& made) override {
    device_.fill(staging_.data(), 0, 1);
    issue(made, [&](const nccl_calls& nccl) {
      return nccl.reduce({staging_.data(), 1, dtype::u8}, staging_.data(), reduce_op::max, every_rank);
    });
  }

  void all_reduce(const call& made, slice inout) override { reduce_to(made, inout, inout.data, every_rank); }
  void reduce(const call& made, slice inout) override { reduce_to(made, inout, inout.data, made.root); }

  void broadcast(const call& made, slice inout) override {
    issue(made, [&](const nccl_calls& nccl) { return nccl.broadcast(inout.data, inout, made.root); });
  }

  void reduce_scatter(const call& made, slice whole, void* mine, partition parts) override {
    if (needs_widening(made.signature)) {
      for (int root = 0; root < size_; ++root) reduce_widened(made, parts.part_of(whole, root), mine, root);
      return;
    }
    with_aligned(whole, {mine, parts.count(rank_), whole.type}, [&](const slice& from, void* to) {
      issue(made, [&](const nccl_calls& nccl) { return nccl.reduce_scatter(from, to, parts, made.signature.op); });
    });
  }

  void all_gather(const call& made, const void* mine, slice whole, partition parts) override {
    issue(made, [&](const nccl_calls& nccl) { return nccl.all_gather(mine, whole, parts); });
  }

  void all_to_all(const call& made, slice out, partition sent, slice in, partition received) override {
    const slice own = sent.part_of(out, rank_);
    device_.copy(received.part_of(in, rank_).data, own.data, own.bytes());
    issue(made, [&](const nccl_calls& nccl) { return nccl.exchange(out, sent, in, received); });
  }

  /// In one NCCL group even when alone: otherwise some releases report success before the work is on the stream.
  void send_receive(span<const transfer> transfers) override {
    const auto post_all = [&](const nccl_calls& nccl) {
      return nccl_calls::grouped(static_cast<int>(transfers.size()), [&](int index) {
        const transfer& each = transfers[static_cast<std::size_t>(index)];
        return each.sends() ? nccl.send(each.data, each.peer()) : nccl.receive(each.data, each.peer());
      });
    };
    issue(*transfers[0].made, device_.queue(), post_all, transfers);
  }

  void all_reduce_together(const call& made, slice_list runs, cudaStream_t stream) override {
    issue(made, stream, [&](const nccl_calls& nccl) {
      return nccl_calls::grouped(static_cast<int>(runs.size()), [&](int index) {
        const slice& run = runs[static_cast<std::size_t>(index)];
        return nccl.reduce(run, run.data, reduce_op::sum, every_rank);
      });
    });
  }

  bool is_pooled(const void* data) const override { return pool_->contains(data); }
  std::optional<pooled_place> place_in_pool(const slice& data) const override { return pool_->find(data); }

  /// A registration ends with the communicator, so a borrowed one, which outlives the pool, gets none.
  void register_slab([[maybe_unused]] std::size_t slab) override {
#if NCCL_VERSION_CODE >= 21900
    if (!connection_->owned() || !registered_.insert(slab).second) return;
    const slice extent = pool_->extent_of(slab);
    void* registration = nullptr;
    connection_->keep_registered(pool_);
    connection_->issue(group_.call_of({purpose::set_up, {}}, operation::connect, {}), [&](ncclComm_t handle) {
      return ncclCommRegister(handle, extent.data, extent.count, &registration);
    });
#endif
  }

  /// Puts the work of the call logged last on the queue, by `enqueue()`, in the GPU's order and under the deadline.
  template <class Enqueue>
  void launch_call(const Enqueue& enqueue) {
    launch_call(device_.queue(), enqueue);
  }

 private:
  static constexpr std::size_t staging_bytes = 8 * 1024 * 1024;

  /// On every member, since the report judges each rank's host by whether it has GPUs.
  void announce(group& members) const {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, device_.gpu()), "read the GPU's name");
    int version = 0;
    ncclGetVersion(&version);
    members.announce(concat(size_, " x ", &properties.name[0], ", NCCL ", version / 10000, ".", version / 100 % 100,
                            ".", version % 100),
                     count_visible_gpus(members));
  }

  cudaError_t query_streams() const noexcept {
    const cudaError_t status = cudaStreamQuery(device_.queue());
    return status != cudaSuccess ? status : cudaStreamQuery(device_.heap()->side_stream());
  }

  /// `stream` is the queue, or the side stream just after a fork. Either way calls run in the order of their making.
  /// A call without `transfers` is a collective.
  template <class Enqueue>
  void launch_call(cudaStream_t stream, const Enqueue& enqueue, span<const transfer> transfers = {}) {
    if (stream == device_.queue()) device_.join_side_stream();
    const auto launch_in_order = [&] { launches_->run(stream, enqueue); };
    if (!(window_ || barrier_) || is_capturing(stream)) return launch_in_order();
    if (window_) window_->make_room(stream);
    if (!barrier_) return launch_in_order();
    transfers.empty() ? barrier_->around(launch_in_order) : barrier_->around(transfers, launch_in_order);
  }

  template <class Calls>
  void issue(const call& made, cudaStream_t stream, const Calls& calls, span<const transfer> transfers = {}) {
    const auto enqueue = [&] {
      connection_->issue(made, [&](ncclComm_t handle) { return calls(nccl_calls{handle, stream, rank_}); });
    };
    launch_call(stream, enqueue, transfers);
  }

  template <class Calls>
  void issue(const call& made, const Calls& calls) {
    issue(made, device_.queue(), calls);
  }

  /// NCCL's mean of halves multiplies by 1/N rounded to a half, which is 0.2% too much in bf16 for N = 3.
  bool needs_widening(const call_signature& signature) const noexcept {
    const bool mean = signature.op == reduce_op::mean;
    if (is_floating(signature.type)) return mean && is_half(signature.type) && (size_ & (size_ - 1)) != 0;
    return mean || size_of(signature.type) == 2;
  }

  bool receives(int root) const noexcept { return root == every_rank || root == rank_; }

  void reduce_to(const call& made, const slice& from, void* to, int root) {
    if (needs_widening(made.signature)) return reduce_widened(made, from, to, root);
    with_aligned(from, {to, receives(root) ? from.count : 0, from.type}, [&](const slice& source, void* target) {
      issue(made, [&](const nccl_calls& nccl) { return nccl.reduce(source, target, made.signature.op, root); });
    });
  }

  /// Reduces in fp32 or int64, a piece at a time through the staging buffer.
  void reduce_widened(const call& made, const slice& from, void* to, int root) {
    const bool floating = is_floating(from.type);
    const bool divides = !floating && made.signature.op == reduce_op::mean;
    const dtype wide_type = floating ? dtype::f32 : dtype::i64;
    const std::size_t expansion = wide_integers_per_element(from.type);
    const std::size_t piece = staging_bytes / size_of(wide_type) / expansion;
    for (std::size_t offset = 0; offset < from.count; offset += piece) {
      const slice source = from.part(offset, std::min(piece, from.count - offset));
      const slice wide{staging_.data(), source.count * expansion, wide_type};
      floating ? device_.pack(only(source), wide, nullptr, pack_mode::assign)
               : widen_integers(source, wide.data, device_.queue());
      issue(made, [&](const nccl_calls& nccl) {
        return nccl.reduce(wide, wide.data, divides ? reduce_op::sum : made.signature.op, root);
      });
      if (!receives(root)) continue;
      const slice target = slice{to, from.count, from.type}.part(offset, source.count);
      floating ? device_.unpack(wide, only(target), {})
               : narrow_integers(wide.data, divides ? size_ : 1, target, device_.queue());
    }
  }

  /// NCCL faults on elements that straddle their natural boundaries, so those are reduced in a copy.
  /// Peers cannot tell, so ranks may differ in this.
  template <class Reduce>
  void with_aligned(const slice& from, const slice& to, const Reduce& reduce_into) {
    const auto addresses = reinterpret_cast<std::uintptr_t>(from.data) | reinterpret_cast<std::uintptr_t>(to.data);
    if (addresses % size_of(from.type) == 0) return reduce_into(from, to.data);
    const std::size_t bytes = from.bytes() + to.bytes();
    if (bytes > staging_.size()) {
      // A captured graph may still use the old buffer.
      outgrown_.push_back(std::exchange(staging_, device_.allocate(std::max(bytes, 2 * staging_.size()))));
    }
    const slice source{staging_.data(), from.count, from.type};
    void* const target = to.count == 0 ? source.data : source.at(from.count);
    device_.copy(source.data, from.data, from.bytes());
    reduce_into(source, target);
    device_.copy(to.data, target, to.bytes());
  }

  group& group_;
  detail::monitor& monitor_;
  int rank_;
  int size_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool ends_with_job_ = false;
  std::shared_ptr<gpu_survivor> survivor_ = gpu_survivor::of(group_);
  cuda_device device_;
  std::shared_ptr<memory_pool> pool_;
  std::set<std::size_t> registered_;
  cuda_memory staging_;
  std::vector<cuda_memory> outgrown_;
  std::optional<launch_order::member> launches_;
  std::optional<launch_barrier> barrier_;
  std::optional<launch_window> window_;
  std::shared_ptr<nccl_connection> connection_;
};

}  // namespace lockstep::detail
