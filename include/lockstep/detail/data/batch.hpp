// What every sampler yields: one step's samples, and the place from which to resume after it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <type_traits>
#include <utility>

#include "lockstep/data/sampling.hpp"
#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/sampler_record.hpp"
#include "lockstep/error.hpp"

namespace lockstep::detail {

template <class World, class = void>
inline constexpr bool has_job = false;
template <class World>
inline constexpr bool has_job<World, std::void_t<decltype(std::declval<const World&>().job().rank().value())>> = true;

/// A rank and the world size: all that a sampler keeps of a communicator.
class sampler_rank {
 public:
  template <class World>
  explicit sampler_rank(const World& world) {
    int rank = 0;
    if constexpr (std::is_integral_v<decltype(world.rank())>) {
      rank = static_cast<int>(world.rank());
    } else {
      rank = world.rank().value();
    }
    const auto size = static_cast<int>(world.size());
    if (rank < 0 || rank >= size) {
      throw error(
          error_kind::usage,
          concat("a sampler needs a rank from 0 to below the world size, and was given rank ", rank, " of ", size));
    }
    rank_ = static_cast<std::uint64_t>(rank);
    ranks_ = static_cast<std::uint64_t>(size);
    const auto add_to = [size](const std::shared_ptr<sampler_record>& record) {
      if (record) record->add(size);
    };
    if constexpr (has_job<World>) {
      rank = world.job().rank().value();
      add_to(sampler_record_of(world.job()));
    } else {
      add_to(sampler_record_of(world));
    }
    job_rank_ = global_rank(rank);
  }

  std::uint64_t rank() const noexcept { return rank_; }
  std::uint64_t ranks() const noexcept { return ranks_; }
  /// For errors.
  global_rank job_rank() const noexcept { return job_rank_; }

  template <class... Pieces>
  [[noreturn]] void refuse(const Pieces&... pieces) const {
    throw error(error_kind::usage, job_rank_, concat(pieces...));
  }

  void check_resume(std::uint64_t samples_consumed, std::uint64_t samples) const {
    if (samples_consumed <= samples) return;
    refuse("cannot resume after ", samples_consumed, " samples of an epoch that has ", samples,
           "; use the data set that the position was saved with");
  }

 private:
  std::uint64_t rank_ = 0;
  std::uint64_t ranks_ = 1;
  global_rank job_rank_;
};

struct batch_extent {
  std::size_t samples = 0;  ///< Of the global batch, without padding.
  std::size_t global_size = 0;
  std::size_t offset = 0;
  std::size_t size = 0;
  sampler_position next;
};

/// One step's samples. It is a small value, which may be copied to other threads and may outlive its sampler.
/// `Order` maps a place in the global batch to a sample's index.
template <class Order>
class basic_batch {
 public:
  class iterator {
   public:
    using iterator_category = std::input_iterator_tag;
    using value_type = std::uint64_t;
    using difference_type = std::ptrdiff_t;
    using pointer = void;
    using reference = std::uint64_t;

    iterator() noexcept = default;
    iterator(const basic_batch* batch, std::size_t place) noexcept : batch_(batch), place_(place) {}
    std::uint64_t operator*() const noexcept { return (*batch_)[place_]; }
    iterator& operator++() noexcept {
      ++place_;
      return *this;
    }
    iterator operator++(int) noexcept { return {batch_, place_++}; }
    bool operator==(const iterator& other) const noexcept { return place_ == other.place_; }
    bool operator!=(const iterator& other) const noexcept { return place_ != other.place_; }

   private:
    const basic_batch* batch_ = nullptr;
    std::size_t place_ = 0;
  };

  basic_batch(Order order, const batch_extent& extent) noexcept : order_(std::move(order)), extent_(extent) {}

  /// This rank's samples. A rank may have none, and still takes the step.
  std::size_t size() const noexcept { return extent_.size; }
  bool empty() const noexcept { return extent_.size == 0; }
  std::uint64_t operator[](std::size_t i) const noexcept { return order_(extent_.offset + i); }
  iterator begin() const noexcept { return {this, 0}; }
  iterator end() const noexcept { return {this, extent_.size}; }

  /// The global batch, which does not depend on the world size.
  std::size_t global_size() const noexcept { return extent_.global_size; }
  std::uint64_t global(std::size_t i) const noexcept { return order_(i); }
  /// Where this rank's samples begin in the global batch.
  std::size_t offset() const noexcept { return extent_.offset; }

  /// How many of this rank's samples, at the end, are repeats that `pad` added.
  std::size_t padding() const noexcept {
    if (extent_.samples <= extent_.offset) return extent_.size;
    const std::size_t end = extent_.offset + extent_.size;
    return end > extent_.samples ? end - extent_.samples : 0;
  }

  /// Where to resume once this step is done. After an epoch's last batch, that is the start of the next epoch.
  sampler_position next_position() const noexcept { return extent_.next; }

 private:
  Order order_;
  batch_extent extent_;
};

/// The rest of an epoch. `Cursor::next()` gives a batch, or nothing at the end. It may be walked many times.
template <class Cursor>
class epoch_range {
 public:
  using value_type = typename decltype(std::declval<Cursor&>().next())::value_type;

  class iterator {
   public:
    using iterator_category = std::input_iterator_tag;
    using value_type = typename epoch_range::value_type;
    using difference_type = std::ptrdiff_t;
    using pointer = const value_type*;
    using reference = const value_type&;

    iterator() noexcept = default;
    explicit iterator(const Cursor& cursor) : cursor_(cursor), batch_(cursor_->next()) {}
    reference operator*() const noexcept { return *batch_; }
    pointer operator->() const noexcept { return &*batch_; }
    iterator& operator++() {
      batch_ = cursor_->next();
      return *this;
    }
    iterator operator++(int) {
      iterator before = *this;
      ++*this;
      return before;
    }
    bool operator==(const iterator& other) const noexcept {
      if (!batch_ || !other.batch_) return !batch_ && !other.batch_;
      return batch_->next_position() == other.batch_->next_position();
    }
    bool operator!=(const iterator& other) const noexcept { return !(*this == other); }

   private:
    std::optional<Cursor> cursor_;
    std::optional<value_type> batch_;
  };

  explicit epoch_range(Cursor start) noexcept : start_(std::move(start)) {}
  iterator begin() const { return iterator(start_); }
  iterator end() const noexcept { return {}; }

 private:
  Cursor start_;
};

}  // namespace lockstep::detail
