// What is particular to several hosts: how much crosses between them, and the arithmetic on partial results.
#include <doctest/doctest.h>
#include <sys/mman.h>

#include <atomic>
#include <cmath>
#include <limits>
#include <set>

#include "comm/transport_suite.hpp"
#include "lockstep/data_parallel.hpp"
#include "support/networks.hpp"

namespace {

using lockstep::dtype;
using lockstep::global_rank;
using lockstep::reduce_op;
using world_type = lockstep::host::communicator;

/// The most that any host sends, in units of `bytes`.
double most_sent(const test::traffic& sent, const std::string& hosts, std::size_t bytes) {
  std::map<char, std::size_t> by_host;
  std::size_t most = 0;
  for (const auto& [pair, count] : sent) {
    const char from = hosts[static_cast<std::size_t>(pair.first)];
    if (from != hosts[static_cast<std::size_t>(pair.second)]) most = std::max(most, by_host[from] += count);
  }
  return static_cast<double>(most) / static_cast<double>(bytes);
}

double most_sent_by(const std::string& hosts, std::size_t bytes, const std::function<void(world_type&)>& body) {
  return most_sent(test::on_played_hosts(static_cast<int>(hosts.size()), hosts, body), hosts, bytes);
}

/// Differs between any two elements that a wrong offset could confuse.
std::vector<std::int32_t> ramp(std::size_t count, int factor) {
  std::vector<std::int32_t> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<std::int32_t>(i) * factor;
  return values;
}

}  // namespace

TEST_CASE("each of H hosts sends 2(H-1)/H of an all-reduce, however many ranks it has") {
  constexpr std::size_t count = 100'003;
  for (const std::string hosts : {"aabb", "aaaabbbb", "abab", "aaabbc", "abcde", "aabbccddeeffgg"}) {
    const double sent = most_sent_by(hosts, 4 * count, [&](world_type& world) {
      std::vector<std::int32_t> values = ramp(count, world.rank().value() + 1);
      world.all_reduce(values, reduce_op::sum);
      CHECK((values == ramp(count, world.size() * (world.size() + 1) / 2)));
    });
    const auto all = static_cast<double>(std::set(hosts.begin(), hosts.end()).size());
    CHECK_MESSAGE(sent == doctest::Approx(2 * (all - 1) / all).epsilon(0.01), hosts);
  }
}

TEST_CASE("a reduce-scatter, an all-gather and a broadcast cross to each host once") {
  constexpr std::size_t part = 20'000;
  for (const std::string hosts : {"aaabbb", "aaaabb", "abcabc"}) {
    const auto share_outside = hosts == "aaabbb" ? 0.5 : 2.0 / 3;
    const auto sent = [&](const std::function<void(world_type&, std::vector<float>&, std::vector<float>&)>& call) {
      return most_sent_by(hosts, 4 * 6 * part, [&](world_type& world) {
        std::vector<float> whole(6 * part);
        std::vector<float> mine(part);
        call(world, whole, mine);
      });
    };
    CHECK(sent([](auto& world, auto& whole, auto& mine) { world.reduce_scatter(whole, mine, reduce_op::sum); }) ==
          doctest::Approx(share_outside).epsilon(0.01));
    CHECK(sent([](auto& world, auto& whole, auto& mine) { world.all_gather(mine, whole); }) ==
          doctest::Approx(share_outside).epsilon(0.01));
    CHECK(sent([](auto& world, auto& whole, auto&) { world.broadcast(whole, global_rank(3)); }) ==
          doctest::Approx(hosts == "abcabc" ? 2 : 1).epsilon(0.01));
  }
}

TEST_CASE("a rank talks to a number of hosts that grows with their logarithm") {
  const test::traffic sent = test::on_played_hosts(37, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJK", [](world_type& world) {
    std::vector<std::int32_t> values = ramp(9001, 1);
    world.all_reduce(values, reduce_op::sum);
    CHECK((values == ramp(9001, 37)));
    CHECK(world.sum(world.rank().value()) == 37 * 18);
  });
  std::map<int, int> peers;
  for (const auto& each : sent) ++peers[each.first.first];
  // In each of six hops one for the agreement, the halving and the gathering; and two at set-up.
  for (const auto& [rank, count] : peers) CHECK(count <= 3 * 6 + 2);
}

TEST_CASE("more pieces than are on the wire at once arrive in their places, on unequal hosts") {
  constexpr std::size_t count = 1'000'003;
  test::on_played_hosts(4, "abac", [](world_type& world) {
    const int rank = world.rank().value();
    std::vector<std::int32_t> values = ramp(count, rank + 1);
    const std::vector<std::size_t> parts{3, 0, count - 10, 7};
    const lockstep::tensor_view own =
        lockstep::host_view(values.data() + test::transport_suite::sum_before(parts, static_cast<std::size_t>(rank)),
                            parts.at(static_cast<std::size_t>(rank)));
    world.reduce_scatter(values, own, parts, reduce_op::sum);
    world.all_gather(own, values, parts);
    CHECK((values == ramp(count, 10)));
    world.all_reduce(values, reduce_op::sum);
    CHECK((values == ramp(count, 40)));
  });
}

