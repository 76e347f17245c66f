// Sparse rows and sharded tables, against a plain map of sums, on any backend.
#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <vector>

#include "lockstep/seed.hpp"
#include "lockstep/sparse.hpp"
#include "support/in_group.hpp"
#include "support/internals.hpp"
#include "support/ranks.hpp"

namespace rows_test {

using row_map = std::map<std::uint64_t, std::vector<double>>;

/// Moves test data to and from a communicator's device.
template <class Transport>
class shelf {
  using device_type = typename Transport::device_type;

 public:
  explicit shelf(const lockstep::communicator<Transport>& world) : link_(lockstep::detail::comm_of(world)) {}

  template <class T>
  lockstep::tensor_view put(const std::vector<T>& values) {
    const std::size_t bytes = values.size() * sizeof(T);
    void* data = held_.emplace_back(link_.device().allocate(bytes)).data();
    link_.device().enqueue(link_.stream(), [&] { link_.device().store(data, values.data(), bytes); });
    return {data, values.size(), lockstep::detail::dtype_of<T>(), device_type::kind};
  }

  template <class T>
  std::vector<T> get(const lockstep::tensor_view& view) {
    CHECK(view.type() == lockstep::detail::dtype_of<T>());
    std::vector<T> values(view.size());
    link_.device().enqueue(link_.stream(), [&] { link_.device().load(values.data(), view.data(), view.size_bytes()); });
    return values;
  }

  template <class Sum = float>
  row_map rows(const lockstep::sparse_rows& merged) {
    const auto indices = get<std::uint64_t>(merged.indices);
    const auto values = get<Sum>(merged.values);
    CHECK(std::is_sorted(indices.begin(), indices.end()));
    row_map result;
    for (std::size_t i = 0; i < values.size(); ++i)
      result[indices[i / (values.size() / merged.count)]].push_back(values[i]);
    CHECK(result.size() == merged.count);
    return result;
  }

 private:
  lockstep::detail::device_comm<device_type>& link_;
  std::vector<typename device_type::memory> held_;
};

/// Any rank can work out any rank's step. Values are small whole numbers, which every dtype holds exactly.
struct random_step {
  std::uint64_t seed;
  std::uint64_t rows;
  std::size_t width;
  std::size_t most;

  std::vector<std::int64_t> indices(int rank) const {
    const std::uint64_t key = lockstep::derive_seed(seed, static_cast<std::uint64_t>(rank));
    std::vector<std::int64_t> result(key % 4 == 0 ? 0 : key / 4 % most + 1);
    for (std::size_t i = 0; i < result.size(); ++i)
      result[i] = static_cast<std::int64_t>(lockstep::derive_seed(key, i) % rows);
    return result;
  }

  static float entry(std::uint64_t row, std::size_t column) {
    return static_cast<float>(lockstep::derive_seed(row, column) % 33) - 16;
  }

  template <class T>
  std::vector<T> table_rows(const std::vector<std::int64_t>& which) const {
    std::vector<T> result;
    for (const std::int64_t row : which) {
      for (std::size_t column = 0; column < width; ++column)
        result.emplace_back(entry(static_cast<std::uint64_t>(row), column));
    }
    return result;
  }

  template <class T>
  std::vector<T> gradients(int rank) const {
    std::vector<T> result;
    const std::size_t size = indices(rank).size() * width;
    result.reserve(size);
    for (std::size_t i = 0; i < size; ++i) result.emplace_back(entry(seed + static_cast<std::uint64_t>(rank), i));
    return result;
  }

  /// Rank r's gradients are a mean over r + 1 samples.
  row_map expected(int ranks) const {
    row_map sums;
    for (int rank = 0; rank < ranks; ++rank) {
      const auto which = indices(rank);
      const auto values = gradients<double>(rank);
      for (std::size_t i = 0; i < values.size(); ++i) {
        std::vector<double>& row = sums[static_cast<std::uint64_t>(which[i / width])];
        row.resize(width);
        row[i % width] += values[i] * (rank + 1) / (ranks * (ranks + 1) / 2.0);
      }
    }
    return sums;
  }
};

inline bool close(const row_map& a, const row_map& b, double tolerance) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [&](const auto& x, const auto& y) {
    return x.first == y.first && std::equal(x.second.begin(), x.second.end(), y.second.begin(), y.second.end(),
                                            [&](double p, double q) { return std::abs(p - q) <= tolerance; });
  });
}

