// Takes a step from the first micro-batch to the result: notes which gradients are ready, and queues each bucket's
// reduction.
#pragma once

#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "lockstep/detail/base/task.hpp"
#include "lockstep/detail/engine/gradient_places.hpp"
#include "lockstep/detail/engine/gradient_sums.hpp"
#include "lockstep/detail/engine/growth_probe.hpp"
#include "lockstep/detail/engine/input_audit.hpp"
#include "lockstep/detail/engine/leaf_tree.hpp"
#include "lockstep/detail/engine/readiness.hpp"
#include "lockstep/detail/engine/weight_check.hpp"

namespace lockstep::detail {

/// Its public operations are thread-safe, and are called outside tasks.
template <class Device>
class reducer {
 public:
  using stream_type = typename Device::stream_type;

  /// Borrows all of these. `tree` is `reduction` in reproducible mode, and else null.
  LOCKSTEP_DETAIL_COLD reducer(device_comm<Device>& comm, const bound_model& model, const bucket_plan& plan,
                               step<stream_type>& current, step_totals<Device>& totals, input_audit<Device>& audit,
                               bucket_reduction& reduction, leaf_tree<Device>* tree)
      : comm_(comm),
        model_(model),
        plan_(plan),
        step_(current),
        totals_(totals),
        audit_(audit),
        growth_(comm),
        reduction_(reduction),
        carrier_(reduction.carrier()),
        tree_(tree),
        readiness_(plan, model.size(), carrier_ != nullptr),
        marks_(model.size()),
        used_here_(model.size()),
        sources_(model.size()),
        places_(comm, model, totals) {
    for (std::size_t index = 0; index < plan.size(); ++index) {
      if (reduction.is_anchored(index)) places_.anchor(plan[index]);
    }
  }

  reducer(const reducer&) = delete;
  reducer& operator=(const reducer&) = delete;

  ~reducer() {
    // Queued tasks point at this object.
    if constexpr (Device::kind == memory_kind::host) {
      if (step_.phase != step_phase::open) return;
      // The running one may wait for a slow peer, and an exception must not wait with it.
      if (comm_.device().drop_waiting() && std::uncaught_exceptions() > 0) {
        comm_.monitor().halt(
            error(error_kind::rank_lost, "left a step between `begin` and `finish` with an exception"));
      }
    }
    comm_.device().cancel();
  }

  /// In the last step.
  bool was_used_here(std::size_t index) const noexcept { return used_here_[index] != 0; }

  void require_idle(const char* name) const {
    const std::lock_guard lock(mutex_);
    if (step_.phase != step_phase::idle)
      comm_.refuse("`", name, "` was called in the middle of a step; call it after `finish` or `synchronize`");
  }

  /// For a graph, which does at each replay what it did when it was captured.
  void require_undropped() const {
    if (step_.is_dropped)
      comm_.refuse("`drop_step` cannot drop a step in a CUDA graph; give that step a weight of 0 instead");
  }

  void begin(const weight_data& last, stream_type stream, call_site site) {
    const std::lock_guard lock(mutex_);
    require_can_add("begin", last, stream);
    for (std::size_t index = 0; index < marks_.size(); ++index) {
      if (marks_[index].skipped && !readiness_.has_arrived(index)) arrive(index);
    }
    open(last, stream, site);
    comm_.device().submit(stream, task_of<&reducer::share_weights>(*this, 1));
    // The program may write to a weight on the device once it has been read.
    if (last.on_device != nullptr && carrier_ != nullptr) comm_.device().join(stream);
    start_ready_buckets(stream);
  }

  void ready(std::size_t index, stream_type stream) {
    const std::lock_guard lock(mutex_);
    const parameter_entry& entry = entry_for("ready", index);
    if (step_.phase != step_phase::open) model_.refuse(entry, "was marked ready outside a step; call `begin` first");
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
    if (step_.phase != step_phase::open || readiness_.has_arrived(index)) return;
    arrive(index);
    start_ready_buckets(stream);
  }

  void drop() {
    const std::lock_guard lock(mutex_);
    comm_.monitor().throw_if_failed();
    step_.is_dropped = true;
  }

