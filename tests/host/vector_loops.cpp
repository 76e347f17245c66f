// Each instruction set against the portable path, bit for bit.
#include <doctest/doctest.h>

#include <cstdio>
#include <limits>

#include "lockstep/detail/device/host/reduce.hpp"
#include "support/tensor.hpp"

namespace vector_paths {
namespace {

using lockstep::dtype;
using test::bytes;
using namespace lockstep::detail;

constexpr std::array<dtype, 3> dtypes{dtype::f32, dtype::f16, dtype::bf16};
// Long enough to be prefetched.
constexpr std::size_t count = 64 * 70;

/// Starts at an odd address.
struct elements {
  bytes stored;
  dtype type;

  slice all() { return {stored.data() + 1, count, type}; }
};

elements zeros(dtype type) { return {bytes(1 + count * size_of(type)), type}; }

/// Every exponent is as likely, so there are denormals, overflows and NaNs.
elements any_bits(dtype type, std::uint64_t seed) {
  test::random_stream random(seed);
  elements made = zeros(type);
  for (unsigned char& byte : made.stored) byte = static_cast<unsigned char>(random.next());
  return made;
}

elements holding(const test::numbers& values, dtype type) {
  elements made{test::encode(values, type), type};
  made.stored.insert(made.stored.begin(), 0);
  return made;
}

/// Of like size, so that every rounding shows. Some are negative zeros.
elements moderate(dtype type, std::uint64_t seed) {
  test::random_stream random(seed);
  return holding(test::generate(count, [&](std::size_t i) { return i % 9 == 0 ? -0.0 : random.real(); }), type);
}

void check_sums(const vector_loops& loops, elements first) {
  const dtype type = first.type;
  elements second = moderate(type, 2);
  for (const double divisor : {1.0, 0.75}) {
    std::array<elements, 3> results{zeros(type), zeros(type), zeros(type)};
    const std::array<reduce_source, 3> sources{{{first.all().data, 0.3}, {nullptr, 0}, {second.all().data, 1.7, true}}};
    const std::array<void*, 2> targets{results[0].all().data, results[1].all().data};
    const std::array<void*, 1> plain{results[2].all().data};
    CHECK(loops.sum({sources, targets, count, 0.5, divisor}, type) ==
          portable::sum<float>({sources, plain, count, 0.5, divisor}, type));
    CHECK((results[0].stored == results[2].stored));
    CHECK((results[1].stored == results[2].stored));
  }
}

void check_conversions(const vector_loops& loops, elements from) {
  for (const dtype to : dtypes) {
    for (const double scale : {1.0, 0.3}) {
      for (const bool add : {false, true}) {
        elements fast = moderate(to, 3);
        elements plain = fast;
        CHECK(loops.convert({from.all(), fast.all(), scale, add}) ==
              portable::convert<float>({from.all(), plain.all(), scale, add}));
        CHECK((fast.stored == plain.stored));
      }
    }
  }
}

void check_squares(const vector_loops& loops, elements values) {
  portable::square_sums fast{};
  for (std::size_t lane = 0; lane < fast.size(); ++lane) fast[lane] = 0.1 * static_cast<double>(lane);
  portable::square_sums plain = fast;
  loops.add_squares(values.all(), fast);
  portable::add_squares(values.all(), plain);
  CHECK((fast == plain));
}

void check_every_lane_is_watched(const vector_loops& loops, dtype type) {
  CHECK(!loops.any_non_finite(moderate(type, 4).all()));
  for (std::size_t place = 0; place < loops.stride; ++place) {
    test::numbers values(2 * loops.stride, 1);
    values[place] = place % 2 == 0 ? -std::numeric_limits<double>::infinity() : std::nan("");
    bytes stored = test::encode(values, type);
    const slice all{stored.data(), values.size(), type};
    CHECK(loops.any_non_finite(all));
    CHECK(loops.convert({all, all}));
    CHECK(loops.sum({std::array<reduce_source, 1>{{{all.data}}}, std::array<void*, 1>{all.data}, all.count}, type));
  }
}

void check_copies(const vector_loops& loops, bool cold) {
  elements first = any_bits(dtype::f32, 5);
  elements refill = any_bits(dtype::f32, 6);
  elements middle = zeros(dtype::f32);
  elements last = zeros(dtype::f32);
  first.stored[0] = refill.stored[0] = 0;
  loops.copy(middle.all().at(0), first.all().at(0), first.all().bytes(), cold);
  loops.copy_and_refill(last.all().at(0), middle.all().at(0), refill.all().at(0), first.all().bytes(), cold);
  CHECK((last.stored == first.stored));
  CHECK((middle.stored == refill.stored));
}

[[maybe_unused]] void check_against_portable(const vector_loops& loops) {
  for (const dtype type : dtypes) {
    INFO(std::string(name_of(type)));
    for (const elements& values : {moderate(type, 1), any_bits(type, 1)}) {
      check_sums(loops, values);
      check_conversions(loops, values);
    }
    check_squares(loops, moderate(type, 1));
    check_every_lane_is_watched(loops, type);
  }
  for (const bool cold : {false, true}) check_copies(loops, cold);
}

#ifdef __x86_64__
bool lacks(const char* name, bool available) {
  if (!available) std::printf("skipped: the %s loops, which this processor cannot run\n", name);
  return !available;
}

TEST_CASE("the AVX2 loops give the portable bits" * doctest::skip(lacks("AVX2", avx2::available()))) {
  check_against_portable(avx2::loops);
}

TEST_CASE("the AVX-512 loops give the portable bits" * doctest::skip(lacks("AVX-512", avx512::available()))) {
  check_against_portable(avx512::loops);
}
#endif

}  // namespace
}  // namespace vector_paths
