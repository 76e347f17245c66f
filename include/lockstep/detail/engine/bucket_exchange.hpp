// Takes a list of slices through a collective: fused, where the transport can, else by packing it
// into one flat buffer. A list that is already one run of the wire's dtype is not copied.
#pragma once

#include <optional>
#include <vector>

#include "lockstep/detail/engine/bucket_plan.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

/// The dtype in which gradients of `type` travel. Left to itself it keeps the type, except that fp16
/// would underflow once scaled, and that the host sums both half types in fp32.
constexpr dtype wire_type_for(dtype type, std::optional<dtype> chosen, memory_kind memory) noexcept {
  if (type == dtype::f64) return type;
  if (chosen) return *chosen;
  return type == dtype::f16 || memory == memory_kind::host ? dtype::f32 : type;
}

/// Its operations run inside a task, in a world of more than one, on slices of one dtype.
template <class Transport>
class bucket_exchange {
 public:
  explicit bucket_exchange(channel<Transport>& link) : link_(link) {}

  /// Allocates now what a bucket of `count` elements of `wire` may need later.
  void prepare(std::size_t count, dtype wire) {
    if constexpr (!Transport::reduces_slices) reserve(link_.device(), wire_, padded(count) * size_of(wire));
  }

  /// The bytes of the flat buffer.
  std::size_t memory_bytes() const noexcept { return wire_.size(); }

  /// Replaces the slices with the sum over the ranks of `*scale` times them.
  void all_reduce(const call_context& context, slice_list slices, dtype wire, const double* scale,
                  std::uint32_t* non_finite) {
    const std::size_t count = total_count(slices);
    if constexpr (Transport::reduces_slices) {
      link_.make(context, operation::all_reduce, {nullptr, count, slices[0].type}, [&](const call& made) {
        if (link_.transport().all_reduce_slices(made, slices, *scale) && non_finite != nullptr) *non_finite = 1;
      });
    } else {
      const slice flat = flat_for(slices, count, wire);
      link_.device().pack(slices, flat, scale, pack_mode::assign);
      link_.all_reduce(context, flat, reduce_op::sum);
      link_.device().unpack(flat, slices, {nullptr, non_finite});
    }
  }

  /// The same for this rank's shard only; the rest of the slices is then undefined.
  void reduce_shard(const call_context& context, slice_list slices, dtype wire, const double* scale,
                    std::uint32_t* non_finite) {
    const std::size_t count = total_count(slices);
    if constexpr (Transport::reduces_slices) {
      link_.make(context, operation::reduce_scatter, {nullptr, count, slices[0].type}, [&](const call& made) {
        if (link_.transport().reduce_scatter_slices(made, slices, shards(count, count), *scale)) *non_finite = 1;
      });
    } else {
      const slice flat = flat_for(slices, padded(count), wire);
      link_.device().pack(slices, flat.part(0, count), scale, pack_mode::assign);
      if (flat.count != count) link_.device().fill(flat.at(count), 0, (flat.count - count) * size_of(wire));
      const partition even = shards(count, flat.count);
      link_.reduce_scatter(context, flat, even.part_of(flat, link_.rank()).data, even, reduce_op::sum);
      const partition owned = shards(count, count);
      link_.device().unpack(owned.part_of(flat, link_.rank()), own_slices(slices, owned), {nullptr, non_finite});
    }
  }

  /// Gives every rank each owner's shard, bit for bit.
  void gather_shards(const call_context& context, slice_list slices) {
    const std::size_t count = total_count(slices);
    if constexpr (Transport::reduces_slices) {
      gather_fused(context, slices, shards(count, count));
    } else {
      const slice flat = flat_for(slices, padded(count), slices[0].type);
      const bool in_place = flat.data == slices[0].data;
      const partition owned = shards(count, count);
      if (!in_place)
        link_.device().pack(own_slices(slices, owned), owned.part_of(flat, link_.rank()), nullptr, pack_mode::assign);
      const partition even = shards(count, flat.count);
      link_.all_gather(context, even.part_of(flat, link_.rank()).data, flat, even);
      if (!in_place) link_.device().unpack(flat.part(0, count), slices, {});
    }
  }

  /// Gives every rank rank 0's slices, bit for bit.
  void broadcast(const call_context& context, slice_list slices) {
    const std::size_t count = total_count(slices);
    if constexpr (Transport::reduces_slices) {
      gather_fused(context, slices, all_at(0, link_.size(), count, offsets_));
    } else {
      const slice flat = flat_for(slices, count, slices[0].type);
      const bool in_place = flat.data == slices[0].data;
      if (!in_place && link_.rank() == 0) link_.device().pack(slices, flat, nullptr, pack_mode::assign);
      link_.broadcast(context, flat, 0);
      if (!in_place && link_.rank() != 0) link_.device().unpack(flat, slices, {});
    }
  }

 private:
  /// NCCL is fastest when all shards are equal, so the flat buffer is padded to make them so.
  std::size_t padded(std::size_t count) const noexcept {
    return shard_stride(count, link_.size()) * static_cast<std::size_t>(link_.size());
  }

  partition shards(std::size_t count, std::size_t cut_at) {
    return strided(shard_stride(count, link_.size()), link_.size(), cut_at, offsets_);
  }

  slice_list own_slices(slice_list slices, partition owned) {
    own_.clear();
    append_range(slices, owned.begin(link_.rank()), owned.end(link_.rank()), own_);
    return own_;
  }

  slice flat_for(slice_list slices, std::size_t count, dtype wire) {
    const bool aligned = reinterpret_cast<std::uintptr_t>(slices[0].data) % size_of(wire) == 0;
    if (slices[0].type == wire && aligned && total_count(slices) == count && is_contiguous(slices)) {
      return {slices[0].data, count, wire};
    }
    return {reserve(link_.device(), wire_, count * size_of(wire)), count, wire};
  }

  void gather_fused(const call_context& context, slice_list slices, partition owners) {
    link_.make(context, operation::all_gather, {nullptr, owners.total(), slices[0].type},
               [&](const call& made) { link_.transport().all_gather_slices(made, slices, owners); });
  }

  channel<Transport>& link_;
  typename Transport::device_type::memory wire_;
  std::vector<std::size_t> offsets_;
  std::vector<slice> own_;
};

}  // namespace lockstep::detail
