// What the NCCL transport adds to the contract that the shared suite checks.
#include <cstdint>
#include <limits>

#include "cuda/stream_order.hpp"

namespace collective_tests {

using lockstep::reduce_op;
using test::cuda_backend;
using test::gpu_array;
using test::gpu_world;

template <class T>
T reduced(gpu_world& world, T mine, reduce_op op) {
  gpu_array<T> value(std::vector<T>{mine});
  world.all_reduce(value, op);
  return value.read()[0];
}

template <class T>
void check_integer_extremes(gpu_world& world) {
  using limits = std::numeric_limits<T>;
  const bool first = world.rank() == 0;
  CHECK(reduced<T>(world, first ? limits::max() : limits::max() - 3, reduce_op::mean) == limits::max() - 2);
  CHECK(reduced<T>(world, limits::min(), reduce_op::mean) == limits::min());
  CHECK(reduced<T>(world, first ? limits::max() : 1, reduce_op::sum) == limits::min());
  CHECK(reduced<T>(world, first ? limits::max() : limits::min(), reduce_op::min) == limits::min());
  CHECK(reduced<T>(world, first ? limits::max() : limits::min(), reduce_op::max) == limits::max());
  if constexpr (limits::is_signed) CHECK(reduced<T>(world, first ? -4 : 1, reduce_op::mean) == -1);
}

TEST_SUITE_BEGIN("collectives");

TEST_CASE("a reduction follows a delayed kernel on the caller's stream, and precedes the read") {
  cuda_backend::run(2, [](gpu_world& world) {
    const auto stream = test::make_stream();
    const gpu_array<float> value(std::vector<float>{0});
    CHECK(test::mean_of_late_writes(world, stream.get(), value) == 2);
    CHECK(test::mean_of_late_writes(world, nullptr, value) == 2);
  });
}

TEST_CASE("the mean of bf16 over three ranks is not biased") {
  cuda_backend::run(3, [](gpu_world& world) {
    std::vector<__nv_bfloat16> values;
    for (int i = 128; i < 256; ++i) values.push_back(__float2bfloat16(static_cast<float>(i)));
    gpu_array<__nv_bfloat16> array(values);
    world.all_reduce(array, reduce_op::mean);
    values = array.read();
    for (std::size_t i = 0; i < values.size(); ++i) CHECK(__bfloat162float(values[i]) == static_cast<float>(128 + i));
  });
}

TEST_CASE("the mean of large fp16 values does not overflow") {
  for (const int ranks : {2, 3, 4}) {
    cuda_backend::run(ranks, [](gpu_world& world) {
      CHECK(__half2float(reduced(world, __float2half(40000), reduce_op::mean)) == 40000);
    });
  }
}

TEST_CASE("integers of every width have exact means and wrapping sums") {
  cuda_backend::run(2, [](gpu_world& world) {
    check_integer_extremes<std::int8_t>(world);
    check_integer_extremes<std::int16_t>(world);
    check_integer_extremes<std::uint16_t>(world);
    check_integer_extremes<std::uint32_t>(world);
    check_integer_extremes<std::int64_t>(world);
    check_integer_extremes<std::uint64_t>(world);
  });
}

TEST_CASE("a widened reduction longer than the staging buffer goes in pieces") {
  cuda_backend::run(2, [](gpu_world& world) {
    std::vector<std::int64_t> values(512 * 1024 + 5);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::int64_t>(i) + 2 * world.rank().value();
    gpu_array<std::int64_t> array(values);
    world.all_reduce(array, reduce_op::mean);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::int64_t>(i) + 1;
    CHECK(array.read() == values);
  });
}

TEST_CASE("one rank's elements may straddle their natural boundaries") {
  cuda_backend::run(2, [](gpu_world& world) {
    const std::size_t offset = world.rank() == 0 ? 1 : 0;
    std::vector<unsigned char> bytes(9);
    for (const std::size_t i : {0U, 4U})
      lockstep::detail::store_unaligned(&bytes[offset + i], 1 + test::rank_of(world));
    const gpu_array<unsigned char> array(bytes);
    const lockstep::tensor_view both = lockstep::device_view(array.data() + offset, 2, lockstep::dtype::f32);
    const auto own = static_cast<std::size_t>(world.rank().value());
    world.all_reduce(both, reduce_op::sum);
    world.reduce(both, reduce_op::sum, lockstep::global_rank(1));
    world.reduce_scatter(both, both.subview(own, 1), reduce_op::sum);
    bytes = array.read();
    CHECK(lockstep::detail::load_unaligned<float>(&bytes[offset + 4 * own]) == 9);
    CHECK(lockstep::detail::load_unaligned<float>(&bytes[offset + 4 * (1 - own)]) == (own == 0 ? 3 : 6));
  });
}

TEST_CASE("a borrowed communicator is used, and is still its owner's afterwards") {
  cuda_backend::run(2, [](gpu_world& world) {
    ncclUniqueId id{};
    if (world.rank() == 0) CHECK(ncclGetUniqueId(&id) == ncclSuccess);
    lockstep::cuda::options options;
    options.may_abort = true;
    CHECK(ncclCommInitRank(&options.nccl, 2, world.broadcast_value(id), world.rank().value()) == ncclSuccess);
    CHECK(lockstep::cuda::connect(world.job(), options).sum(world.rank().value() + 1) == 3);

    const gpu_array<float> value(std::vector<float>{2});
    CHECK(ncclAllReduce(value.data(), value.data(), 1, ncclFloat32, ncclSum, options.nccl, nullptr) == ncclSuccess);
    CHECK(value.read()[0] == 4);
    CHECK(ncclCommDestroy(options.nccl) == ncclSuccess);
  });
}

TEST_SUITE_END();

}  // namespace collective_tests
