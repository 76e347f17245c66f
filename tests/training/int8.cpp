// The 8-bit wire on the host.
#include "support/allocation_count.hpp"
#include "support/host_backend.hpp"
#include "training/int8_suite.hpp"

LOCKSTEP_INT8_SUITE(test::shared_memory)

namespace test::training_suite {

TEST_CASE("on one host of CPUs there is no wire, and int8 rounds nothing") {
  shared_memory::run(2, [](auto& world) {
    int8_trial trial(world, {{7, 7}});
    CHECK(trial.step(1) == trial.exact(1, {1, 1}));
  });
}

TEST_CASE("an int8 step allocates nothing") {
  shared_memory::run(3, [](auto& world) {
    int8_trial trial(world, {{7, 9, 7}, false, dtype::f32, 2048});
    for (int step = 0; step < 4; ++step) trial.step(1);
    const std::size_t warm = allocations_of_this_thread();
    trial.replica().synchronize(mean_over(1));
    CHECK(allocations_of_this_thread() == warm);
  });
}

TEST_CASE("an int8 step sends a quarter of fp32's bytes, however many ranks a host has") {
  constexpr std::size_t count = 9 * 8 * 256;
  const std::string letters = "abaacaaba";
  const host_list hosts(letters.begin(), letters.end());
  const auto sent_in = [&](int steps) {
    const traffic sent = on_played_hosts(9, letters, [&](lockstep::host::communicator& world) {
      int8_trial trial(world, {hosts, false, dtype::f32, 0, {count}});
      for (int step = 0; step < steps; ++step)
        CHECK(distance(trial.step(1), trial.exact(1, numbers(9, 1))) < 2 * half_code);
    });
    double total = 0;
    for (const auto& pair : sent) total += static_cast<double>(pair.second);
    return total;
  };
  const double total = sent_in(1) - sent_in(0);
  // Each element goes to its owner from two hosts, and comes back to two.
  CHECK(total > 4 * count);
  CHECK(total < 4.4 * count);
}

TEST_CASE("the processor's fastest int8 path has the portable one's bits, from the least floats to the greatest") {
  using namespace lockstep::detail;
  constexpr std::size_t count = 5 * int8_block::length - 9;
  const auto round_trips = [](double largest, int8_codec codec) {
    std::vector<float> errors(5 * int8_block::length);
    std::vector<int8_block> blocks(5);
    const double one = 1;
    const std::uint32_t is_void = 0;
    random_stream random(1);
    numbers results;
    for (int step = 0; step < 3; ++step) {
      bytes stored = encode(
          generate(count, [&](std::size_t) { return random.chance(5) ? 0 : random.real() * largest; }), dtype::f32);
      const numbers given = decode(stored, dtype::f32);
      const slice values{stored.data(), count, dtype::f32};
      quantise_slices(only(values), {&one}, {errors.data(), &is_void}, blocks.data(), codec);
      CHECK_FALSE(dequantise_slices({nullptr, nullptr, 0, 0, blocks.data(), 1}, only(values), codec));
      const numbers found = decode(stored, dtype::f32);
      CHECK(distance(found, given) < std::max(2 * half_code * largest, 0x1p-126));
      results.insert(results.end(), found.begin(), found.end());
    }
    return results;
  };
  for (const double largest : {1e-42, 1e-37, 1.0, 3.3e38})
    CHECK(round_trips(largest, int8_codec::fastest()) == round_trips(largest, {}));
}

}  // namespace test::training_suite