  void finish(stream_type stream, call_site site) {
    const std::lock_guard lock(mutex_);
    if (tree_) {
      if (step_.is_dropped) add_empty_leaves(stream);
      if (tree_->first_leaf() + step_.additions != tree_->end_leaf()) {
        comm_.refuse("`finish` was called before leaf ", tree_->first_leaf() + step_.additions,
                     " was added; add every one of `leaves`, empty ones too");
      }
      for (std::size_t index = 0; index < marks_.size(); ++index) find(index);
      places_.require_apart(false);
      open(last_leaf_, stream, site);
      return close(stream, true);
    }
    if (step_.phase != step_phase::open)
      comm_.refuse("`finish` was called without `begin`; for a step without overlap, call `synchronize`");
    for (std::size_t index = 0; index < marks_.size(); ++index) {
      readiness_.has_arrived(index) ? places_.require_unmoved(index) : arrive(index);
    }
    places_.require_apart(true);
    follow(stream);
    close(stream, false);
  }

  void synchronize(const weight_data& last, stream_type stream, call_site site) {
    const std::lock_guard lock(mutex_);
    require_can_add("synchronize", last, stream);
    for (std::size_t index = 0; index < marks_.size(); ++index) find(index);
    places_.require_apart(false);
    open(last, stream, site);
    close(stream, true);
  }

  void accumulate(const weight_data& added, stream_type stream) {
    const std::lock_guard lock(mutex_);
    require_can_add("accumulate", added, stream);
    if (!sums_) sums_.emplace(comm_.device(), plan_);
    if (step_.additions == 0) watches_growth_ = growth_.is_looking() && !comm_.device().capturing(stream);
    fold(added, stream, [&] {
      totals_.add_weight(added, step_.additions == 0, 0);
      for (std::size_t index = 0; index < plan_.size(); ++index) add_to_sums(index, added, step_.additions == 0);
    });
  }

  void add_leaf(std::size_t leaf, const weight_data& added, stream_type stream) {
    const std::lock_guard lock(mutex_);
    if (!tree_) comm_.refuse("`add_leaf` needs reproducible mode; set data_parallel_options::leaves");
    require_valid(added);
    require_whole_capture("add_leaf", stream);
    if (leaf != tree_->first_leaf() + step_.additions || leaf == tree_->end_leaf()) {
      comm_.refuse("`add_leaf` got leaf ", leaf, " out of turn; add this rank's leaves, ", tree_->first_leaf(), " to ",
                   tree_->end_leaf() - 1, ", in order, then call `finish`");
    }
    fold_leaf(leaf, added, stream);
  }

  /// Forgets the step under way. Only for one whose tasks will never run, as in a capture that failed.
  void abandon() {
    const std::lock_guard lock(mutex_);
    reset();
  }

  /// What it holds on the device.
  std::size_t memory_bytes() const noexcept { return (sums_ ? sums_->memory_bytes() : 0) + places_.memory_bytes(); }

 private:
  static constexpr std::uint64_t steps_to_show_interest = 100;

  struct mark {
    std::size_t readies = 0;
    bool skipped = false;
    bool used_earlier = false;  // by a micro-batch or a leaf of this step
  };

  const parameter_entry& entry_for(const char* name, std::size_t index) const {
    comm_.monitor().throw_if_failed();
    if (index >= model_.size()) {
      comm_.refuse("`", name, "` got slot ", index, " of ", model_.size(),
                   "; use a slot of the parameters that were bound last");
    }
    return model_.entry(index);
  }

  void require_valid(const weight_data& given) const {
    comm_.monitor().throw_if_failed();
    detail::require_valid(given, comm_, Device::kind);
  }

  void require_can_add(const char* name, const weight_data& given, stream_type stream) const {
    if (tree_) comm_.refuse("`", name, "` is not for reproducible mode; call `add_leaf` for each leaf, then `finish`");
    if (step_.phase == step_phase::open) comm_.refuse("`", name, "` was called after `begin`; call `finish` first");
    require_valid(given);
    require_whole_capture(name, stream);
  }

  /// A graph would add to the sums of the earlier micro-batches at every replay, and never clear them.
  void require_whole_capture(const char* name, stream_type stream) const {
    if (step_.additions == 0 || began_in_capture_ || !comm_.device().capturing(stream)) return;
    comm_.refuse("`", name, "` was captured in the middle of a step; capture all of the step's micro-batches, or none");
  }

