// One step of gradient reduction, written once for every device and transport.
#pragma once

#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <vector>

#include "lockstep/detail/base/task.hpp"
#include "lockstep/detail/engine/bound_model.hpp"
#include "lockstep/detail/engine/bucket_exchange.hpp"
#include "lockstep/detail/engine/gradient_sums.hpp"
#include "lockstep/detail/engine/leaf_tree.hpp"
#include "lockstep/detail/engine/readiness.hpp"
#include "lockstep/detail/engine/tally.hpp"

namespace lockstep::detail {

struct reducer_options {
  std::optional<dtype> wire_type;
  bool scatters = false;   ///< Each rank gets only its shard of the result.
  std::size_t leaves = 0;  ///< Above 0 in reproducible mode.
};

/// Its public operations are thread-safe, and are called outside tasks.
template <class Transport>
class reducer {
 public:
  using device_type = typename Transport::device_type;
  using stream_type = typename device_type::stream_type;

  reducer(channel<Transport>& link, const bound_model& model, const bucket_plan& plan, const reducer_options& options)
      : link_(link),
        model_(model),
        plan_(plan),
        options_(options),
        exchange_(link),
        tally_(link, model.size(), std::max<std::size_t>(options.leaves, 1)),
        readiness_(plan, model.size()),
        marks_(model.size()),
        used_here_(model.size()),
        sources_(model.size()),
        targets_(model.size()),
        holding_(model.size()) {
    if (options.leaves != 0) tree_.emplace(link, plan, options.leaves);
    for (const bucket& each : plan) {
      if (link.size() > 1) exchange_.prepare(each.count, wire_type(each));
    }
  }

  reducer(const reducer&) = delete;
  reducer& operator=(const reducer&) = delete;

  ~reducer() {
    // Queued tasks point at this object.
    if constexpr (device_type::kind == memory_kind::host) {
      if (phase_ != phase::open) return;
      // The running one may wait for a slow peer, and an exception must not wait with it.
      if (link_.device().drop_waiting() && std::uncaught_exceptions() > 0) {
        link_.monitor().halt(
            error(error_kind::rank_lost, "left a step between `begin` and `finish` with an exception"));
      }
      link_.device().cancel();
    }
  }

  bucket_exchange<Transport>& exchange() noexcept { return exchange_; }
  detail::tally<Transport>& tally() noexcept { return tally_; }
  std::size_t first_leaf() const noexcept { return leaf_begin(link_.rank()); }
  std::size_t end_leaf() const noexcept { return leaf_begin(link_.rank() + 1); }

  /// In a world of one, nothing may have read the gradients, so the overflow flag is not yet set.
  bool looked_for_overflow() const noexcept { return link_.size() > 1 || tree_; }

  /// The steps whose collectives were made, which is the same on every rank whatever was thrown afterwards.
  std::uint64_t finished_steps() const noexcept { return finished_steps_; }

  /// In the last step.
  bool was_used_here(std::size_t index) const noexcept { return used_here_[index] != 0; }

  void require_idle(const char* name) const {
    const std::lock_guard lock(mutex_);
    if (phase_ != phase::idle)
      link_.refuse("`", name, "` was called in the middle of a step; call it after `finish` or `synchronize`");
  }

  void begin(const weight_data& last, stream_type stream, call_site site) {
    const std::lock_guard lock(mutex_);
    require_can_add("begin", last);
    for (std::size_t index = 0; index < marks_.size(); ++index) {
      if (marks_[index].skipped && !readiness_.has_arrived(index)) arrive(index);
    }
    open(last, site);
    link_.device().submit(stream, task_of<&reducer::share_weights>(*this));
    start_ready_buckets(stream);
  }

  void ready(std::size_t index, stream_type stream) {
    const std::lock_guard lock(mutex_);
    const parameter_entry& entry = entry_for("ready", index);
    if (phase_ != phase::open) model_.refuse(entry, "was marked ready outside a step; call `begin` first");
    if (marks_[index].skipped)
      model_.refuse(entry, "was marked ready after `skip`; call only one of the two in a step");
    if (marks_[index].readies == entry.names()) {
      model_.refuse(entry,
                    "was marked ready twice in one step; call `ready` once, after the last addition to its gradient");
    }
    if (marks_[index].readies + 1 == entry.names()) arrive(index);
    ++marks_[index].readies;
    start_ready_buckets(stream);
  }

