// The 8-bit wire on the host.
#include "lockstep/detail/engine/int8_route.hpp"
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

TEST_CASE("a host sends a byte for each element that others own, however many ranks it has") {
  using namespace lockstep::detail;
  const bucket whole{dtype::f32, dtype::f32, 12 * 2560, {{0, 0, 12 * 2560}}};
  const host_list hosts{5, 6, 5, 5, 7, 5, 5, 6, 5, 5, 6, 5};
  std::vector<int8_route> routes;
  routes.reserve(hosts.size());
  for (int rank = 0; rank < 12; ++rank) routes.emplace_back(whole, host_layout(hosts, rank), nullptr);
  for (std::size_t owner = 0; owner < 12; ++owner) {
    std::array<std::size_t, 8> from_host{};
    for (std::size_t rank = 0; rank < 12; ++rank) {
      const std::size_t sent = partition(routes[rank].bytes_sent).count(static_cast<int>(owner));
      CHECK(sent == partition(routes[owner].bytes_received).count(static_cast<int>(rank)));
      from_host[hosts[rank]] += sent;
      if (hosts[rank] != hosts[owner]) CHECK(partition(routes[rank].floats_handed).count(static_cast<int>(owner)) == 0);
    }
    for (const std::size_t host : {5U, 6U, 7U}) CHECK(from_host[host] == (host == hosts[owner] ? 0 : 2600));
  }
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
