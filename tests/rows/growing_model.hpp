// A table that Adam trains while it grows and is pruned: once in plain vectors, and once over a sharded_table.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "rows/rows_suite.hpp"

namespace rows_test {

/// What both runs do. Gradients are multiples of 1/8, so their sums are exact in any order and the runs agree in every
/// bit.
struct recipe {
  static constexpr std::size_t width = 3;
  static constexpr std::size_t batch = 16;
  static constexpr std::uint64_t first_rows = 4;

  static std::uint64_t sample(std::uint64_t step, std::size_t i, std::uint64_t rows) {
    return lockstep::derive_seed(step, i) % rows;
  }
  static float gradient(float weight, std::size_t i) { return std::round(weight * 8) / 8 - static_cast<float>(i % 5); }
  static bool resizes_after(std::uint64_t step) { return step % 2 == 1; }
  static std::uint64_t appended(std::uint64_t step) { return step % 3 * 7; }
  static std::int64_t fresh_id(std::uint64_t step, std::uint64_t row) {
    return static_cast<std::int64_t>(step * 10000 + row);
  }

  /// It follows from the weights, as a trainer's would.
  static std::uint8_t copies(std::uint64_t step, float first_weight) {
    constexpr std::array<std::uint8_t, 6> choices{0, 0, 1, 1, 2, 4};
    return choices[lockstep::derive_seed(step, lockstep::detail::bit_cast<std::uint32_t>(first_weight)) % 6];
  }
};

struct adam_rows {
  std::vector<float> weights;
  std::vector<float> mean;
  std::vector<double> square;
  std::vector<std::int64_t> ids;

  void set_rows(std::size_t rows) {
    weights.resize(rows * recipe::width);
    mean.resize(weights.size());
    square.resize(weights.size());
    ids.resize(rows);
  }

  void start_row(std::size_t row, std::int64_t id) {
    ids[row] = id;
    for (std::size_t column = 0; column < recipe::width; ++column)
      weights[row * recipe::width + column] = random_step::entry(static_cast<std::uint64_t>(id), column);
  }

  void update(const row_map& gradients) {
    for (const auto& [row, values] : gradients) {
      for (std::size_t column = 0; column < recipe::width; ++column) {
        const std::size_t at = row * recipe::width + column;
        mean[at] = static_cast<float>(0.9 * mean[at] + 0.1 * values[column]);
        square[at] = 0.99 * square[at] + 0.01 * values[column] * values[column];
        weights[at] -= static_cast<float>(0.1 * mean[at] / (std::sqrt(square[at]) + 1e-8));
      }
    }
  }

  void push_row(const adam_rows& from, std::size_t row) {
    ids.push_back(from.ids[row]);
    for (std::size_t at = row * recipe::width; at < (row + 1) * recipe::width; ++at) {
      weights.push_back(from.weights[at]);
      mean.push_back(from.mean[at]);
      square.push_back(from.square[at]);
    }
  }

  bool operator==(const adam_rows& other) const {
    return weights == other.weights && mean == other.mean && square == other.square && ids == other.ids;
  }
};

/// One process, and nothing of the library's. A clone takes its parent's weights and second moment, and no first
/// moment.
struct plain_run {
  adam_rows state;
  // Of the last resize.
  std::vector<std::optional<std::uint64_t>> old_rows;
  std::vector<std::optional<std::uint64_t>> new_rows;

  plain_run() {
    state.set_rows(recipe::first_rows);
    for (std::size_t row = 0; row < recipe::first_rows; ++row) state.start_row(row, recipe::fresh_id(0, row));
  }

  void step(std::uint64_t number) {
    row_map sums;
    for (std::size_t i = 0; i < recipe::batch; ++i) {
      const std::uint64_t row = recipe::sample(number, i, state.ids.size());
      sums[row].resize(recipe::width);
      for (std::size_t column = 0; column < recipe::width; ++column)
        sums[row][column] += recipe::gradient(state.weights[row * recipe::width + column], i) / double{recipe::batch};
    }
    state.update(sums);
    if (recipe::resizes_after(number)) resize(number);
  }

