#include "lockstep/adapters/dlpack.hpp"

#include <doctest/doctest.h>

#include "lockstep/detail/base/layout.hpp"

#include <array>

#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"

namespace {

struct described_matrix {
  std::array<float, 7> memory{};
  std::array<std::int64_t, 2> shape{2, 3};
  DLTensor tensor{memory.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, sizeof(float)};

  lockstep::tensor_view view() { return lockstep::detail::view_of(tensor); }
  std::string refusal() {
    return test::message_of([this] { view(); });
  }
};

}  // namespace

TEST_CASE("DLPack: a view follows the offset, strides, dtype and device") {
  described_matrix matrix;
  CHECK(matrix.view().data() == &matrix.memory[1]);
  CHECK(lockstep::detail::describe(matrix.view()) == "fp32 [2, 3]");

  std::array<std::int64_t, 2> by_columns{1, 2};
  matrix.tensor.strides = by_columns.data();
  matrix.tensor.dtype = {kDLBfloat, 16, 1};
  matrix.tensor.device.device_type = kDLCUDA;
  CHECK(lockstep::detail::describe(matrix.view()) == "bf16 [2, 3] with strides [1, 2]");
  CHECK(matrix.view().memory() == lockstep::memory_kind::cuda);

  matrix.tensor.ndim = 0;
  matrix.tensor.dtype = {kDLUInt, 16, 1};
  CHECK(lockstep::detail::describe(matrix.view()) == "uint16 []");
  CHECK(matrix.view().size() == 1);
}

TEST_CASE("DLPack: what the library cannot reduce is refused by name") {
  described_matrix matrix;
  std::array<std::int64_t, 2> padded{4, 1};
  std::string expected;
  SUBCASE("gaps") {
    matrix.tensor.strides = padded.data();
    expected = "gaps";
  }
  SUBCASE("complex numbers") {
    matrix.tensor.dtype = {kDLComplex, 64, 1};
    expected = "type code 5";
  }
  SUBCASE("vector lanes") {
    matrix.tensor.dtype.lanes = 4;
    expected = "4 lanes";
  }
  SUBCASE("another device") {
    matrix.tensor.device.device_type = kDLVulkan;
    expected = "device type 7";
  }
  SUBCASE("a negative extent") {
    matrix.shape = {-2, -3};
    expected = "[-2, -3]";
  }
  CHECK(test::contains(matrix.refusal(), expected));
}

TEST_CASE("DLPack: a managed tensor is reduced in place") {
  test::on_threads(2, [](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    described_matrix matrix;
    matrix.memory.fill(world.rank() == 0 ? 1 : 2);
    const float outside = matrix.memory[0];
    DLManagedTensor managed{matrix.tensor, nullptr, nullptr};
    world.all_reduce(managed, lockstep::reduce_op::sum);
    CHECK(matrix.memory == std::array<float, 7>{outside, 3, 3, 3, 3, 3, 3});
  });
}
