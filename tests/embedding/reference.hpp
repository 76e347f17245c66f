// The ratings recipe as a textbook has it: one process, doubles, a dense gradient, and none of the trainer's
// arithmetic.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "embedding/generate.hpp"
#include "embedding/model.hpp"
#include "support/ranks.hpp"

namespace embedding_test {

struct recipe {
  static constexpr std::size_t users = 23;
  static constexpr std::size_t rows = users + 14;
  static constexpr std::size_t width = 20;
  static constexpr std::uint64_t steps = 8;  // of 16 ratings, and the last of 2: fewer than the ranks
  static constexpr double rate = 0.05;

  embedding::settings chosen;
  embedding::data_set data;
  embedding::rating_range range;

  recipe(const char* tables, const char* optimizer, bool sparse) {
    chosen.tables = tables;
    chosen.shared.optimizer = optimizer;
    chosen.shared.batch_size = 16;
    chosen.sparse = sparse;
    if (chosen.shared.optimizer == "sgd") chosen.weight_decay = 0;
    chosen.factors = width - 1;
    data.all = embedding::generate_ratings({users, rows - users, 114}, 5);
    data.train = data.all.rows;
  }

  recipe with_range_and_decay() const {
    recipe changed = *this;
    changed.range = {-1, 5.5};
    changed.chosen.weight_decay = 0.3;
    return changed;
  }

  static void start(std::size_t row, float* out) {
    embedding::starting_row(1, row, out, width);
    for (std::size_t i = 0; i < width; ++i) out[i] *= 30;
  }

  /// `nudge` is added to the score.
  double error_of(const std::vector<double>& table, const embedding::rating& rated, double nudge = 0) const {
    const double* user = &table[rated.user * width];
    const double* item = &table[(users + rated.item) * width];
    double score = user[width - 1] + item[width - 1] + nudge;
    for (std::size_t i = 0; i + 1 < width; ++i) score += user[i] * item[i];
    if (range.high == 0) return score - rated.value;
    return range.low + (range.high - range.low) * (1 + std::tanh(score / 2)) / 2 - rated.value;
  }

  /// Of the squared error by the score, from a finite difference.
  double slope_of(const std::vector<double>& table, const embedding::rating& rated) const {
    return (std::pow(error_of(table, rated, 1e-5), 2) - std::pow(error_of(table, rated, -1e-5), 2)) / 2e-5;
  }

  static double annealed(double from, double middle, double to, double done) {
    const auto cosine = [](double a, double b, double part) { return a + (b - a) * (1 - std::cos(M_PI * part)) / 2; };
    return done < 0.25 ? cosine(from, middle, done * 4) : cosine(middle, to, (done - 0.25) / 0.75);
  }

  std::vector<double> reference() const {
    std::vector<float> first(rows * width);
    for (std::size_t row = 0; row < rows; ++row) start(row, &first[row * width]);
    std::vector<double> table(first.begin(), first.end());
    std::vector<double> means(table.size());
    std::vector<double> squares(table.size());
    for (std::size_t step = 0; step < steps; ++step) {
      std::vector<double> gradient(table.size());
      std::vector<bool> touched(rows);
      const std::size_t count = std::min<std::size_t>(16, data.train.size() - 16 * step);
      for (std::size_t k = 0; k < count; ++k) {
        const embedding::rating& rated = data.train[16 * step + k];
        const double slope = slope_of(table, rated) / static_cast<double>(count);
        const std::size_t item = users + rated.item;
        touched[rated.user] = touched[item] = true;
        for (std::size_t i = 0; i < width; ++i) {
          gradient[rated.user * width + i] += slope * (i + 1 < width ? table[item * width + i] : 1);
          gradient[item * width + i] += slope * (i + 1 < width ? table[rated.user * width + i] : 1);
        }
      }
      const auto t = static_cast<double>(step);
      const double lr = annealed(rate / 25, rate, rate / 1e5, t / steps);
      const double beta = annealed(0.95, 0.85, 0.95, t / steps);
      for (std::size_t i = 0; i < table.size(); ++i) {
        if (chosen.sparse && !touched[i / width]) continue;
        if (chosen.shared.optimizer == "sgd") {
          table[i] -= rate * (gradient[i] + chosen.weight_decay * table[i]);
        } else {
          means[i] = beta * means[i] + (1 - beta) * gradient[i];
          squares[i] = 0.99 * squares[i] + 0.01 * gradient[i] * gradient[i];
          table[i] *= 1 - chosen.weight_decay * lr;
          table[i] -= lr * means[i] / (1 - std::pow(beta, t + 1)) /
                      (std::sqrt(squares[i] / (1 - std::pow(0.99, t + 1))) + 1e-5);
        }
      }
    }
    return table;
  }

  /// Trains steps `begin` up to `end`. With a folder, it resumes from there and saves there. After the last step it
  /// compares the table and the loss with the reference.
  template <class Math, class Transport>
  void train(const lockstep::communicator<Transport>& world, std::uint64_t begin = 0, std::uint64_t end = steps,
             const std::string& folder = "") const {
    embedding::model<Transport, Math> net(world, chosen, data);
    net.set_range(range);
    lockstep::checkpoint state(world, folder);
    net.add_to(state);
    begin == 0 ? net.set_rows(start) : static_cast<void>(state.load());
    std::uint64_t step = begin;
    for (const auto& batch : lockstep::batch_sampler(world, data.train.size(), 16, {0, false}).epoch(0, 16 * begin)) {
      if (step == end) return state.save();
      net.train(data.train, batch,
                chosen.shared.optimizer == "sgd"
                    ? embedding::update_rule::sgd(rate, chosen.weight_decay, !chosen.sparse)
                    : embedding::update_rule::one_cycle(rate, chosen.weight_decay, step, steps, !chosen.sparse));
      ++step;
    }

    const std::vector<double> expected = reference();
    std::size_t agreeing = 0;
    net.get_rows(0, rows, [&](std::size_t row, const float* values) {
      for (std::size_t i = 0; i < width; ++i)
        agreeing += std::abs(values[i] - expected[row * width + i]) < 2e-5 ? 1 : 0;
    });
    CHECK(world.sum(agreeing) == expected.size());
    double squared_error = 0;
    for (const embedding::rating& rated : data.train) squared_error += std::pow(error_of(expected, rated), 2);
    net.take_loss();
    CHECK(net.loss_on(data.train) == doctest::Approx(squared_error / 114));
  }
};

/// Calls `check` with each way of holding and updating the table.
template <class Check>
void for_each_recipe(const Check& check) {
  for (const char* tables : {"sharded", "replicated"}) {
    CAPTURE(tables);
    check(recipe(tables, "adam", false));
    check(recipe(tables, "adam", true));
    check(recipe(tables, "sgd", false));
  }
}

/// Calls `check` with each way of updating the table under --y-range and --weight-decay.
template <class Check>
void for_each_ranged_recipe(const Check& check) {
  for (const char* optimizer : {"adam", "sgd"}) {
    CAPTURE(optimizer);
    check(recipe("sharded", optimizer, false).with_range_and_decay());
    check(recipe("replicated", optimizer, true).with_range_and_decay());
  }
}

}  // namespace embedding_test