  void skip(std::size_t index, stream_type stream) {
    const std::lock_guard lock(mutex_);
    const parameter_entry& entry = entry_for("skip", index);
    if (marks_[index].readies != 0)
      model_.refuse(entry, "was skipped after `ready`; call only one of the two in a step");
    marks_[index].skipped = true;
    if (phase_ != phase::open || readiness_.has_arrived(index)) return;
    arrive(index);
    start_ready_buckets(stream);
  }

  void finish(stream_type stream, call_site site) {
    const std::lock_guard lock(mutex_);
    if (tree_) {
      if (first_leaf() + additions_ != end_leaf()) {
        link_.refuse("`finish` was called before leaf ", first_leaf() + additions_,
                     " was added; add every one of `leaves`, empty ones too");
      }
      for (std::size_t index = 0; index < marks_.size(); ++index) choose_target(index, model_.gradient(index));
      open({}, site);
      return close(stream, true);
    }
    if (phase_ != phase::open)
      link_.refuse("`finish` was called without `begin`; for a step without overlap, call `synchronize`");
    for (std::size_t index = 0; index < marks_.size(); ++index) {
      if (!readiness_.has_arrived(index)) arrive(index);
    }
    follow(stream);
    close(stream, false);
  }

  void synchronize(const weight_data& last, stream_type stream, call_site site) {
    const std::lock_guard lock(mutex_);
    require_can_add("synchronize", last);
    for (std::size_t index = 0; index < marks_.size(); ++index) find(index);
    open(last, site);
    close(stream, true);
  }

  void accumulate(const weight_data& added, stream_type stream) {
    const std::lock_guard lock(mutex_);
    require_can_add("accumulate", added);
    if (!sums_) sums_.emplace(link_.device(), plan_);
    fold(added, stream, [&] {
      tally_.add_weight(added, additions_ == 0, 0);
      for (std::size_t index = 0; index < plan_.size(); ++index) add_to_sums(index);
    });
  }

  void add_leaf(std::size_t leaf, const weight_data& added, stream_type stream) {
    const std::lock_guard lock(mutex_);
    if (!tree_) link_.refuse("`add_leaf` needs reproducible mode; set data_parallel_options::leaves");
    require_valid(added);
    if (leaf != first_leaf() + additions_ || leaf == end_leaf()) {
      link_.refuse("`add_leaf` got leaf ", leaf, " out of turn; add this rank's leaves, ", first_leaf(), " to ",
                   end_leaf() - 1, ", in order, then call `finish`");
    }
    fold(added, stream, [&] {
      tally_.add_weight(added, additions_ == 0, leaf);
      tree_->add_leaf(leaf, additions_ == 0, sources_, &tally_.numbers()->fold_scale,
                      !added.is_mean && added.loss_scale == 1);
    });
  }

  /// Forgets the step under way. Only for one whose tasks will never run, as in a capture that failed.
  void abandon() {
    const std::lock_guard lock(mutex_);
    reset();
  }

  /// What the library holds on the device for this model.
  std::size_t memory_bytes() const noexcept {
    std::size_t bytes =
        exchange_.memory_bytes() + (sums_ ? sums_->memory_bytes() : 0) + (tree_ ? tree_->memory_bytes() : 0);
    for (const auto& held : holding_) bytes += held.size();
    return bytes;
  }

 private:
  enum class phase : std::uint8_t { idle, accumulating, open };

  struct mark {
    std::size_t readies = 0;
    bool skipped = false;
    bool used_earlier = false;  // by a micro-batch or a leaf of this step
  };

  std::size_t leaf_begin(int rank) const noexcept {
    return share_begin(options_.leaves, static_cast<std::uint64_t>(rank), static_cast<std::uint64_t>(link_.size()));
  }
  dtype wire_type(const bucket& each) const noexcept {
    return wire_type_for(each.type, options_.wire_type, device_type::kind);
  }

  const parameter_entry& entry_for(const char* name, std::size_t index) const {
    link_.monitor().throw_if_failed();
    if (index >= model_.size()) {
      link_.refuse("`", name, "` got slot ", index, " of ", model_.size(),
                   "; use a slot of the parameters that were bound last");
    }
    return model_.entry(index);
  }

