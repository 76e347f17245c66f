#include <doctest/doctest.h>

#include <type_traits>

#include "lockstep/detail/base/slice.hpp"
#include "lockstep/tensor.hpp"

namespace {
struct own_tensor {
  std::vector<double> cells = std::vector<double>(6);
};
}  // namespace

template <>
struct lockstep::tensor_traits<own_tensor> {
  static auto view(own_tensor& tensor) { return host_view(tensor.cells.data(), 6).with_shape({2, 3}); }
};

static_assert(!std::is_convertible_v<lockstep::global_rank, lockstep::local_rank>);
static_assert(!std::is_convertible_v<lockstep::global_rank, int> && !std::is_convertible_v<int, lockstep::global_rank>);

TEST_CASE("traits view a user's type, const or not") {
  own_tensor tensor;
  const lockstep::tensor_view view = lockstep::detail::view_of(tensor);
  CHECK(view.data() == tensor.cells.data());
  CHECK(!view.read_only());
  CHECK(lockstep::detail::describe(view) == "fp64 [2, 3]");
  CHECK(lockstep::detail::view_of(std::as_const(tensor)).read_only());

  std::array<std::int16_t, 4> array{};
  CHECK(lockstep::detail::describe(lockstep::detail::view_of(array)) == "int16 [4]");
}

TEST_CASE("a view takes any dense layout and refuses gaps") {
  std::vector<float> cells(24);
  const lockstep::tensor_view flat = lockstep::host_view(cells.data(), 24);
  CHECK(lockstep::detail::describe(flat.with_shape({2, 3, 4}, {12, 1, 3})) == "fp32 [2, 3, 4] with strides [12, 1, 3]");
  CHECK(lockstep::detail::describe(flat.with_shape({6, 1, 4}, {4, 99, 1})) == "fp32 [6, 1, 4]");
  CHECK_THROWS_AS(flat.with_shape({6, 4}, {5, 1}), lockstep::error);
  CHECK_THROWS_AS(flat.with_shape({6, 4}, {1, 1}), lockstep::error);
  CHECK_THROWS_AS(flat.with_shape({-6, -4}), lockstep::error);
  CHECK_THROWS_AS(flat.with_shape({5, 5}), lockstep::error);
  CHECK_THROWS_AS(flat.with_shape({1, 1, 1, 1, 1, 1, 1, 1, 24}), lockstep::error);
  CHECK_THROWS_AS(flat.subview(20, 5), lockstep::error);
  CHECK(flat.subview(20, 4).data() == &cells[20]);
}

TEST_CASE("extents and strides may be of any integer types, mixed") {
  std::vector<float> cells(6);
  const auto view = [&](std::size_t rows, int columns) {
    return lockstep::host_view(cells.data(), 6).with_shape({rows, columns}, {1, rows});
  };
  CHECK(lockstep::detail::describe(view(2, 3)) == "fp32 [2, 3] with strides [1, 2]");
  CHECK(view(2, 3).subview(0, 1).with_shape({}).dimensions() == 0);
}