  void resize(std::uint64_t number) {
    const adam_rows before = std::exchange(state, {});
    const auto copies = [&](std::size_t row) { return recipe::copies(number, before.weights[row * recipe::width]); };
    old_rows.clear();
    new_rows.assign(before.ids.size(), std::nullopt);
    for (std::size_t row = 0; row < before.ids.size(); ++row) {
      if (copies(row) == 0) continue;
      new_rows[row] = old_rows.size();
      old_rows.emplace_back(row);
      state.push_row(before, row);
    }
    for (std::size_t row = 0; row < before.ids.size(); ++row) {
      for (int clone = 1; clone < copies(row); ++clone) {
        old_rows.emplace_back(row);
        state.push_row(before, row);
        std::fill_n(state.mean.rbegin(), recipe::width, 0.0F);
        state.weights.back() += static_cast<float>(old_rows.size() - 1);
      }
    }
    const std::size_t first_fresh = old_rows.size();
    old_rows.resize(first_fresh + recipe::appended(number));
    state.set_rows(old_rows.size());
    for (std::size_t row = first_fresh; row < old_rows.size(); ++row)
      state.start_row(row, recipe::fresh_id(number, row));
  }
};

/// The state lives on the host, and visits the device for each call. The table has no rows until `start`.
template <class Transport>
struct sharded_run {
  const lockstep::communicator<Transport>& world;
  shelf<Transport> store{world};
  lockstep::sharded_table<Transport> table{world, "points", 0, recipe::width};
  adam_rows state;

  explicit sharded_run(const lockstep::communicator<Transport>& members) : world(members) {}

  void start() {
    table.append(recipe::first_rows);
    state.set_rows(table.local_rows());
    for (std::size_t row = 0; row < table.local_rows(); ++row)
      state.start_row(row, recipe::fresh_id(0, table.global_row(row)));
  }

  void step(std::uint64_t number) {
    const auto me = static_cast<std::size_t>(world.rank().value());
    const auto ranks = static_cast<std::size_t>(world.size());
    std::vector<std::uint64_t> indices;
    for (std::size_t i = me; i < recipe::batch; i += ranks) indices.push_back(recipe::sample(number, i, table.rows()));
    const lockstep::tensor_view out = store.put(std::vector<float>(indices.size() * recipe::width));
    table.lookup(store.put(state.weights), store.put(indices), out);
    std::vector<float> values = store.template get<float>(out);
    for (std::size_t at = 0; at < values.size(); ++at)
      values[at] = recipe::gradient(values[at], me + at / recipe::width * ranks);
    state.update(store.rows(table.reduce(store.put(values), lockstep::sum_over(indices.size()))));
    if (recipe::resizes_after(number)) resize(number);
  }

  void resize(std::uint64_t number) {
    std::vector<std::uint8_t> copies(table.local_rows());
    for (std::size_t row = 0; row < copies.size(); ++row)
      copies[row] = recipe::copies(number, state.weights[row * recipe::width]);
    const lockstep::resized_rows now =
        table.resize(number % 4 == 1 ? store.put(copies) : lockstep::host_view(copies.data(), copies.size()),
                     recipe::appended(number));
    move(state.weights, recipe::width, lockstep::new_rows::copied);
    move(state.mean, recipe::width, lockstep::new_rows::zero);
    move(state.square, recipe::width, lockstep::new_rows::copied);
    move(state.ids, 1, lockstep::new_rows::copied);
    CHECK(now.kept + now.cloned + now.appended == table.local_rows());
    for (std::size_t row = now.kept; row < now.kept + now.cloned; ++row)
      state.weights[(row + 1) * recipe::width - 1] += static_cast<float>(table.global_row(row));
    for (std::size_t row = now.kept + now.cloned; row < table.local_rows(); ++row)
      state.start_row(row, recipe::fresh_id(number, table.global_row(row)));
  }

  template <class T>
  void move(std::vector<T>& array, std::size_t width, lockstep::new_rows clones) {
    const lockstep::tensor_view to = store.put(std::vector<T>(table.local_rows() * width, 99));
    table.move_rows(store.put(array), to, clones);
    array = store.template get<T>(to);
  }

  bool matches(const plain_run& plain) const {
    if (table.rows() != plain.state.ids.size()) return false;
    adam_rows own;
    for (std::size_t row = 0; row < table.local_rows(); ++row) own.push_row(plain.state, table.global_row(row));
    return own == state;
  }
};

}  // namespace rows_test
