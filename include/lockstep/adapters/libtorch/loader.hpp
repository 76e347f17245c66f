// libtorch's DataLoader over this rank's share of each global batch.
#pragma once

#include <torch/data/dataloader/base.h>
#include <torch/data/example.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/detail/data/loading.hpp"

namespace lockstep {
namespace libtorch {

/// What the data set makes of this rank's samples, such as `data` and `target`, and which samples those are.
template <class Batch>
struct shared_batch : Batch {
  batch_sampler::batch share;
};

}  // namespace libtorch

namespace detail {

template <class Dataset>
struct dataset_of_shares {
  using batch_type = typename Dataset::BatchType;
  static constexpr bool is_pair = std::is_same_v<batch_type, torch::data::Example<>>;
  static constexpr bool is_stacked = is_pair || std::is_same_v<batch_type, torch::data::TensorExample>;

  libtorch::shared_batch<batch_type> get_batch(batch_sampler::batch share) {
    if constexpr (is_stacked) {
      if (share.empty()) {
        // Nothing cannot be stacked, so one sample shows the shapes.
        batch_type one = samples.get_batch(std::vector<std::size_t>{share.global(0)});
        one.data = without_rows(one.data);
        if constexpr (is_pair) one.target = without_rows(one.target);
        return {std::move(one), share};
      }
    }
    return {samples.get_batch(std::vector<std::size_t>(share.begin(), share.end())), share};
  }

  at::Tensor without_rows(const at::Tensor& of_one) const {
    if (!of_one.defined()) return of_one;
    if (of_one.dim() == 0 || of_one.size(0) != 1) {
      place.refuse("a batch of one sample has the shape ", c10::str(of_one.sizes()),
                   ", so an empty share cannot be made from it; put the samples in the first dimension");
    }
    return of_one.narrow(0, 0, 0);
  }

  Dataset samples;
  sampler_rank place;
};

template <class Dataset>
using loader_base =
    torch::data::DataLoaderBase<dataset_of_shares<Dataset>, libtorch::shared_batch<typename Dataset::BatchType>,
                                batch_sampler::batch>;

}  // namespace detail

namespace libtorch {

/// Make one with `make_data_loader`. It never communicates, and tells the step report how long the rank waits for it.
template <class Dataset>
class data_loader : detail::loader_base<Dataset> {
  using base = detail::loader_base<Dataset>;
  static_assert(!Dataset::is_stateful, "ranks share a data set by index, which a stateful one does not have");

 public:
  using value_type = shared_batch<typename Dataset::BatchType>;

  template <class Transport>
  data_loader(const communicator<Transport>& world, Dataset dataset, torch::data::DataLoaderOptions chosen,
              sampler_options order)
      : base(chosen.enforce_ordering(true)),
        sampler_(world, size_of(dataset), chosen.batch_size(), with_drop_last(order, chosen.drop_last())),
        listener_(data_wait_listener_of(world.job())) {
    detail::dataset_of_shares<Dataset> shares{std::move(dataset), detail::sampler_rank(world)};
    while (this->workers_.size() < chosen.workers())
      this->workers_.emplace_back([this, shares]() mutable { this->worker_thread(shares); });
    if (chosen.workers() == 0) this->main_thread_dataset_ = std::make_unique<decltype(shares)>(std::move(shares));
  }

  /// The place after the last batch that was handed out, whatever the workers have loaded. Give it to a checkpoint's
  /// `add_value`. Each walk is the next epoch, also after one that was broken off, unless this has been changed since.
  sampler_position& position() noexcept { return position_; }

  auto begin() {
    if (handed_out_ == position_ && position_.samples_consumed != 0) position_ = {position_.epoch + 1, 0};
    rest_.emplace(sampler_.epoch(position_.epoch, position_.samples_consumed).begin());
    if (*rest_ == batch_iterator()) position_ = {position_.epoch + 1, 0};
    base::reset();
    return detail::pulling_iterator(*this);
  }
  detail::end_of_batches end() const noexcept { return {}; }

 private:
  friend class detail::pulling_iterator<data_loader>;
  using batch_iterator = decltype(std::declval<batch_sampler>().epoch(0).begin());

  static std::size_t size_of(const Dataset& dataset) {
    if (!dataset.size()) throw error(error_kind::usage, "ranks can share a data set only if it has a size()");
    return *dataset.size();
  }

  static sampler_options with_drop_last(sampler_options order, bool drops) noexcept {
    order.drop_last = order.drop_last || drops;
    return order;
  }

  std::optional<batch_sampler::batch> get_batch_request() override {
    if (*rest_ == batch_iterator()) return std::nullopt;
    return *(*rest_)++;
  }

  value_type* next() {
    const detail::data_wait timed(listener_.get());
    current_.reset();
    current_ = base::next();
    if (current_) handed_out_ = position_ = current_->share.next_position();
    return current_ ? &*current_ : nullptr;
  }

  batch_sampler sampler_;
  std::shared_ptr<detail::data_wait_listener> listener_;
  sampler_position position_;
  sampler_position handed_out_;
  std::optional<batch_iterator> rest_;
  std::optional<value_type> current_;
};

/// In place of torch::data::make_data_loader. The options' batch size is the global one, and the order is that of
/// `batch_sampler`: shuffled unless `order` says otherwise, with nothing padded or dropped unasked. Local.
///
/// A rank's share may be empty. Stacked tensors then have no rows; any other batch is made from no indices.
template <class Transport, class Dataset>
std::unique_ptr<data_loader<Dataset>> make_data_loader(const communicator<Transport>& world, Dataset dataset,
                                                       const torch::data::DataLoaderOptions& options,
                                                       const sampler_options& order = {}) {
  return std::make_unique<data_loader<Dataset>>(world, std::move(dataset), options, order);
}

}  // namespace libtorch
}  // namespace lockstep