TEST_CASE("a broadcast does not write to its root, also where the root is in no lane") {
  constexpr std::size_t count = 5000;
  void* const pages = ::mmap(nullptr, count * sizeof(float), PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(pages != MAP_FAILED);
  test::on_played_hosts(3, "aab", [&](world_type& world) {
    if (world.rank() == 1)
      return world.broadcast(lockstep::host_view(static_cast<const float*>(pages), count), world.rank());
    std::vector<float> values(count, 1);
    world.broadcast(values, global_rank(1));
    CHECK((values == std::vector<float>(count)));
  });
  ::munmap(pages, count * sizeof(float));
}

TEST_CASE("half types are rounded once, and a mean of integers is exact, across hosts too") {
  test::on_played_hosts(4, "aabb", [](world_type& world) {
    const auto rank = static_cast<std::size_t>(world.rank().value());
    for (const std::size_t count : {std::size_t{3}, std::size_t{5000}}) {
      // The first host's sum, 257, is no bf16.
      test::tensor halves(world, test::numbers(count, test::numbers{256, 1, -256, 0}[rank]), dtype::bf16);
      world.all_reduce(halves, reduce_op::sum);
      CHECK((halves.get() == test::numbers(count, 1)));
    }
    constexpr std::uint64_t most = std::numeric_limits<std::uint64_t>::max();
    constexpr std::int64_t least = std::numeric_limits<std::int64_t>::min();
    std::vector<std::uint64_t> large{most - 2 * rank};
    world.all_reduce(large, reduce_op::mean);
    CHECK(large[0] == most - 3);
    const std::vector<std::int64_t> whole{least, least + static_cast<std::int64_t>(rank),
                                          -static_cast<std::int64_t>(rank), 7};
    std::vector<std::int64_t> mine(1);
    world.reduce_scatter(whole, mine, reduce_op::mean);
    CHECK(mine[0] == std::vector<std::int64_t>{least, least + 2, -1, 7}[rank]);
  });
}

TEST_CASE("a step sends one model between two hosts, and half of one on a 16-bit wire") {
  constexpr std::size_t count = 200'000;
  for (const bool is_sharded : {false, true}) {
    for (const dtype wire : {dtype::f32, dtype::bf16}) {
      const auto sent_in = [&](int steps) {
        return most_sent_by("aabb", 4 * count, [&](world_type& world) {
          std::vector<float> weights(count);
          std::vector<float> gradient(count);
          lockstep::parameters model;
          model.add("weight", weights, gradient);
          lockstep::data_parallel_options options;
          options.wire_type = wire;
          options.shard_optimizer = is_sharded;
          lockstep::data_parallel replica(world, model, options);
          for (int step = 0; step < steps; ++step) {
            gradient.assign(count, static_cast<float>(world.rank().value()));
            replica.synchronize(lockstep::mean_over(1));
            if (!is_sharded) CHECK((gradient == std::vector<float>(count, 1.5F)));
          }
        });
      };
      CHECK(sent_in(1) - sent_in(0) ==
            doctest::Approx((wire == dtype::f32 ? 1 : 0.5) / (is_sharded ? 2 : 1)).epsilon(0.01));
    }
  }
}

TEST_CASE("calls that differ within a host or between hosts are named, and return no data") {
  for (const int odd : {1, 2}) {
    for (const std::size_t count : {std::size_t{8}, std::size_t{8000}}) {
      std::atomic<int> untouched{0};
      const std::string message = test::message_of([&] {
        test::on_played_hosts(3, "aab", [&](world_type& world) {
          std::vector<float> data(world.rank() == odd ? 6 : count, 1);
          CHECK_THROWS_AS(world.all_reduce(data, reduce_op::sum), lockstep::error);
          untouched += data == std::vector<float>(data.size(), 1) ? 1 : 0;
          world.barrier();
        });
      });
      CHECK(untouched == 3);
      CHECK_MESSAGE(test::contains(message, "all_reduce(sum, 6 x fp32)"), message);
    }
  }
}

TEST_CASE("layouts that differ are a mismatch, though each host's first rank is flat") {
  const std::string message = test::message_of([] {
    test::on_played_hosts(4, "aabb", [](world_type& world) {
      std::vector<int> data(6);
      const lockstep::tensor_view flat = lockstep::host_view(data.data(), 6);
      const int rank = world.rank().value();
      CHECK_THROWS(world.all_reduce(rank == 1   ? flat.with_shape({2, 3})
                                    : rank == 3 ? flat.with_shape({2, 3}, {1, 2})
                                                : flat,
                                    reduce_op::sum));
    });
  });
  CHECK_MESSAGE(test::contains(message, "layout"), message);
}
