// lockstep's collectives in NCCL's terms. Data that is only moved travels as bytes, so every dtype works.
#pragma once

#include <nccl.h>

#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/control/call.hpp"

namespace lockstep::detail {

/// Not for 16-bit integers, which NCCL lacks.
constexpr ncclDataType_t nccl_type_of(dtype type) noexcept {
  switch (type) {
    case dtype::f64: return ncclFloat64;
    case dtype::f32: return ncclFloat32;
    case dtype::f16: return ncclFloat16;
    case dtype::bf16: return ncclBfloat16;
    case dtype::i8: return ncclInt8;
    case dtype::i32: return ncclInt32;
    case dtype::u32: return ncclUint32;
    case dtype::i64: return ncclInt64;
    case dtype::u64: return ncclUint64;
    default: return ncclUint8;
  }
}

constexpr ncclRedOp_t nccl_op_of(reduce_op op) noexcept {
  switch (op) {
    case reduce_op::mean: return ncclAvg;
    case reduce_op::min: return ncclMin;
    case reduce_op::max: return ncclMax;
    default: return ncclSum;
  }
}

/// The root of a reduction whose result goes to all.
inline constexpr int every_rank = -1;

/// One rank's calls on one communicator and stream.
struct nccl_calls {
  ncclComm_t handle;
  cudaStream_t stream;
  int rank;

  ncclResult_t reduce(const slice& from, void* to, reduce_op op, int root) const {
    const ncclDataType_t type = nccl_type_of(from.type);
    return root == every_rank ? ncclAllReduce(from.data, to, from.count, type, nccl_op_of(op), handle, stream)
                              : ncclReduce(from.data, to, from.count, type, nccl_op_of(op), root, handle, stream);
  }

  ncclResult_t broadcast(const void* from, const slice& to, int root) const {
    return ncclBroadcast(from, to.data, to.bytes(), ncclUint8, root, handle, stream);
  }

  ncclResult_t send(const slice& out, int peer) const {
    return ncclSend(out.data, out.bytes(), ncclUint8, peer, handle, stream);
  }
  ncclResult_t receive(const slice& in, int peer) const {
    return ncclRecv(in.data, in.bytes(), ncclUint8, peer, handle, stream);
  }

  ncclResult_t reduce_scatter(const slice& whole, void* mine, partition parts, reduce_op op) const {
    if (parts.is_even()) {
      return ncclReduceScatter(whole.data, mine, parts.count(0), nccl_type_of(whole.type), nccl_op_of(op), handle,
                               stream);
    }
    return grouped(parts.ranks(), [&](int root) {
      const slice part = parts.part_of(whole, root);
      return part.count == 0 ? ncclSuccess : reduce(part, root == rank ? mine : part.data, op, root);
    });
  }

  ncclResult_t all_gather(const void* mine, const slice& whole, partition parts) const {
    if (parts.is_even())
      return ncclAllGather(mine, whole.data, parts.part_of(whole, 0).bytes(), ncclUint8, handle, stream);
    return grouped(parts.ranks(), [&](int root) {
      const slice part = parts.part_of(whole, root);
      return part.count == 0 ? ncclSuccess : broadcast(root == rank ? mine : part.data, part, root);
    });
  }

  /// Leaves out this rank's own part.
  ncclResult_t exchange(const slice& out, partition sent, const slice& in, partition received) const {
    return grouped(sent.ranks(), [&](int peer) {
      if (peer == rank) return ncclSuccess;
      const ncclResult_t result = sent.count(peer) == 0 ? ncclSuccess : send(sent.part_of(out, peer), peer);
      return !accepted(result) || received.count(peer) == 0 ? result : receive(received.part_of(in, peer), peer);
    });
  }

  static bool accepted(ncclResult_t result) noexcept { return result == ncclSuccess || result == ncclInProgress; }

  /// The group is closed whatever happens in it, or the thread's next call would join it.
  template <class Call>
  static ncclResult_t grouped(int count, const Call& call_for) {
    ncclResult_t result = ncclGroupStart();
    if (!accepted(result)) return result;
    for (int each = 0; each < count && accepted(result); ++each) result = call_for(each);
    const ncclResult_t ended = ncclGroupEnd();
    return accepted(result) ? ended : result;
  }
};

}  // namespace lockstep::detail
