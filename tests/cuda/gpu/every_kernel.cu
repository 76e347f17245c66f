// Instantiates the library's kernels, for check-kernels to inspect.
#include "lockstep/cuda/connect.cuh"
#include "lockstep/detail/device/cuda/reductions.cuh"

void use_all_kernels(lockstep::detail::nccl_transport& transport, const lockstep::detail::slice& data, double* squares,
                     std::uint64_t* sum) {
  transport.all_reduce({}, data);
  transport.device().store(squares, sum, sizeof *sum);
  transport.device().sum_of_squares(only(data), squares);
  transport.device().checksum(only(data), sum);
  transport.device().quantise(only(data), {}, {}, nullptr);
  transport.device().dequantise({}, only(data), nullptr);
}