template <class T, class Sum, class World>
void check_random_steps(World& world, std::uint64_t rows, std::size_t width, std::size_t most) {
  const int me = world.rank().value();
  const double tolerance = sizeof(Sum) == 8 ? 1e-11 : 1e-3;
  shelf store(world);
  lockstep::sparse_reducer reducer(world, "words", rows, width, lockstep::detail::dtype_of<T>());
  lockstep::sharded_table table(world, "words", rows, width, lockstep::detail::dtype_of<T>());
  CHECK(world.sum(table.local_rows()) == rows);
  CHECK(world.max(table.local_rows()) - world.min(table.local_rows()) <= 1);
  std::vector<std::int64_t> owned(table.local_rows());
  for (std::size_t i = 0; i < owned.size(); ++i) owned[i] = static_cast<std::int64_t>(table.global_row(i));
  const lockstep::tensor_view shard = store.put(random_step{0, rows, width, most}.table_rows<T>(owned));

  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    const random_step step{seed * 1000 + rows, rows, width, most};
    const row_map expected = step.expected(world.size());
    const lockstep::tensor_view indices = store.put(step.indices(me));
    const lockstep::tensor_view gradients = store.put(step.gradients<T>(me));

    const lockstep::sparse_rows merged = reducer.reduce(indices, gradients, lockstep::mean_over(me + 1));
    const row_map got = store.template rows<Sum>(merged);
    CHECK(close(got, expected, tolerance));
    CHECK(merged.total_weight == world.size() * (world.size() + 1) / 2.0);
    std::uint64_t bits = 0;
    for (const auto& row : got) {
      for (const double value : row.second)
        bits = lockstep::derive_seed(bits, lockstep::detail::bit_cast<std::uint64_t>(value));
    }
    CHECK(world.broadcast_value(bits) == bits);

    const lockstep::tensor_view out = store.put(std::vector<T>(gradients.size()));
    table.lookup(shard, indices, out);
    const std::vector<T> wanted = step.table_rows<T>(step.indices(me));
    const bool exact =
        wanted.empty() || std::memcmp(store.template get<T>(out).data(), wanted.data(), out.size_bytes()) == 0;
    CHECK(exact);
    row_map own;
    const auto ranks = static_cast<std::uint64_t>(world.size());
    for (const auto& [row, values] : expected) {
      if (row % ranks == static_cast<std::uint64_t>(me)) own[row / ranks] = values;
    }
    CHECK(close(store.template rows<Sum>(table.reduce(gradients, lockstep::mean_over(me + 1))), own, tolerance));
  }
}

TEST_CASE_TEMPLATE_DEFINE("rows are looked up and merged as one process would", Backend, random_rows) {
  for (int ranks = 1; ranks <= 4; ++ranks) {
    Backend::run(ranks, [](auto& world) {
      check_random_steps<float, float>(world, 2, 4, 9);
      check_random_steps<float, float>(world, 50, 19, 60);
      check_random_steps<float, float>(world, 5000, 1, 900);
      if (world.size() != 3) return;
      check_random_steps<double, double>(world, 40, 3, 30);
      check_random_steps<lockstep::bfloat16, float>(world, 40, 3, 30);
      check_random_steps<lockstep::float16, float>(world, 7, 8, 30);
    });
  }
}

TEST_CASE_TEMPLATE_DEFINE("repeated rows merge, and a rank may have none", Backend, repeated_rows) {
  Backend::run(3, [](auto& world) {
    const auto me = static_cast<std::size_t>(world.rank().value());
    const std::vector<std::vector<int>> indices{{1, 1, 4}, {4, 7}, {}};
    const std::vector<std::vector<float>> values{{3, 6, 6}, {12, 9}, {}};
    shelf store(world);
    lockstep::sparse_reducer reducer(world, "words", 8, 1);
    const auto merged = reducer.reduce(store.put(indices[me]), store.put(values[me]), lockstep::mean_over(1));
    CHECK(store.rows(merged) == row_map{{1, {3}}, {4, {6}}, {7, {3}}});
  });
}

