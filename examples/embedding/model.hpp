// A rating is the product of a user's and an item's factors, plus a bias for each; with a range, a sigmoid of that.
// Users and then items are the rows of one table, so that a step routes its rows once.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "embedding/data_set.hpp"
#include "embedding/rating_range.hpp"
#include "embedding/rating_router.hpp"
#include "embedding/update_rule.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

/// `Math` is `host_math` or `cuda_math`. Every rank must make each call.
template <class Transport, class Math>
class model {
  template <class T>
  using array = typename Math::template array<T>;

 public:
  model(const lockstep::communicator<Transport>& world, const settings& chosen, const data_set& data)
      : world_(world),
        users_(data.all.users),
        rows_(std::size_t{data.all.users} + data.all.items),
        width_(chosen.factors + 1),
        sharded_(chosen.tables == "sharded"),
        // Unshuffled, a batch is often one user's, and routing would give it all to one rank.
        routes_(sharded_ && world.size() > 1 && !chosen.shared.no_shuffle),
        adam_(chosen.shared.optimizer == "adam"),
        table_(world, "ratings model", rows_, width_),
        reducer_(world, "ratings model", rows_, width_),
        held_(sharded_ ? table_.local_rows() : rows_),
        most_samples_(
            std::max(std::min<std::size_t>(chosen.shared.batch_size, data.train.size()) / (routes_ ? 1 : ranks()) + 1,
                     std::max<std::size_t>(1, (std::size_t{1} << 17U) / width_))),
        weights_(held_ * width_),
        means_(adam_ ? held_ * width_ : 0),
        squares_(adam_ ? held_ * width_ : 0),
        indices_(2 * most_samples_),
        targets_(most_samples_),
        batch_rows_(2 * most_samples_ * width_),
        math_(most_samples_) {}

  std::size_t width() const noexcept { return width_; }
  rating_range range() const noexcept { return range_; }
  void set_range(rating_range range) noexcept { range_ = range; }
  bool stop_requested() const noexcept { return sharded_ ? table_.stop_requested() : reducer_.stop_requested(); }
  void wait() { math_.wait(); }

  /// `make(row, out)` writes a row of the whole table; it is asked only for this rank's.
  template <class Make>
  void set_rows(const Make& make) {
    std::vector<float> chunk(most_samples_ * width_);
    for (std::size_t first = 0; first < held_; first += most_samples_) {
      const std::size_t count = std::min(most_samples_, held_ - first);
      for (std::size_t i = 0; i < count; ++i)
        make(sharded_ ? table_.global_row(first + i) : first + i, &chunk[i * width_]);
      weights_.write(first * width_, chunk.data(), count * width_);
    }
  }

  /// Calls `take(row, values)` on rank 0 for rows `begin` up to `end`, a few at a time.
  template <class Take>
  void get_rows(std::size_t begin, std::size_t end, const Take& take) {
    // Every rank has the same capacity, so all make the same number of lookups.
    std::vector<float> chunk(most_samples_ * width_);
    for (std::size_t first = begin; first < end; first += most_samples_) {
      staged_indices_.resize(world_.rank() == 0 ? std::min(most_samples_, end - first) : 0);
      for (std::size_t i = 0; i < staged_indices_.size(); ++i)
        staged_indices_[i] = static_cast<std::uint32_t>(first + i);
      look_up();
      batch_rows_.read(chunk.data(), staged_indices_.size() * width_);
      for (std::size_t i = 0; i < staged_indices_.size(); ++i) take(first + i, &chunk[i * width_]);
    }
  }

  void add_to(lockstep::checkpoint& state) const {
    const auto add = [&](const char* name, const array<float>& values) {
      if (sharded_) return state.add_rows({name, values.view()}, {rows_, width_, table_.global_row(0), ranks()});
      state.add({name, values.view().with_shape(std::vector<std::size_t>{rows_, width_})});
    };
    add("table", weights_);
    if (!adam_) return;
    add("adam.means", means_);
    add("adam.squares", squares_);
  }