  void require_valid(const weight_data& given) const {
    link_.monitor().throw_if_failed();
    const double amount = device_type::kind == memory_kind::host ? given.read() : given.amount;
    if (!is_finite(amount) || amount < 0) {
      link_.refuse("a weight of ", amount, " is not a count; pass the samples or tokens behind the gradients, or 0");
    }
    if (!is_finite(given.loss_scale) || given.loss_scale <= 0)
      link_.refuse("a loss scale must be above 0, not ", given.loss_scale);
  }

  void require_can_add(const char* name, const weight_data& given) const {
    if (tree_) link_.refuse("`", name, "` is not for reproducible mode; call `add_leaf` for each leaf, then `finish`");
    if (phase_ == phase::open) link_.refuse("`", name, "` was called after `begin`; call `finish` first");
    require_valid(given);
  }

  // The caller's side: finding the gradients, and queueing the work.

  /// Notes what a gradient adds to the step, and where its result goes.
  void find(std::size_t index) {
    const slice gradient = model_.gradient(index);
    sources_[index] = {marks_[index].skipped ? nullptr : gradient.data, gradient.count, gradient.type};
    choose_target(index, gradient);
  }

  /// Whether anyone used a gradient that is absent here is known only at the end, and if nobody did it
  /// must be left alone. Until then its result waits in a buffer of the library's.
  void choose_target(std::size_t index, slice gradient) {
    const bool adds_now = !tree_ && !marks_[index].skipped && (gradient.data != nullptr || gradient.count == 0);
    const bool used = adds_now || marks_[index].used_earlier;
    used_here_[index] = used ? 1 : 0;
    if (!used && link_.size() == 1) {
      gradient.data = nullptr;
    } else if (gradient.count != 0 && (!used || gradient.data == nullptr)) {
      gradient.data = reserve(link_.device(), holding_[index], gradient.bytes());
    }
    targets_[index] = gradient;
  }

  bool is_held(std::size_t index) const noexcept {
    return targets_[index].data != nullptr && targets_[index].data == holding_[index].data();
  }

  void arrive(std::size_t index) {
    find(index);
    readiness_.arrive(index);
  }

  template <class Work>
  void fold(const weight_data& added, stream_type stream, const Work& work) {
    for (std::size_t index = 0; index < marks_.size(); ++index) {
      sources_[index] = model_.gradient(index);
      if (marks_[index].skipped) sources_[index].data = nullptr;
    }
    link_.device().enqueue(stream, work);
    for (std::size_t index = 0; index < marks_.size(); ++index) {
      const bool adds = !marks_[index].skipped && (sources_[index].data != nullptr || sources_[index].count == 0);
      marks_[index].used_earlier |= adds && !added.is_known_zero();
      marks_[index].skipped = false;
    }
    ++additions_;
    phase_ = phase::accumulating;
  }

  void open(const weight_data& last, call_site site) {
    source_ = tree_ ? reduced_from::leaf_tree : additions_ != 0 ? reduced_from::sums : reduced_from::gradients;
    weight_ = last;
    site_ = site;
    phase_ = phase::open;
    tally_.forget();
  }

  /// Gradients may become ready on several streams, and a bucket must follow them all.
  void follow(stream_type stream) {
    if constexpr (device_type::kind != memory_kind::host) {
      const task nothing{[](void*, std::size_t) {}, nullptr, 0};
      if (unfollowed_ && *unfollowed_ != stream) link_.device().submit(*unfollowed_, nothing);
      unfollowed_ = stream;
      if (device_type::is_per_thread(stream)) {
        // The next call may come from another thread, where this handle names another stream.
        unfollowed_.reset();
        link_.device().submit(stream, nothing);
      }
    }
  }

  void start_ready_buckets(stream_type stream) {
    follow(stream);
    while (readiness_.can_start()) {
      link_.device().submit(stream, task_of<&reducer::reduce_bucket>(*this, readiness_.start()));
    }
  }

  void reset() {
    std::fill(marks_.begin(), marks_.end(), mark{});
    readiness_.reset();
    unfollowed_.reset();
    additions_ = 0;
    phase_ = phase::idle;
  }

