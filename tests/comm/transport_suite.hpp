// What every transport must do. Instantiate it with LOCKSTEP_TRANSPORT_SUITE(backend); see support/host_backend.hpp.
// Each case holds at any world size and leaves the job healthy, so one launched job can run them all.
#pragma once

#include <doctest/doctest.h>

#include <array>
#include <numeric>
#include <ostream>

#include "support/ranks.hpp"
#include "support/tensor.hpp"

namespace test::transport_suite {

using lockstep::dtype;
using lockstep::global_rank;
using lockstep::reduce_op;
using counts = std::vector<std::size_t>;

inline constexpr std::array<dtype, 12> all_dtypes{dtype::f64, dtype::f32, dtype::f16, dtype::bf16,
                                                  dtype::i8,  dtype::u8,  dtype::i16, dtype::u16,
                                                  dtype::i32, dtype::u32, dtype::i64, dtype::u64};

/// Calls `body(world, rank, ranks)` at every world size.
template <class Backend, class Body>
void at_every_size(const Body& body) {
  for (int ranks = 1; ranks <= Backend::max_ranks; ++ranks) {
    Backend::run(ranks, [&](auto& world) {
      body(world, static_cast<std::size_t>(world.rank().value()), static_cast<std::size_t>(world.size()));
      world.check();
    });
  }
}

/// Small whole numbers, so that every dtype holds them and their sums exactly.
inline std::size_t sample(std::size_t rank, std::size_t i) { return (i * 7 + rank * 5 + i / 13) % 17; }
inline numbers samples(std::size_t rank, std::size_t count, std::size_t first = 0) {
  return generate(count, [&](std::size_t i) { return sample(rank, first + i); });
}

inline numbers reduced(std::size_t ranks, std::size_t count, reduce_op op, std::size_t first = 0) {
  return generate(count, [&](std::size_t i) {
    std::size_t result = sample(0, first + i);
    for (std::size_t rank = 1; rank < ranks; ++rank) {
      const std::size_t value = sample(rank, first + i);
      result = op == reduce_op::min   ? std::min(result, value)
               : op == reduce_op::max ? std::max(result, value)
                                      : result + value;
    }
    return result;
  });
}

/// Rank 1 has nothing, and the last rank a lot.
inline counts uneven(std::size_t ranks, std::size_t large) {
  counts parts(ranks, 3);
  if (ranks > 1) parts[1] = 0;
  parts.back() += large;
  return parts;
}

inline std::size_t sum_before(const counts& parts, std::size_t rank) {
  return std::accumulate(parts.begin(), parts.begin() + static_cast<std::ptrdiff_t>(rank), std::size_t{0});
}

inline numbers concatenated(const counts& parts) {
  numbers all;
  for (std::size_t rank = 0; rank < parts.size(); ++rank) {
    const numbers part = samples(rank, parts[rank]);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

TEST_CASE_TEMPLATE_DEFINE("all_reduce takes every dtype and operation, misaligned too", Backend, every_dtype) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    for (const dtype type : all_dtypes) {
      for (const reduce_op op : {reduce_op::sum, reduce_op::mean, reduce_op::min, reduce_op::max}) {
        tensor data(world, samples(rank, 101), type, {rank * 3 + 1});
        world.all_reduce(data, op);
        numbers expected = reduced(ranks, 101, op);
        const bool floating = lockstep::detail::is_floating(type);
        for (double& value : expected) {
          if (op == reduce_op::mean) value = floating ? value / world.size() : std::floor(value / world.size());
        }
        const double rounding = type == dtype::bf16 ? 0.25 : type == dtype::f16 ? 0.04 : 4e-6;
        CHECK_MESSAGE(distance(data.get(), expected) <= (op == reduce_op::mean ? rounding : 0),
                      std::string(name_of(type)));
      }
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("all_reduce is right at every size, in any mix of memory", Backend, every_size) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    for (const std::size_t count : counts{0, 1, 255, 2049, 70001}) {
      const numbers own = samples(rank, count);
      const numbers expected = reduced(ranks, count, reduce_op::sum);
      for (const bool shared : {false, true, rank % 2 == 0}) {
        tensor data(world, own, dtype::f32, {4 * rank, shared});
        world.all_reduce(data, reduce_op::sum);
        CHECK(distance(data.get(), expected) == 0);
      }
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("every rank gets the same bits of an inexact mean", Backend, same_bits) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t) {
    for (const std::size_t count : counts{77, 5003}) {
      random_stream random(rank);
      tensor data(world, generate(count, [&](std::size_t) { return random.real(); }), dtype::f32, {4 * rank});
      world.all_reduce(data, reduce_op::mean);
      const numbers own = data.get();
      world.broadcast(data, global_rank(0));
      CHECK(own == data.get());
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("the mean of large half values does not overflow", Backend, half_mean) {
  at_every_size<Backend>([](auto& world, std::size_t, std::size_t) {
    tensor data(world, numbers(40, 40000), dtype::f16);
    world.all_reduce(data, reduce_op::mean);
    CHECK(distance(data.get(), numbers(40, 40000)) <= 32);
  });
}

TEST_CASE_TEMPLATE_DEFINE("broadcast keeps every bit, and reduce changes only the root", Backend, rooted) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    const global_rank root(world.size() - 1);
    for (const dtype type : {dtype::f32, dtype::f16, dtype::i64}) {
      const auto noise = [&](std::size_t seed) {
        random_stream random(seed);
        bytes stored(40001 * size_of(type));
        for (unsigned char& byte : stored) byte = static_cast<unsigned char>(random.next());
        return stored;
      };
      tensor data(world, numbers(40001), type, {0, type == dtype::f16});
      data.set_bytes(noise(rank));
      world.broadcast(data, root);
      CHECK((data.get_bytes() == noise(ranks - 1)));

      data.set(samples(rank, 40001));
      world.reduce(data, reduce_op::sum, root);
      CHECK(distance(data.get(), world.rank() == root ? reduced(ranks, 40001, reduce_op::sum) : samples(rank, 40001)) ==
            0);
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("all_gather and reduce_scatter take even and uneven parts, in place too", Backend, parts) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    for (const counts& parts : {counts(ranks, 5), uneven(ranks, 2), uneven(ranks, 40000)}) {
      const std::size_t total = sum_before(parts, ranks);
      const std::size_t first = sum_before(parts, rank);
      const numbers own_sum = reduced(ranks, parts[rank], reduce_op::sum, first);
      for (const bool shared : {false, true}) {
        tensor mine(world, samples(rank, parts[rank]));
        tensor all(world, numbers(total), dtype::f32, {0, shared});
        parts[0] == 5 ? world.all_gather(mine, all) : world.all_gather(std::as_const(mine), all, parts);
        CHECK(distance(all.get(), concatenated(parts)) == 0);

        all.set(samples(rank, total));
        parts[0] == 5 ? world.reduce_scatter(all, mine, reduce_op::sum)
                      : world.reduce_scatter(all, mine, parts, reduce_op::sum);
        CHECK(distance(mine.get(), own_sum) == 0);
        CHECK(distance(all.get(), samples(rank, total)) == 0);

        const lockstep::tensor_view own = all.view().subview(first, parts[rank]);
        world.reduce_scatter(all, own, parts, reduce_op::sum);
        world.all_gather(own, all, parts);
        CHECK(distance(all.get(), reduced(ranks, total, reduce_op::sum)) == 0);
      }
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("gather and scatter need the whole only on the root", Backend, gather_scatter) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    const global_rank root(world.size() / 2);
    const bool is_root = world.rank() == root;
    for (const counts& parts : {counts(ranks, 5), uneven(ranks, 40000)}) {
      tensor mine(world, samples(rank, parts[rank]), dtype::i32);
      tensor all(world, numbers(is_root ? sum_before(parts, ranks) : 0), dtype::i32);
      parts[0] == 5 ? world.gather(mine, all, root) : world.gather(mine, all, is_root ? parts : counts{}, root);
      if (is_root) CHECK(distance(all.get(), concatenated(parts)) == 0);

      mine.set(numbers(parts[rank]));
      parts[0] == 5 ? world.scatter(all, mine, root) : world.scatter(all, mine, is_root ? parts : counts{}, root);
      CHECK(distance(mine.get(), samples(rank, parts[rank])) == 0);
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("all_to_all delivers each pair's own count", Backend, all_to_all) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    for (const bool even : {true, false}) {
      const auto count_of = [&](std::size_t from, std::size_t to) -> std::size_t {
        return even ? 4 : from == 1 && to == 0 ? 40000 : (from + 2 * to) % 3;
      };
      counts sent;
      counts received;
      numbers outgoing;
      numbers expected;
      for (std::size_t peer = 0; peer < ranks; ++peer) {
        sent.push_back(count_of(rank, peer));
        received.push_back(count_of(peer, rank));
        for (const double value : samples(rank, sent.back(), peer)) outgoing.push_back(value);
        for (const double value : samples(peer, received.back(), rank)) expected.push_back(value);
      }
      tensor out(world, outgoing, dtype::f64);
      tensor in(world, numbers(expected.size()), dtype::f64);
      even ? world.all_to_all(out, in) : world.all_to_all(out, sent, in, received);
      CHECK(distance(in.get(), expected) == 0);
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("a tensor passed along the ranks arrives whole", Backend, send_receive) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t) {
    const int me = world.rank().value();
    for (const std::size_t count : counts{0, 3, 50001}) {
      tensor data(world, samples(rank, count));
      if (me > 0) world.receive(data, global_rank(me - 1));
      if (me + 1 < world.size()) world.send(data, global_rank(me + 1));
      CHECK(distance(data.get(), samples(0, count)) == 0);
    }
    world.barrier();
  });
}

TEST_CASE_TEMPLATE_DEFINE("sends and receives that are posted together need no order", Backend, posted_together) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    const global_rank next(static_cast<int>((rank + 1) % ranks));
    const std::size_t before = (rank + ranks - 1) % ranks;
    const global_rank previous(static_cast<int>(before));
    for (const std::size_t count : counts{0, 3, 150'001}) {
      tensor large(world, samples(rank, count));
      tensor small(world, samples(rank, 5, 1), dtype::i64);
      tensor backwards(world, samples(rank, 9, 2), dtype::f16);
      tensor large_in(world, numbers(count));
      tensor small_in(world, numbers(5), dtype::i64);
      tensor backwards_in(world, numbers(9), dtype::f16);
      // With two ranks all three go to one peer, and arrive in their order. With one they are copies.
      world.send_receive({{large, next}, {small, next}, {backwards, previous}},
                         {{large_in, previous}, {small_in, previous}, {backwards_in, next}});
      CHECK(distance(large_in.get(), samples(before, count)) == 0);
      CHECK(small_in.get() == samples(before, 5, 1));
      CHECK(backwards_in.get() == samples((rank + 1) % ranks, 9, 2));
    }
    // One side may use the plain calls, and a rank may post nothing.
    tensor out(world, {1.0 + static_cast<double>(rank)});
    tensor in(world, {0});
    if (rank == 1) {
      world.receive(in, previous);
      world.send(out, previous);
    } else if (rank == 0 && ranks > 1) {
      world.send_receive({{out, next}}, {{in, next}});
    } else {
      world.send_receive({}, {});
    }
    CHECK(in.get()[0] == (rank == 1 ? 1 : rank == 0 && ranks > 1 ? 2 : 0));
  });
}

TEST_CASE_TEMPLATE_DEFINE("split sorts ranks by colour and key, and groups nest", Backend, groups) {
  at_every_size<Backend>([](auto& world, std::size_t, std::size_t) {
    const int me = world.rank().value();
    std::vector<int> same_parity;
    for (int rank = world.size() - 1; rank >= 0; --rank) {
      if (rank % 2 == me % 2) same_parity.push_back(rank);
    }
    const auto reversed = world.split(me % 2 == 0 ? -7 : 1'000'000, -me);
    CHECK(reversed.all_gather_value(me) == same_parity);
    CHECK(same_parity.at(static_cast<std::size_t>(reversed.rank().value())) == me);
    CHECK(reversed.broadcast_value(me) == same_parity[0]);

    // Equal keys keep the parent's order. A group outlives its parent, and others may be in the middle of their calls.
    const auto pair = world.split(0).split(me / 2);
    CHECK(pair.rank() == me % 2);
    tensor data(pair, samples(static_cast<std::size_t>(me % 2), 70'001));
    for (int round = 0; round <= me / 2; ++round) pair.barrier();
    pair.all_reduce(data, reduce_op::sum);
    CHECK(distance(data.get(), reduced(static_cast<std::size_t>(pair.size()), 70'001, reduce_op::sum)) == 0);
    CHECK(world.sum(reversed.rank() == 0 ? reversed.size() : 0) == world.size());
    reversed.check();
  });
}

TEST_CASE_TEMPLATE_DEFINE("scalars and host vectors take one line", Backend, scalars) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    CHECK(world.sum(rank + 1) == ranks * (ranks + 1) / 2);
    CHECK(world.sum(std::int64_t{1} << 53U | 1) == (std::int64_t{1} << 53U | 1) * world.size());
    CHECK(world.mean(2.0 * static_cast<double>(rank)) == doctest::Approx(world.size() - 1));
    CHECK(world.min(-world.rank().value()) == 1 - world.size());
    CHECK(world.max(static_cast<float>(rank) - 9.5F) == static_cast<float>(ranks) - 10.5F);
    CHECK(world.broadcast_value(rank == 0));
    CHECK(world.all_gather_value(std::array<std::size_t, 2>{rank, 7}).back()[0] == ranks - 1);

    std::vector<float> values(3, 1);
    world.all_reduce(values, reduce_op::sum);
    CHECK(values[2] == static_cast<float>(ranks));
  });
}

TEST_CASE_TEMPLATE_DEFINE("a mean of the largest numbers is finite", Backend, large_mean) {
  at_every_size<Backend>([](auto& world, std::size_t, std::size_t) {
    CHECK(world.mean(3e38F) == doctest::Approx(3e38).epsilon(1e-6));
    for (const auto& [type, large] : {std::pair{dtype::f32, -3e38}, {dtype::bf16, 3e38}, {dtype::f64, 1.7e308}}) {
      tensor values(world, numbers(70, large), type);
      world.all_reduce(values, reduce_op::mean);
      CHECK(distance(values.get(), numbers(70, large)) < std::abs(large) / 100);
    }
  });
}

TEST_CASE_TEMPLATE_DEFINE("columns are gathered as they lie, and a flat view goes with any layout", Backend, layouts) {
  at_every_size<Backend>([](auto& world, std::size_t rank, std::size_t ranks) {
    const auto columns = [](const lockstep::tensor_view& flat) {
      return flat.with_shape({2, flat.size() / 2}, {1, 2});
    };
    counts parts;
    for (std::size_t peer = 0; peer < ranks; ++peer) parts.push_back(2 * peer);
    const std::size_t before = rank * (rank - 1);
    tensor mine(world, generate(parts[rank], [&](std::size_t i) { return before + i; }));
    tensor all(world, numbers(ranks * (ranks - 1)));
    world.all_gather(columns(mine.view()), columns(all.view()), parts);
    CHECK(all.get() == generate(ranks * (ranks - 1), [](std::size_t i) { return i; }));

    tensor matrix(world, rank == 0 ? numbers{0, 3, 1, 4, 2, 5} : numbers(6));
    world.broadcast(rank % 2 == 0 ? columns(matrix.view()) : matrix.view(), global_rank(0));
    world.require_same("the matrix", matrix);
    CHECK(matrix.get() == numbers{0, 3, 1, 4, 2, 5});
  });
}

TEST_CASE_TEMPLATE_DEFINE("a bad argument is refused by name, and the job goes on", Backend, refusals) {
  at_every_size<Backend>([](auto& world, std::size_t, std::size_t ranks) {
    tensor two(world, {1, 2});
    tensor many(world, numbers(2 * ranks + 1));
    tensor wide(world, numbers(2 * ranks), dtype::f64);
    const auto refuses = [&](const std::string& cause, const std::function<void()>& action) {
      const std::string message = message_of(action);
      CHECK_MESSAGE(contains(message, cause), message);
      CHECK(contains(message, "rank " + std::to_string(world.job().rank().value()) + ": "));
    };
    refuses("const", [&] { world.all_reduce(std::as_const(two), reduce_op::sum); });
    refuses("null pointer",
            [&] { world.all_reduce(lockstep::host_view(static_cast<float*>(nullptr), 4), reduce_op::sum); });
    refuses("the ranks are 0 to", [&] { world.broadcast(two, global_rank(world.size())); });
    refuses("add up to", [&] { world.all_gather(two, many); });
    refuses("one for each rank", [&] { world.all_gather(two, many, counts(ranks + 1)); });
    refuses("one dtype", [&] { world.all_gather(two, wide); });
    refuses("in place", [&] { world.all_to_all(wide, wide); });
    refuses("itself", [&] { world.send(two, world.rank()); });
    refuses("the ranks are 0 to", [&] { world.send_receive({{two, global_rank(world.size())}}, {}); });
    refuses("const", [&] { world.send_receive({{many, world.rank()}}, {{std::as_const(two), world.rank()}}); });
    refuses("do not overlap", [&] { world.send_receive({{two, world.rank()}}, {{two, world.rank()}}); });
    CHECK(world.sum(1) == world.size());
  });
}

}  // namespace test::transport_suite

#define LOCKSTEP_TRANSPORT_SUITE(backend)              \
  namespace test::transport_suite {                    \
  TEST_CASE_TEMPLATE_INVOKE(every_dtype, backend);     \
  TEST_CASE_TEMPLATE_INVOKE(every_size, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(same_bits, backend);       \
  TEST_CASE_TEMPLATE_INVOKE(half_mean, backend);       \
  TEST_CASE_TEMPLATE_INVOKE(rooted, backend);          \
  TEST_CASE_TEMPLATE_INVOKE(parts, backend);           \
  TEST_CASE_TEMPLATE_INVOKE(gather_scatter, backend);  \
  TEST_CASE_TEMPLATE_INVOKE(all_to_all, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(send_receive, backend);    \
  TEST_CASE_TEMPLATE_INVOKE(posted_together, backend); \
  TEST_CASE_TEMPLATE_INVOKE(groups, backend);          \
  TEST_CASE_TEMPLATE_INVOKE(scalars, backend);         \
  TEST_CASE_TEMPLATE_INVOKE(large_mean, backend);      \
  TEST_CASE_TEMPLATE_INVOKE(layouts, backend);         \
  TEST_CASE_TEMPLATE_INVOKE(refusals, backend);        \
  }