TEST_CASE_TEMPLATE_DEFINE("weights: zero selects zero, and sums, loss scales and device pointers count", Backend,
                          row_weights) {
  Backend::run(2, [](auto& world) {
    shelf store(world);
    lockstep::sparse_reducer reducer(world, "words", 8, 1);
    const bool first = world.rank() == 0;
    const auto indices = store.put(std::vector<unsigned>{5});
    const auto values = store.put(std::vector<float>{first ? std::numeric_limits<float>::quiet_NaN() : 16});
    const auto* count = static_cast<const int*>(store.put(std::vector<int>{first ? 0 : 2}).data());
    CHECK(store.rows(reducer.reduce(indices, values, lockstep::sum_over(count).with_loss_scale(4))) ==
          row_map{{5, {2}}});
    const lockstep::sparse_rows nothing = reducer.reduce(indices, values, lockstep::end_of_data());
    CHECK(nothing.total_weight == 0);
    CHECK(store.rows(nothing) == row_map{{5, {0}}});
  });
}

TEST_CASE_TEMPLATE_DEFINE("traffic follows the rows touched, and turns dense when that is less", Backend, row_traffic) {
  Backend::run(4, [](auto& world) {
    shelf store(world);
    constexpr std::uint64_t rows = std::uint64_t{1} << 50U;
    lockstep::sparse_reducer reducer(world, "huge", rows, 2);
    const auto values = store.put(std::vector<float>(4, 1));
    const std::uint64_t own = rows - 1 - 2 * static_cast<std::uint64_t>(world.rank().value());
    const auto apart =
        reducer.reduce(store.put(std::vector<std::uint64_t>{own, own - 1}), values, lockstep::mean_over(1));
    CHECK(apart.bytes_received == 6 * 8);
    CHECK(store.rows(apart).begin()->first == rows - 8);
    const auto alike =
        reducer.reduce(store.put(std::vector<std::uint64_t>{rows - 1, 3}), values, lockstep::mean_over(1));
    CHECK(alike.bytes_received == 3 * 8);
    CHECK(store.rows(alike) == row_map{{3, {1, 1}}, {rows - 1, {1, 1}}});
  });
}

TEST_CASE_TEMPLATE_DEFINE("an index out of range is named on every rank, and the job goes on", Backend, bad_rows) {
  Backend::run(3, [](auto& world) {
    shelf store(world);
    lockstep::sparse_reducer reducer(world, "words", 10, 1);
    lockstep::sharded_table table(world, "words", 10, 1);
    const auto shard = store.put(std::vector<float>(table.local_rows(), 7));
    const auto values = store.put(std::vector<float>{1, 1, 1});
    const auto weight = lockstep::mean_over(1);
    for (const int bad : {10, 11, -1}) {
      const auto indices = store.put(std::vector<int>{9, world.rank() == 1 ? bad : 0, world.rank() == 0 ? 0 : 99});
      const std::string expected = test::rank_name(1, 3) + ": the index " + std::to_string(bad) +
                                   " at position 1 is outside the table \"words\"";
      CHECK(test::contains(test::message_of([&] { reducer.reduce(indices, values, weight); }), expected));
      CHECK(test::contains(test::message_of([&] { table.lookup(shard, indices, values); }), expected));
    }
    const auto good = store.put(std::vector<int>{9, 0, 9});
    const auto refusal = [](const std::function<void()>& action, const char* part) {
      CHECK_MESSAGE(test::contains(test::message_of(action), part), part);
    };
    refusal([&] { table.reduce(values, weight); }, "call lookup first");
    refusal([&] { reducer.reduce(values, values, weight); }, "indices of fp32");
    refusal([&] { reducer.reduce(good, values.subview(0, 2), weight); }, "needs 3 rows of 1");
    refusal([&] { reducer.reduce(good, values, lockstep::mean_over(-1)); }, "a weight of -1");
    refusal([&] { table.lookup(shard.subview(0, 1), good, values); }, "of its shard");
    refusal([&] { table.lookup(shard, good, values.as_read_only()); }, "const");
    refusal([&] { lockstep::sharded_table(world, "flat", 4, 0); }, "width 0");
    table.lookup(shard, good, values);
    CHECK(store.template get<float>(values) == std::vector<float>{7, 7, 7});
  });

  const std::string mismatch = test::message_of([] {
    Backend::run(2, [](auto& world) {
      lockstep::sparse_reducer reducer(world, "words", world.rank() == 0 ? 10 : 11, 1);
      reducer.reduce(std::vector<int>{}, std::vector<float>{}, lockstep::mean_over(0));
    });
  });
  CHECK(test::contains(mismatch, test::rank_name(1, 2) + ": the table \"words\" has 11 rows"));
}