  // The caller's side: finding the gradients, and queueing the work.

  /// Notes what a gradient adds to the step. Returns whether that is anything.
  bool find_source(std::size_t index) {
    const mark& marked = marks_[index];
    slice& source = sources_[index] = places_.locate(index, marked.used_earlier);
    if (marked.skipped) source.data = nullptr;
    return !marked.skipped && (source.data != nullptr || source.count == 0);
  }

  /// The same, and where its result goes. In reproducible mode only the leaves have added.
  void find(std::size_t index) {
    const bool used = (find_source(index) && !tree_) || marks_[index].used_earlier;
    used_here_[index] = used ? 1 : 0;
    places_.choose_target(index, used);
  }

  void arrive(std::size_t index) {
    find(index);
    readiness_.arrive(index);
  }

  template <class Work>
  void fold(const weight_data& added, stream_type stream, const Work& work) {
    for (std::size_t index = 0; index < marks_.size(); ++index) find_source(index);
    comm_.device().enqueue(stream, work);
    if (step_.additions == 0) began_in_capture_ = comm_.device().capturing(stream);
    for (std::size_t index = 0; index < marks_.size(); ++index) {
      const bool adds = !marks_[index].skipped && (sources_[index].data != nullptr || sources_[index].count == 0);
      marks_[index].used_earlier |= adds && !added.is_known_zero();
      marks_[index].skipped = false;
    }
    ++step_.additions;
    step_.phase = step_phase::accumulating;
  }

  void fold_leaf(std::size_t leaf, const weight_data& added, stream_type stream) {
    totals_.pass_on_sigterm(stream);
    last_leaf_ = added;
    fold(added, stream, [&] {
      totals_.add_weight(added, step_.additions == 0, leaf);
      tree_->add_leaf(leaf, step_.additions == 0, sources_, &totals_.numbers()->fold_scale,
                      !added.is_mean && added.loss_scale == 1);
    });
  }

  LOCKSTEP_DETAIL_COLD void add_empty_leaves(stream_type stream) {
    weight_data nothing;
    nothing.keeps_sum = last_leaf_.keeps_sum;
    while (tree_->first_leaf() + step_.additions != tree_->end_leaf())
      fold_leaf(tree_->first_leaf() + step_.additions, nothing, stream);
  }

  void open(const weight_data& last, stream_type stream, call_site site) {
    if (std::exchange(step_.has_unread_drop, false) && !std::exchange(has_warned_of_drop_, true)) {
      comm_.warn("step ", step_.finished,
                 " was dropped, and the program did not ask; if `dropped()`, do not run the optimizer, on any rank");
    }
    totals_.pass_on_sigterm(stream);
    const bool has_sums = step_.additions != 0;
    step_.open(tree_ ? reduced_from::leaf_tree : has_sums ? reduced_from::sums : reduced_from::gradients, last, site);
    step_.is_audited = audit_.is_due(step_.finished + 1) && !comm_.device().capturing(stream);
    // A single rank spares itself a pass that would only look for an overflow, once the program has shown no interest.
    step_.reads_gradients = step_.source != reduced_from::gradients || !reduction_.changes_nothing(last) ||
                            step_.wants_overflow || step_.finished < steps_to_show_interest ||
                            comm_.device().capturing(stream);
    totals_.forget();
  }

  /// Gradients may become ready on several streams, and a bucket must follow them all.
  void follow(stream_type stream) {
    if constexpr (Device::kind != memory_kind::host) {
      const task nothing{[](void*, std::size_t) {}, nullptr, 0};
      if (unfollowed_ && *unfollowed_ != stream) comm_.device().submit(*unfollowed_, nothing);
      unfollowed_ = stream;
      if (Device::is_per_thread(stream)) {
        // The next call may come from another thread, where this handle names another stream.
        unfollowed_.reset();
        comm_.device().submit(stream, nothing);
      }
    }
  }

  void start_ready_buckets(stream_type stream) {
    follow(stream);
    while (readiness_.can_start()) {
      comm_.device().submit(stream, task_of<&reducer::reduce_bucket>(*this, readiness_.start()));
    }
  }

  void reset() {
    std::fill(marks_.begin(), marks_.end(), mark{});
    readiness_.reset();
    unfollowed_.reset();
    step_.abandon();
  }

