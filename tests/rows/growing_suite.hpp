// Sharded tables that change their size, on any backend.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "rows/growing_model.hpp"

namespace rows_test {

using counts = std::vector<std::uint8_t>;
inline constexpr auto copied = lockstep::new_rows::copied;

inline void check_refusal(const std::function<void()>& action, const std::string& part) {
  const std::string message = test::message_of(action);
  CHECK_MESSAGE(test::contains(message, part), part, " is not in: ", message);
}

/// This rank's rows, of `width` elements that are `value(row, column)`.
template <class T, class Table, class Value>
std::vector<T> own_rows(const Table& table, std::size_t width, const Value& value) {
  std::vector<T> result(table.local_rows() * width);
  for (std::size_t at = 0; at < result.size(); ++at)
    result[at] = static_cast<T>(value(table.global_row(at / width), at % width));
  return result;
}

TEST_CASE_TEMPLATE_DEFINE("a table that grows and is pruned under Adam matches one process", Backend, growing_rows) {
  for (const int ranks : Backend::max_ranks > 4 ? std::vector{1, 3, 5, 6} : std::vector{1, 3, 4}) {
    Backend::run(ranks, [](auto& world) {
      plain_run plain;
      sharded_run run(world);
      run.start();
      for (std::uint64_t step = 0; step < 14; ++step) {
        plain.step(step);
        run.step(step);
        REQUIRE(run.matches(plain));
        if (!recipe::resizes_after(step)) continue;
        for (std::size_t row = 0; row < run.table.local_rows(); ++row)
          CHECK(run.table.old_row(row) == plain.old_rows[run.table.global_row(row)]);
        for (std::uint64_t row = 0; row < plain.new_rows.size(); ++row)
          CHECK(run.table.new_row(row) == plain.new_rows[row]);
      }
      CHECK(plain.new_rows.size() > 64);  // beyond one word of the survivors' bits
    });
  }
}

TEST_CASE_TEMPLATE_DEFINE("a table may shrink below its ranks, and to nothing, and grow again", Backend, few_rows) {
  Backend::run(3, [](auto& world) {
    shelf store(world);
    lockstep::sharded_table table(world, "points", 5, 1);
    // Three bytes a row, which no wider word can move.
    const auto bytes_of = [&](const std::vector<unsigned>& labels) {
      return own_rows<std::uint8_t>(table, 3, [&](auto row, auto column) { return labels[row] * (column + 1); });
    };
    lockstep::tensor_view array = store.put(bytes_of({1, 2, 3, 4, 5}));
    const auto resize = [&](const counts& copies, std::uint64_t appended, const std::vector<unsigned>& expected) {
      const counts own = own_rows<std::uint8_t>(table, 1, [&](auto row, auto) { return copies[row]; });
      const bool keeps_all = own == counts(own.size(), 1);
      table.resize(keeps_all ? lockstep::tensor_view() : store.put(own), appended);
      REQUIRE(table.rows() == expected.size());
      const lockstep::tensor_view to = store.put(counts(table.local_rows() * 3, 77));
      table.move_rows(array.size() == 0 ? lockstep::tensor_view() : array, to, copied);
      array = to;
      CHECK(store.template get<std::uint8_t>(array) == bytes_of(expected));
    };
    resize({1, 1, 1, 1, 1}, 2, {1, 2, 3, 4, 5, 0, 0});
    resize({1, 1, 1, 1, 1, 0, 0}, 0, {1, 2, 3, 4, 5});
    resize({1, 0, 1, 1, 2}, 0, {1, 3, 4, 5, 5});
    resize({0, 0, 1, 0, 0}, 0, {4});
    resize({255}, 0, std::vector<unsigned>(255, 4));
    resize(counts(255, 0), 0, {});
    const lockstep::tensor_view none = store.put(std::vector<float>{});
    table.lookup(none, store.put(std::vector<int>{}), none);
    CHECK(table.reduce(none, lockstep::mean_over(0)).count == 0);
    check_refusal([&] { table.lookup(none, store.put(std::vector{0}), store.put(std::vector{0.0F})); }, "has 0 rows");
    resize({}, 0, {});
    resize({}, 2, {0, 0});
  });
}

TEST_CASE_TEMPLATE_DEFINE("rows move in several rounds, and an append moves none", Backend, many_rows) {
  Backend::run(2, [](auto& world) {
    shelf store(world);
    // Nine rows of 1 MiB from one rank, and none from the other.
    constexpr std::size_t width = std::size_t{1} << 17U;
    lockstep::sharded_table table(world, "points", 18, 1);
    const auto from = store.put(own_rows<std::uint64_t>(table, width, [](auto row, auto i) { return i * 18 + row; }));
    table.resize(counts(9, world.rank() == 0 ? 0 : 1));
    const auto expected = own_rows<std::uint64_t>(table, width, [](auto row, auto i) { return i * 18 + row * 2 + 1; });
    const auto to = store.put(std::vector<std::uint64_t>(expected.size()));
    table.move_rows(from, to, copied);
    const bool arrived = store.template get<std::uint64_t>(to) == expected;
    CHECK(arrived);

    // Anything for each row would not fit in memory.
    constexpr std::uint64_t rows = std::uint64_t{1} << 50U;
    lockstep::sharded_table huge(world, "huge", rows, 1);
    CHECK(huge.append(3).appended == (world.rank() == 0 ? 2 : 1));
    CHECK(huge.new_row(rows - 1) == rows - 1);
    CHECK(huge.old_row(5) == huge.global_row(5));
    CHECK_FALSE(huge.old_row(huge.local_rows() - 1));
  });
}

TEST_CASE_TEMPLATE_DEFINE("mistakes around a resize are named, and the job goes on", Backend, bad_resizes) {
  Backend::run(2, [](auto& world) {
    shelf store(world);
    lockstep::sharded_table table(world, "points", 4, 2);
    const auto from = store.put(own_rows<float>(table, 2, [](auto row, auto) { return row + 1; }));
    const auto to = store.put(std::vector<float>(4));
    const auto spare = store.put(std::vector<float>(4));
    const auto indices = store.put(std::vector{0, 3});
    check_refusal([&] { table.move_rows(from, to, copied); }, "call resize first");
    check_refusal([&] { table.new_row(0); }, "call resize first");
    check_refusal([&] { table.resize(counts{1, 1, 1, 1}); }, "has 2 rows on this rank");
    check_refusal([&] { table.resize(counts{}); }, "has 2 rows on this rank");
    check_refusal([&] { table.resize(std::vector{1, 1}); }, "one uint8 or boolean for each");
    check_refusal([&] { table.append(UINT64_MAX); }, "at most 2^59");
    table.lookup(from, indices, spare);

    // Every rank has as many rows as before, so no size shows what has moved.
    table.resize(counts{0, 2});
    check_refusal([&] { table.reduce(spare, lockstep::mean_over(1)); }, "no lookup since its resize");
    check_refusal([&] { table.lookup(from, indices, spare); }, "call move_rows");
    check_refusal([&] { table.append(1); }, "call move_rows");
    check_refusal([&] { table.old_row(2); }, "pass a local row");
    check_refusal([&] { table.new_row(4); }, "had 4 rows");
    check_refusal([&] { table.move_rows(from, to.subview(0, 2), copied); }, "cannot move 4 elements into 2");
    check_refusal([&] { table.move_rows(from.subview(0, 3), to.subview(0, 3), copied); }, "had 2 rows");
    check_refusal([&] { table.move_rows(from, store.put(std::vector<int>(4)), copied); }, "one dtype");
    check_refusal([&] { table.move_rows(from.with_shape({2, 2}, {1, 2}), to, copied); }, "one row after another");
    check_refusal([&] { table.move_rows(from, to.as_read_only(), copied); }, "const");
    check_refusal([&] { table.move_rows(from, from, copied); }, "overlap");
    table.move_rows(from, to, copied);
    check_refusal([&] { table.move_rows(to, spare, copied); }, "move each array once");
    table.lookup(to, indices, spare);
    CHECK(store.template get<float>(spare) == std::vector<float>{3, 3, 4, 4});

    // Memory that held a result may be used for the next array.
    table.move_rows(from, spare, lockstep::new_rows::zero);
    table.lookup(from, store.put(std::vector{1, 2}), spare);
    table.move_rows(spare, to, copied);
    CHECK(store.template get<float>(to) == std::vector<float>{3, 3, 3, 3});
  });
}

TEST_CASE_TEMPLATE_DEFINE("ranks that differ in a resize fail the job by name", Backend, unequal_resizes) {
  const auto check = [](int mistake, const std::string& part) {
    const auto body = [&](auto& world) {
      const auto unless = [&](int which) { return which == mistake && world.rank() == 1 ? 2U : 1U; };
      shelf store(world);
      lockstep::sharded_table table(world, "points", unless(0), 1);
      const auto from = store.put(std::vector<float>(table.local_rows()));
      table.append(unless(1));
      table.move_rows(from, store.put(std::vector<float>(unless(2))),
                      unless(3) == 1 ? copied : lockstep::new_rows::zero);
    };
    check_refusal([&] { Backend::run(2, body); }, test::rank_name(1, 2) + ": the table \"points\" " + part);
  };
  check(0, "has 2 rows");
  check(1, "gets 2 appended rows, but on rank");
  check(2, "moves rows of 2 x fp32, but on rank");
  check(3, "moves an array with new_rows::zero, but on rank");
}

}  // namespace rows_test

/// Use it inside the namespace rows_test. `unequal_resizes` is apart, since NCCL takes seconds to start each failed job
/// anew.
#define GROWING_SUITE(Backend)                      \
  TEST_CASE_TEMPLATE_INVOKE(growing_rows, Backend); \
  TEST_CASE_TEMPLATE_INVOKE(few_rows, Backend);     \
  TEST_CASE_TEMPLATE_INVOKE(many_rows, Backend);    \
  TEST_CASE_TEMPLATE_INVOKE(bad_resizes, Backend)
