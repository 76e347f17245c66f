#include <doctest/doctest.h>

#include <limits>

#include "lockstep/detail/device/host/reduce.hpp"
#include "support/tensor.hpp"

namespace {

using lockstep::dtype;
using lockstep::reduce_op;
using test::bytes;
using test::numbers;
namespace detail = lockstep::detail;

constexpr std::array<dtype, 4> floating{dtype::f64, dtype::f32, dtype::f16, dtype::bf16};

numbers noise(std::size_t count, std::uint64_t seed) {
  test::random_stream random(seed);
  return test::generate(
      count, [&](std::size_t) { return std::ldexp(random.real(), static_cast<int>(random.below(30)) - 20); });
}

detail::slice slice_of(bytes& stored, dtype type) { return {stored.data(), stored.size() / size_of(type), type}; }

numbers reduce(const numbers& a, const numbers& b, dtype type, reduce_op op) {
  bytes first = test::encode(a, type);
  const bytes second = test::encode(b, type);
  const std::array<detail::reduce_source, 2> sources{{{first.data()}, {second.data()}}};
  const std::array<void*, 1> targets{first.data()};
  detail::reduce_elements(sources, targets, a.size(), type, op);
  return test::decode(first, type);
}

}  // namespace

TEST_CASE("the vector and portable sums give the same bits") {
  for (const dtype type : {dtype::f32, dtype::f16, dtype::bf16}) {
    const bytes a = test::encode(noise(333, 1), type);
    const bytes b = test::encode(noise(333, 2), type);
    bytes fast(a.size());
    bytes plain(a.size());
    const std::array<detail::reduce_source, 3> sources{{{a.data(), 0.3}, {nullptr, 0}, {b.data(), 0.7}}};
    detail::reduce_elements(sources, std::array<void*, 1>{fast.data()}, 333, type, reduce_op::sum);
    const std::array<void*, 1> target{plain.data()};
    detail::portable::sum<float>({sources, target, 333}, type);
    CHECK(fast == plain);
    CHECK(test::decode(fast, type)[7] ==
          doctest::Approx(0.3 * test::decode(a, type)[7] + 0.7 * test::decode(b, type)[7]).scale(0).epsilon(0.01));
  }
}

TEST_CASE("conversions between any two floating types round once") {
  for (const dtype from : floating) {
    for (const dtype to : floating) {
      bytes source = test::encode(noise(101, 3), from);
      bytes target(101 * size_of(to));
      CHECK(!detail::convert_elements({slice_of(source, from), slice_of(target, to), 0.5}, true));
      numbers halved = test::decode(source, from);
      for (double& value : halved) value /= 2;
      CHECK(target == test::encode(halved, to));
    }
  }
}

TEST_CASE("an overflow is seen wherever it falls, as stored") {
  for (const dtype type : floating) {
    for (const std::size_t place : {0U, 13U, 63U, 70U}) {
      numbers values(71, 1);
      values[place] = type == dtype::f16 ? 70000 : std::numeric_limits<double>::infinity();
      bytes source = test::encode(values, dtype::f32);
      bytes target(71 * size_of(type));
      CHECK(detail::convert_elements({slice_of(source, dtype::f32), slice_of(target, type)}, true));
      CHECK(detail::any_non_finite(slice_of(target, type)));
      const std::array<detail::reduce_source, 1> sources{{{target.data()}}};
      CHECK(detail::reduce_elements(sources, std::array<void*, 1>{target.data()}, 71, type, reduce_op::sum, true));
    }
  }
}

TEST_CASE("min and max order signs, and keep a NaN") {
  for (const dtype type : {dtype::f64, dtype::f16, dtype::i8, dtype::i64}) {
    CHECK(reduce({-3, -1, 2}, {-2, 1, 5}, type, reduce_op::min) == numbers{-3, -1, 2});
    CHECK(reduce({-3, -1, 2}, {-2, 1, 5}, type, reduce_op::max) == numbers{-2, 1, 5});
  }
  CHECK(reduce({200}, {100}, dtype::u8, reduce_op::max) == numbers{200});
  for (const reduce_op op : {reduce_op::min, reduce_op::max})
    CHECK(std::isnan(reduce({1}, {std::nan("")}, dtype::f32, op)[0]));
}

TEST_CASE("an integer mean does not overflow, and rounds towards zero") {
  CHECK(reduce({120, -120, -1}, {101, -101, 0}, dtype::i8, reduce_op::mean) == numbers{110, -110, 0});
}

TEST_CASE("the sum of squares does not depend on the path") {
  bytes stored = test::encode(noise(1001, 4), dtype::f32);
  bytes wide = test::encode(test::decode(stored, dtype::f32), dtype::f64);
  double expected = 0;
  for (const double value : test::decode(stored, dtype::f32)) expected += value * value;
  const double found = detail::sum_of_squares(detail::only(slice_of(stored, dtype::f32)));
  CHECK(found == doctest::Approx(expected).epsilon(1e-13));
  CHECK(found == detail::sum_of_squares(detail::only(slice_of(wide, dtype::f64))));
}

TEST_CASE("a checksum sees every byte") {
  bytes stored(75);
  const std::uint64_t clean = detail::checksum_of(slice_of(stored, dtype::u8));
  for (unsigned char& byte : stored) {
    byte = 0x80;
    CHECK(detail::checksum_of(slice_of(stored, dtype::u8)) != clean);
    byte = 0;
  }
}
