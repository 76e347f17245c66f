#include <doctest/doctest.h>

#include <cmath>
#include <limits>

#include "lockstep/detail/base/exact_sum.hpp"
#include "lockstep/detail/base/sampler_record.hpp"
#include "lockstep/detail/control/call_log.hpp"
#include "lockstep/dtype.hpp"
#include "lockstep/seed.hpp"

TEST_CASE("every finite fp16 widens to its value, and midpoints round to even") {
  int wrong = 0;
  const auto value_of = [](int bits) {
    return bits < 1024 ? std::ldexp(bits, -24) : std::ldexp(1024 + bits % 1024, bits / 1024 - 25);
  };
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto midpoint = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    wrong += static_cast<float>(lockstep::float16(-value)) != -value || lockstep::float16(value).bits != bits ||
             lockstep::float16(midpoint).bits != bits + bits % 2 ||
             lockstep::float16(std::nextafter(midpoint, 1e9F)).bits != bits + 1;
  }
  CHECK(wrong == 0);
  CHECK(std::isnan(static_cast<float>(lockstep::float16(std::nanf("")))));
}

TEST_CASE("bf16 rounds to even and keeps a NaN") {
  CHECK(static_cast<float>(lockstep::bfloat16(257)) == 256);
  CHECK(static_cast<float>(lockstep::bfloat16(259)) == 260);
  CHECK(std::isnan(static_cast<float>(lockstep::bfloat16(lockstep::detail::bit_cast<float>(0x7f800001U)))));
}

TEST_CASE("an exact sum loses nothing, and rounds once") {
  const auto sum_of = [](std::initializer_list<double> terms) {
    lockstep::detail::exact_sum sum;
    for (const double term : terms) sum.add(term);
    return sum.value();
  };
  constexpr double largest = std::numeric_limits<double>::max();
  constexpr double infinity = std::numeric_limits<double>::infinity();
  CHECK(sum_of({}) == 0);
  CHECK(sum_of({1e300, 0.1, -1e300}) == 0.1);
  CHECK(sum_of({-3, 1e-300, 0.5}) == -2.5);
  CHECK(sum_of({largest, largest, -largest}) == largest);
  CHECK(sum_of({5e-324, 5e-324}) == 1e-323);
  CHECK(sum_of({0x1p53, 1}) == 0x1p53);
  CHECK(sum_of({0x1p53, 1, 1e-200}) == 0x1p53 + 2);
  CHECK(sum_of({1, -infinity}) == -infinity);
  CHECK(std::isnan(sum_of({infinity, -infinity})));
}

TEST_CASE("shares are right where rank times size would overflow") {
  CHECK(lockstep::detail::share_begin(5, 3, 4) == 3);
  CHECK(lockstep::detail::share_begin(std::uint64_t{3} << 62U, 5, 6) == std::uint64_t{5} << 61U);
}

TEST_CASE("derived seeds never change") {
  CHECK(lockstep::derive_seed(0, 0) == 0xed10172cc0c96cf8U);
  CHECK(lockstep::derive_seed(42, 7, 3) == 0x182e8f0f665d1a78U);
}

TEST_CASE("the call log numbers only collectives, and is bounded") {
  std::atomic<std::uint64_t> serials{0};
  lockstep::detail::call_log log({1, 2, 0}, "", serials);
  for (int i = 0; i < 3000; ++i) {
    lockstep::detail::call made;
    made.signature.kind = i % 2 == 0 ? lockstep::detail::operation::barrier : lockstep::detail::operation::send;
    made.root = 1;
    log.enter({&made, 1});
  }
  CHECK(log.collectives() == 1500);
  CHECK(log.peek(5000).calls.size() == lockstep::detail::call_log::capacity);
  CHECK(log.peek(2).calls.front().serial == 2999);
  CHECK(log.peek(0).progress.waiting.at(0).message_number == 1500);
  log.leave();
  CHECK(log.peek(0).progress.waiting.empty());
}

TEST_CASE("a replica learns whether any sampler has its size, however large") {
  lockstep::detail::sampler_record sizes;
  CHECK(sizes.other_than(64) == 0);
  for (int repeat = 0; repeat < 100; ++repeat) sizes.add(128);
  CHECK(sizes.other_than(64) == 128);
  sizes.add(64);
  CHECK(sizes.other_than(64) == 0);
  CHECK(sizes.other_than(128) == 0);
  for (int ranks = 1; ranks < 40; ++ranks) sizes.add(ranks);
  CHECK(sizes.other_than(39) == 0);
}
