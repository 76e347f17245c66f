// Takes a list of slices through a collective: fused, where the transport can, else by packing it
// into one flat buffer. A list that is already one run of the wire's dtype is not copied.
#pragma once

#include <optional>
#include <vector>

#include "lockstep/detail/engine/shard_map.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

/// The dtype in which gradients of `type` travel. Left to itself it keeps the type, except that fp16
/// would underflow once scaled, and that the host sums both half types in fp32. int8 gets here only
/// where there is no wire.
constexpr dtype wire_type_for(dtype type, std::optional<dtype> chosen, memory_kind memory) noexcept {
  if (type == dtype::f64) return type;
  if (chosen && *chosen != dtype::i8) return *chosen;
  return type == dtype::f16 || memory == memory_kind::host ? dtype::f32 : type;
}

/// NCCL's fast path moves 16 bytes at a time, so a run that starts elsewhere is better packed.
inline bool is_on_fast_path(const void* start) noexcept { return reinterpret_cast<std::uintptr_t>(start) % 16 == 0; }

/// Whether this rank may hand the slices to its transport as they lie, whatever other ranks do. Pooled memory may be
/// registered, which it must be on all ranks or on none.
template <class Device>
bool is_reducible_in_place(transport<Device>& carrier, slice_list slices) {
  const void* const start = slices[0].data;
  if (start == nullptr || !is_contiguous(slices)) return false;
  const auto* const grouped = carrier.grouped();
  if (grouped == nullptr) return reinterpret_cast<std::uintptr_t>(start) % size_of(slices[0].type) == 0;
  return is_on_fast_path(start) && !grouped->is_pooled(start);
}

/// Its operations run inside a task, in a group of more than one, on slices of one dtype.
template <class Device>
class bucket_exchange {
 public:
  bucket_exchange(device_comm<Device>& comm, shard_map& shards)
      : comm_(comm), device_(comm.device()), fused_(comm.transport().fused()), shards_(shards) {}

  /// Allocates now what a bucket of `count` elements of `wire` may need later.
  void prepare(std::size_t count, dtype wire) {
    if (fused_ == nullptr) flat_.reserve(device_, shards_.padded_count(count) * size_of(wire));
  }

  /// Gives up the flat buffer, until it is next needed.
  void release() { flat_ = {}; }

  /// The bytes of its buffers.
  std::size_t memory_bytes() const noexcept { return flat_.size() + copy_.size(); }

  /// Replaces the slices with the sum over the ranks of `*scale` times them.
  void all_reduce(const call_context& context, slice_list slices, dtype wire, const double* scale,
                  std::uint32_t* non_finite) {
    const std::size_t count = total_count(slices);
    if (fused_ != nullptr) {
      make_fused(context, operation::all_reduce, count, slices, [&](const call& made) {
        if (fused_->all_reduce_slices(made, slices, *scale, wire) && non_finite != nullptr) *non_finite = 1;
      });
      return;
    }
    const slice flat = flat_for(slices, count, wire);
    device_.pack(slices, flat, scale, pack_mode::assign);
    comm_.all_reduce(context, flat, reduce_op::sum);
    device_.unpack(flat, slices, {nullptr, non_finite});
  }

  /// The same for slices that may overlap. Other ranks' need not.
  void all_reduce_copy(const call_context& context, slice_list slices, dtype wire, const double* scale) {
    const std::size_t count = total_count(slices);
    const slice copy{copy_.reserve(device_, count * size_of(slices[0].type)), count, slices[0].type};
    device_.pack(slices, copy, nullptr, pack_mode::assign);
    own_.clear();
    for (std::size_t offset = 0; own_.size() < slices.size(); offset += own_.back().count) {
      own_.push_back(copy.part(offset, slices[own_.size()].count));
    }
    all_reduce(context, own_, wire, scale, nullptr);
    device_.unpack(copy, slices, {});
  }

  /// The same for this rank's shard only; the rest of the slices is then undefined.
  void reduce_shard(const call_context& context, slice_list slices, dtype wire, const double* scale,
                    std::uint32_t* non_finite) {
    const std::size_t count = total_count(slices);
    const partition owners = shards_.owners(count);
    if (fused_ != nullptr) {
      make_fused(context, operation::reduce_scatter, count, slices, [&](const call& made) {
        if (fused_->reduce_scatter_slices(made, slices, owners, *scale, wire)) *non_finite = 1;
      });
      return;
    }
    const partition padded = shards_.padded_owners(count);
    const slice flat = flat_for(slices, padded.total(), wire);
    device_.pack(slices, flat.part(0, count), scale, pack_mode::assign);
    if (flat.count != count) device_.fill(flat.at(count), 0, (flat.count - count) * size_of(wire));
    comm_.reduce_scatter(context, flat, padded.part_of(flat, comm_.rank()).data, padded, reduce_op::sum);
    device_.unpack(owners.part_of(flat, comm_.rank()), own_slices(slices, owners), {nullptr, non_finite});
  }

  /// Gives every rank each owner's shard, bit for bit.
  void gather_shards(const call_context& context, slice_list slices) {
    const std::size_t count = total_count(slices);
    const partition owners = shards_.owners(count);
    if (fused_ != nullptr) return gather_fused(context, slices, owners);
    const partition padded = shards_.padded_owners(count);
    const slice flat = flat_for(slices, padded.total(), slices[0].type);
    const bool in_place = flat.data == slices[0].data;
    if (!in_place)
      device_.pack(own_slices(slices, owners), owners.part_of(flat, comm_.rank()), nullptr, pack_mode::assign);
    comm_.all_gather(context, padded.part_of(flat, comm_.rank()).data, flat, padded);
    if (!in_place) device_.unpack(flat.part(0, count), slices, {});
  }

  /// Gives every rank the first one's slices, bit for bit.
  void broadcast(const call_context& context, slice_list slices) {
    const std::size_t count = total_count(slices);
    if (fused_ != nullptr) return gather_fused(context, slices, all_at(0, comm_.size(), count, offsets_));
    const slice flat = flat_for(slices, count, slices[0].type);
    const bool in_place = flat.data == slices[0].data;
    if (!in_place && comm_.rank() == 0) device_.pack(slices, flat, nullptr, pack_mode::assign);
    comm_.broadcast(context, flat, 0);
    if (!in_place && comm_.rank() != 0) device_.unpack(flat, slices, {});
  }

 private:
  slice_list own_slices(slice_list slices, partition owners) {
    own_.clear();
    append_range(slices, owners.begin(comm_.rank()), owners.end(comm_.rank()), own_);
    return own_;
  }

  slice flat_for(slice_list slices, std::size_t count, dtype wire) {
    if (slices[0].type == wire && total_count(slices) == count && is_reducible_in_place(comm_.transport(), slices))
      return {slices[0].data, count, wire};
    return {flat_.reserve(device_, count * size_of(wire)), count, wire};
  }

  template <class Perform>
  void make_fused(const call_context& context, operation kind, std::size_t count, slice_list slices,
                  const Perform& perform) {
    comm_.make(comm_.group().call_of(context, kind, {nullptr, count, slices[0].type}), perform);
  }

  void gather_fused(const call_context& context, slice_list slices, partition owners) {
    make_fused(context, operation::all_gather, owners.total(), slices,
               [&](const call& made) { fused_->all_gather_slices(made, slices, owners); });
  }

  device_comm<Device>& comm_;
  Device& device_;
  fused_collectives* fused_;
  shard_map& shards_;
  growing_buffer<Device> flat_;
  growing_buffer<Device> copy_;
  std::vector<std::size_t> offsets_;
  std::vector<slice> own_;
};

}  // namespace lockstep::detail