  void train(const std::vector<rating>& ratings, const lockstep::batch_sampler::batch& batch, const update_rule& rule) {
    pick(ratings, batch);
    if (routes_) router_.route(world_, batch_);
    score(true);
    const lockstep::tensor_view gradients = batch_rows_.view(2 * batch_.size() * width_);
    const auto weight = lockstep::sum_over(batch_.size());
    const lockstep::sparse_rows merged = sharded_
                                             ? table_.reduce(gradients, weight)
                                             : reducer_.reduce(indices_.view(2 * batch_.size()), gradients, weight);
    const touched_rows touched{static_cast<const std::uint64_t*>(merged.indices.data()),
                               static_cast<const float*>(merged.values.data()), merged.count};
    lockstep::mark_step(world_, batch_.size());
    const lockstep::timed_section updating(world_, lockstep::activity::optimizer);
    math_.update(state(), touched, rule);
  }

  /// Its sum, over all ranks, for the ratings seen since it was last taken; and their number.
  std::pair<double, double> take_squared_error() {
    return {world_.sum(math_.take_squared_error()), static_cast<double>(world_.sum(std::exchange(scored_, 0)))};
  }

  /// The mean of that. NaN if there were no ratings.
  double take_loss() {
    const auto [sum, ratings] = take_squared_error();
    return sum / ratings;
  }

  double loss_on(const std::vector<rating>& ratings) {
    const lockstep::batch_sampler sampler(world_, ratings.size(), most_samples_ * ranks(), {0, false});
    for (const auto& batch : sampler.epoch(0)) {
      pick(ratings, batch);
      score(false);
    }
    return take_loss();
  }

 private:
  std::size_t ranks() const noexcept { return static_cast<std::size_t>(world_.size()); }
  table_state state() const noexcept { return {weights_.data(), means_.data(), squares_.data(), held_, width_}; }

  void look_up() {
    const std::size_t count = staged_indices_.size();
    indices_.write(0, staged_indices_.data(), count);
    if (sharded_) return table_.lookup(weights_.view(), indices_.view(count), batch_rows_.view(count * width_));
    math_.gather(state(), indices_.data(), count, batch_rows_.data());
  }

  /// In two passes, so that the ratings' cache misses overlap with each other rather than wait for the shuffle.
  void pick(const std::vector<rating>& ratings, const lockstep::batch_sampler::batch& batch) {
    picked_.resize(batch.size());
    std::copy(batch.begin(), batch.end(), picked_.begin());
    batch_.resize(picked_.size());
    for (std::size_t i = 0; i < picked_.size(); ++i) batch_[i] = ratings[picked_[i]];
  }

  void score(bool differentiate) {
    staged_indices_.resize(2 * batch_.size());
    staged_targets_.resize(batch_.size());
    for (std::size_t i = 0; i < batch_.size(); ++i) {
      staged_indices_[2 * i] = batch_[i].user;
      staged_indices_[2 * i + 1] = users_ + batch_[i].item;
      staged_targets_[i] = batch_[i].value;
    }
    targets_.write(0, staged_targets_.data(), batch_.size());
    look_up();
    math_.score(batch_rows_.data(), targets_.data(), batch_.size(), width_, range_, differentiate);
    scored_ += batch_.size();
  }

  lockstep::communicator<Transport> world_;
  std::uint32_t users_;
  std::size_t rows_;
  std::size_t width_;
  bool sharded_;
  bool routes_;
  bool adam_;
  rating_range range_;
  lockstep::sharded_table<Transport> table_;
  lockstep::sparse_reducer<Transport> reducer_;
  std::size_t held_;
  std::size_t most_samples_;

  array<float> weights_;
  array<float> means_;
  array<float> squares_;
  array<std::uint32_t> indices_;
  array<float> targets_;
  array<float> batch_rows_;
  Math math_;

  rating_router router_;
  std::vector<std::uint64_t> picked_;
  std::vector<rating> batch_;
  std::vector<std::uint32_t> staged_indices_;
  std::vector<float> staged_targets_;
  std::uint64_t scored_ = 0;
};

}  // namespace embedding
