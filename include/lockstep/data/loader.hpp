// Loads batches on worker threads while the rank computes, and hands them over in order.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/detail/base/data_waits.hpp"
#include "lockstep/detail/data/loading.hpp"
#include "lockstep/detail/os/fork.hpp"

namespace lockstep {

struct loader_options {
  /// By default the rank's thread budget less the caller's own thread, and at most 8. With 0, the caller loads each
  /// batch when it asks for it. Go beyond the budget only where `fetch` mostly waits.
  std::optional<std::size_t> workers;
  /// The most batches that are loaded or being loaded, besides the one in use. By default two per worker.
  std::optional<std::size_t> depth;
};

/// A sampler's batch, and what `collate` made of it.
template <class Batch, class Data>
struct loaded_batch {
  Batch batch;
  Data data;
};

/// One pass over a sampler's epoch:
///
///     lockstep::loader loader(job, sampler.epoch(e), fetch, collate);
///     for (auto& [batch, data] : loader) ...
///
/// `fetch(index)` gives a sample, and `collate(std::vector<sample>&&)` makes this rank's data of them; the vector is
/// empty where the rank has none. Both are copied, and are called from several threads at once. An exception of theirs
/// reaches the caller in its batch's turn, nested in an `error` that gives the sample's index.
/// The loader never communicates. Its destructor waits only for the calls that are running.
template <class Batches, class Fetch, class Collate>
class loader {
  using batch_iterator = decltype(std::declval<const Batches&>().begin());
  using batch_type = std::decay_t<decltype(*std::declval<batch_iterator&>())>;
  using sample_type = std::decay_t<std::invoke_result_t<const Fetch&, std::uint64_t>>;
  using data_type = std::decay_t<std::invoke_result_t<const Collate&, std::vector<sample_type>&&>>;

 public:
  using value_type = loaded_batch<batch_type, data_type>;

  /// `job` is anything with `rank()`, `size()` and `threads()`. Loading starts at once. A `lockstep::job`
  /// learns how long the caller waits, for its step report. The loader may outlive it.
  template <class Job>
  loader(const Job& job, Batches batches, Fetch fetch, Collate collate, const loader_options& options = {})
      : place_(job),
        batches_(std::move(batches)),
        unclaimed_(std::as_const(batches_).begin()),
        fetch_(std::move(fetch)),
        collate_(std::move(collate)) {
    using detail::data_wait_listener_of;
    listener_ = data_wait_listener_of(job);
    constexpr std::size_t limit = 4096;
    const std::size_t workers = options.workers.value_or(std::clamp<int>(job.threads() - 1, 0, 8));
    const std::size_t depth = options.depth.value_or(std::clamp<std::size_t>(2 * workers, 1, limit));
    if (workers > limit || depth == 0 || depth > limit) {
      place_.refuse("a loader takes up to ", limit, " workers and a depth from 1 to ", limit, ", and was given ",
                    workers, " and ", depth);
    }
    ring_ = std::vector<outcome>(depth);
    try {
      while (workers_.size() < std::min(workers, depth)) workers_.emplace_back([this] { work(); });
    } catch (...) {
      stop();
      throw;
    }
  }

  loader(const loader&) = delete;
  loader& operator=(const loader&) = delete;
  ~loader() { stop(); }

  std::size_t workers() const noexcept { return workers_.size(); }

  /// Blocks until the next batch is loaded, and gives null at the end. The batch is the caller's, to read or move
  /// from, until the next call. After an exception, the next call goes on with the batch after the one that failed.
  value_type* next() {
    if (has_lost_workers_) place_.refuse("a forked process used its parent's loader; make one after the fork");
    const detail::data_wait timed(listener_.get());
    current_.reset();
    std::unique_lock lock(mutex_);
    if (workers_.empty() && !exhausted_) load_one(lock);
    outcome& head = ring_[delivered_ % ring_.size()];
    loaded_.wait(lock, [&] { return head.item || head.failure || (exhausted_ && delivered_ == claimed_); });
    if (!head.item && !head.failure) return nullptr;
    if (head.item) current_.emplace(std::move(*head.item));
    head.item.reset();
    const std::exception_ptr failure = std::exchange(head.failure, nullptr);
    ++delivered_;
    lock.unlock();
    room_.notify_one();
    if (failure) std::rethrow_exception(failure);
    return &*current_;
  }

  auto begin() { return detail::pulling_iterator(*this); }
  detail::end_of_batches end() const noexcept { return {}; }

 private:
  struct outcome {
    std::optional<value_type> item;
    std::exception_ptr failure;
  };

  void work() {
    std::unique_lock lock(mutex_);
    for (;;) {
      room_.wait(lock, [&] { return stopping_ || exhausted_ || claimed_ - delivered_ < ring_.size(); });
      if (stopping_ || exhausted_) return;
      load_one(lock);
      loaded_.notify_one();
    }
  }

  /// Claims the next batch under the lock, and loads it outside.
  void load_one(std::unique_lock<std::mutex>& lock) {
    outcome& place = ring_[claimed_ % ring_.size()];
    try {
      exhausted_ = true;  // and stays so if the sampler itself throws
      if (claimed_++ != 0) ++unclaimed_;
      if (unclaimed_ == std::as_const(batches_).end()) {
        --claimed_;
        return;
      }
      batch_type batch = *unclaimed_;
      exhausted_ = false;
      lock.unlock();
      std::optional<data_type> data = load(batch);
      lock.lock();
      if (data) place.item.emplace(value_type{std::move(batch), std::move(*data)});
    } catch (...) {
      if (!lock.owns_lock()) lock.lock();
      place.failure = std::current_exception();
    }
  }

  std::optional<data_type> load(const batch_type& batch) const {
    std::vector<sample_type> samples;
    samples.reserve(batch.size());
    for (const auto index : batch) {
      if (stopping_.load(std::memory_order_relaxed)) return std::nullopt;
      try {
        samples.push_back(fetch_(index));
      } catch (...) {
        detail::rethrow_as_data_error(place_, detail::concat("sample ", index, " could not be loaded"));
      }
    }
    try {
      return collate_(std::move(samples));
    } catch (...) {
      const std::string first = batch.empty() ? "" : detail::concat(", from sample ", *batch.begin(), ",");
      detail::rethrow_as_data_error(place_,
                                    detail::concat("a batch of ", batch.size(), first, " could not be collated"));
    }
  }

  void stop() noexcept {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    room_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  detail::sampler_rank place_;
  std::shared_ptr<detail::data_wait_listener> listener_;
  Batches batches_;
  batch_iterator unclaimed_;
  Fetch fetch_;
  Collate collate_;

  std::mutex mutex_;
  std::condition_variable room_;
  std::condition_variable loaded_;
  std::vector<outcome> ring_;
  std::uint64_t claimed_ = 0;
  std::uint64_t delivered_ = 0;
  bool exhausted_ = false;
  std::atomic<bool> stopping_{false};

  std::optional<value_type> current_;
  std::vector<std::thread> workers_;

  /// A forked child has none of the workers, and must not wait for them or destroy what they were changing.
  bool has_lost_workers_ = false;
  detail::fork_hook on_fork_{[this] {
    if (workers_.empty()) return;
    has_lost_workers_ = true;
    detail::renew(mutex_, room_, loaded_, ring_, workers_);
  }};
};

}  // namespace lockstep