  void close(stream_type stream, bool shares_weights) {
    try {
      if (step_.is_dropped && comm_.device().capturing(stream)) require_undropped();
      comm_.device().enqueue(stream, [&] {
        if (shares_weights) share_weights(0);
        for (std::size_t index = readiness_.started(); index < plan_.size(); ++index) reduce_bucket(index);
        if (carrier_ == nullptr) share_usage();
        if (step_.is_audited) audit_.compare(&totals_.numbers()->scale, step_.site);
      });
    } catch (...) {
      reset();
      throw;
    }
    step_.has_unread_drop = step_.is_dropped;
    reset();
    step_.finish(stream, comm_.device().capturing(stream));
    if (!step_.was_captured) growth_.conclude();
    if (!step_.has_unread_drop) places_.deliver_held(stream);
  }

  // The device's side: tasks.

  void share_weights(std::size_t overlaps) {
    carrier_ != nullptr ? carrier_->begin(step_.source, step_.weight, overlaps != 0, step_.site)
                        : totals_.share_weights(step_.site, step_.source, step_.weight);
    if (step_.is_audited) audit_.start();
  }

  void share_usage() {
    if (step_.weight.is_known_zero() && step_.source == reduced_from::sums) {
      for (std::size_t index = 0; index < marks_.size(); ++index)
        used_here_[index] = marks_[index].used_earlier ? 1 : 0;
    }
    carrier_ != nullptr ? carrier_->note_usage(used_here_, step_.is_dropped, places_.order())
                        : totals_.share_usage(step_.site, used_here_, step_.is_dropped, places_.order());
  }

  void add_to_sums(std::size_t index, const weight_data& added, bool is_first_or_last) {
    slices_of(plan_[index], sources_, slices_);
    if (watches_growth_ && is_first_or_last && index == 0) growth_.look_at(slices_, added, step_.additions + 1);
    comm_.device().pack(slices_, (*sums_)[index], &totals_.numbers()->fold_scale,
                        step_.additions == 0 ? pack_mode::assign : pack_mode::add);
  }

  void reduce_bucket(std::size_t index) {
    if (!step_.reads_gradients) return;
    auto& device = comm_.device();
    const auto range = device.mark("lockstep bucket");
    if (step_.source == reduced_from::sums) add_to_sums(index, step_.weight, true);
    slices_of(plan_[index], places_.targets(), slices_);
    places_.save_skipped(plan_[index]);
    if (step_.source == reduced_from::sums) {
      // Back into the gradients, since other ranks may have had a single micro-batch and no sums.
      device.unpack((*sums_)[index], slices_, {&totals_.numbers()->own_scale});
    } else if (step_.source == reduced_from::gradients) {
      for (std::size_t piece = 0; piece < slices_.size(); ++piece) {
        if (places_.is_absent(plan_[index].pieces[piece].tensor))
          device.fill(slices_[piece].data, 0, slices_[piece].bytes());
      }
    }
    if (step_.is_audited) audit_.look_at(reduction_.own_term(index, slices_));
    if (carrier_ != nullptr && index + 1 == plan_.size()) share_usage();
    const call_context context{purpose::bucket, step_.site, index};
    reduction_.reduce(context, index, slices_);
  }

  device_comm<Device>& comm_;
  const bound_model& model_;
  const bucket_plan& plan_;
  step<stream_type>& step_;
  step_totals<Device>& totals_;
  input_audit<Device>& audit_;
  growth_probe<Device> growth_;
  bucket_reduction& reduction_;
  totals_carrier* carrier_;
  leaf_tree<Device>* tree_;
  std::optional<gradient_sums<Device>> sums_;

  mutable std::mutex mutex_;
  readiness readiness_;
  std::vector<mark> marks_;
  std::optional<stream_type> unfollowed_;
  weight_data last_leaf_;
  bool began_in_capture_ = false;
  bool has_warned_of_drop_ = false;

  // Tasks read these. Each is written before the task that reads it is queued.
  bool watches_growth_ = false;
  std::vector<std::uint8_t> used_here_;
  std::vector<slice> sources_;
  gradient_places<Device> places_;

  std::vector<slice> slices_;  // the tasks' scratch
};

}  // namespace lockstep::detail