  void close(stream_type stream, bool shares_weights) {
    try {
      link_.device().enqueue(stream, [&] {
        if (shares_weights) share_weights(0);
        for (std::size_t index = readiness_.started(); index < plan_.size(); ++index) reduce_bucket(index);
        share_usage();
      });
    } catch (...) {
      reset();
      throw;
    }
    reset();
    ++finished_steps_;
    deliver_held(stream);
  }

  void deliver_held(stream_type stream) {
    for (std::size_t index = 0; index < targets_.size(); ++index) {
      if (!is_held(index)) continue;
      slice gradient = model_.gradient(index);
      if (gradient.data == nullptr) {
        if (!tally_.was_used(index, stream)) continue;
        gradient = model_.create_gradient(index);
      }
      link_.device().enqueue(stream, [&] {
        link_.device().unpack(targets_[index], only(gradient), {nullptr, nullptr, tally_.used_flag(index)});
      });
    }
  }

  // The device's side: tasks.

  void share_weights(std::size_t /*unused*/) {
    if (!tree_) tally_.add_weight(weight_, additions_ == 0, 0);
    tally_.share_weights(site_, source_);
  }

  void share_usage() {
    if (weight_.is_known_zero() && source_ == reduced_from::sums) {
      for (std::size_t index = 0; index < marks_.size(); ++index)
        used_here_[index] = marks_[index].used_earlier ? 1 : 0;
    }
    tally_.share_usage(site_, used_here_, options_.scatters);
  }

  void add_to_sums(std::size_t index) {
    slices_of(plan_[index], sources_, slices_);
    link_.device().pack(slices_, (*sums_)[index], &tally_.numbers()->fold_scale,
                        additions_ == 0 ? pack_mode::assign : pack_mode::add);
  }

  void reduce_bucket(std::size_t index) {
    auto& device = link_.device();
    const auto range = device.mark("lockstep bucket");
    const call_context context{purpose::bucket, site_, index};
    step_numbers* const numbers = tally_.numbers();

    if (source_ == reduced_from::gradients) {
      const bool changes_nothing =
          link_.size() == 1 && weight_.is_mean && weight_.amount > 0 && weight_.loss_scale == 1;
      if (changes_nothing) return;
    } else if (source_ == reduced_from::sums) {
      add_to_sums(index);
    }
    slices_of(plan_[index], targets_, slices_);
    if (source_ == reduced_from::leaf_tree) {
      return device.unpack(tree_->reduce(context, index, &numbers->scale), slices_, {nullptr, &numbers->non_finite});
    }
    if (source_ == reduced_from::sums) {
      // Back into the gradients, since other ranks may have had a single micro-batch and no sums.
      device.unpack((*sums_)[index], slices_, {&numbers->own_scale});
    } else {
      for (std::size_t piece = 0; piece < slices_.size(); ++piece) {
        if (is_held(plan_[index].pieces[piece].tensor)) device.fill(slices_[piece].data, 0, slices_[piece].bytes());
      }
    }

    if (link_.size() == 1) {
      device.scale(slices_, &numbers->scale);
    } else if (options_.scatters) {
      exchange_.reduce_shard(context, slices_, wire_type(plan_[index]), &numbers->scale, &numbers->non_finite);
    } else {
      exchange_.all_reduce(context, slices_, wire_type(plan_[index]), &numbers->scale, &numbers->non_finite);
    }
  }

  channel<Transport>& link_;
  const bound_model& model_;
  const bucket_plan& plan_;
  reducer_options options_;
  bucket_exchange<Transport> exchange_;
  detail::tally<Transport> tally_;
  std::optional<gradient_sums<device_type>> sums_;
  std::optional<leaf_tree<Transport>> tree_;

  mutable std::mutex mutex_;
  phase phase_ = phase::idle;
  readiness readiness_;
  std::vector<mark> marks_;
  std::optional<stream_type> unfollowed_;
  std::uint64_t finished_steps_ = 0;

  // Tasks read these. Each is written before the task that reads it is queued.
  std::size_t additions_ = 0;
  reduced_from source_ = reduced_from::gradients;
  weight_data weight_;
  call_site site_;
  std::vector<std::uint8_t> used_here_;
  std::vector<slice> sources_;
  std::vector<slice> targets_;
  std::vector<typename device_type::memory> holding_;

  std::vector<slice> slices_;  // the tasks' scratch
};

}  // namespace lockstep::detail