TEST_CASE_TEMPLATE_DEFINE("a negative weight behind a pointer is refused", Backend, pointed_weights) {
  Backend::run(2, [](auto& world) {
    shelf store(world);
    lockstep::sparse_reducer reducer(world, "words", 10, 1);
    const auto indices = store.put(std::vector<int>{3});
    const auto values = store.put(std::vector<float>{6});
    const auto reduce_with = [&](float count) {
      const auto* const on_device = static_cast<const float*>(store.put(std::vector{count}).data());
      return store.rows(reducer.reduce(indices, values, lockstep::mean_over(on_device).keep_sum()));
    };
    // The host refuses before anything is sent. Only a GPU's weight gets as far as the other ranks.
    if (world.rank() == 1 || values.memory() == lockstep::memory_kind::cuda) {
      const std::string message = test::message_of([&] { reduce_with(world.rank() == 1 ? -1 : 3); });
      CHECK_MESSAGE((test::contains(message, test::rank_name(1, 2) + ": ") && test::contains(message, "not a count")),
                    message);
    }
    CHECK(reduce_with(2) == row_map{{3, {24}}});
  });
}

TEST_CASE_TEMPLATE_DEFINE("one rank's SIGTERM reaches all in the next sparse step", Backend, stop_request) {
  Backend::run(2, [](auto& world) {
    shelf store(world);
    lockstep::sparse_reducer reducer(world, "words", 2, 1);
    lockstep::sharded_table table(world, "words", 2, 1);
    const auto indices = store.put(std::vector<int>{1});
    const auto values = store.put(std::vector<float>{6});
    const auto shard = store.put(std::vector<float>{0});
    CHECK(test::contains(test::message_of([&] { table.lookup(shard, indices, shard); }), "overlaps its shard"));
    if (world.rank() == 0) world.job().catch_sigterm();
    for (const bool is_stopped : {false, true}) {
      if (is_stopped && world.rank() == 0) std::raise(SIGTERM);
      table.lookup(shard, indices, values);
      table.reduce(values, lockstep::mean_over(1));
      reducer.reduce(indices, values, lockstep::mean_over(1));
      CHECK(table.stop_requested() == is_stopped);
      CHECK(reducer.stop_requested() == is_stopped);
    }
  });
}

}  // namespace rows_test

/// Use it inside the namespace rows_test.
#define ROWS_SUITE(Backend)                            \
  TEST_CASE_TEMPLATE_INVOKE(random_rows, Backend);     \
  TEST_CASE_TEMPLATE_INVOKE(repeated_rows, Backend);   \
  TEST_CASE_TEMPLATE_INVOKE(row_weights, Backend);     \
  TEST_CASE_TEMPLATE_INVOKE(row_traffic, Backend);     \
  TEST_CASE_TEMPLATE_INVOKE(pointed_weights, Backend); \
  TEST_CASE_TEMPLATE_INVOKE(stop_request, Backend);    \
  TEST_CASE_TEMPLATE_INVOKE(bad_rows, Backend)
