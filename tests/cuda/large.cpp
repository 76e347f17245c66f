// More than 2^31 elements in one tensor. It takes 8 GiB, so it runs only when asked for with --no-skip.
#include "cuda/support.hpp"

TEST_CASE("a tensor of more than 2^31 elements is packed, checked and measured to its end" *
          doctest::test_suite("large") * doctest::skip()) {
  using namespace lockstep::detail;
  test::cuda_backend::run(1, [](test::gpu_world& world) {
    constexpr std::size_t count = (std::size_t{1} << 31U) + 8;
    cuda_device& device = comm_of(world).device();
    const cuda_memory from = device.allocate(2 * count);
    const cuda_memory to = device.allocate(2 * count + 2);
    const slice tensor{from.data(), count, lockstep::dtype::f16};
    const slice flat = slice{to.data(), count + 1, lockstep::dtype::bf16}.part(1, count);
    const test::gpu_array<double> scale_then_squares(std::vector<double>{2, 0});

    const lockstep::float16 three(3.0F);
    lockstep::bfloat16 last{};
    device.enqueue(nullptr, [&] {
      device.fill(tensor.data, 0x3c, tensor.bytes());  // 1.0586, which is 2.125 once doubled and in bf16
      device.store(tensor.at(count - 1), &three, sizeof three);
      device.pack(only(tensor), flat, scale_then_squares.data(), pack_mode::assign);
      device.sum_of_squares(only(flat), scale_then_squares.data() + 1);
      device.load(&last, flat.at(count - 1), sizeof last);
    });
    CHECK(static_cast<float>(last) == 6);
    CHECK(scale_then_squares.read()[1] == 2.125 * 2.125 * (count - 1) + 36);
  });
}
