// Makes a training loop data-parallel: after a step, every rank holds the mean gradient of the global batch.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/detail/engine/binding.hpp"
#include "lockstep/detail/engine/step_result.hpp"
#include "lockstep/detail/engine/step_watch.hpp"

namespace lockstep {

/// Samples [begin, end) of the global batch, in reproducible mode.
struct leaf {
  std::size_t index = 0;
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const noexcept { return end - begin; }
  bool empty() const noexcept { return begin == end; }
};

template <class Transport>
class data_parallel;

namespace detail {

/// What outlasts `rebind`, at an address that outlasts a move.
template <class Transport>
struct training_state final : step_reader {
  using stream_type = typename Transport::device_type::stream_type;

  training_state(const communicator<Transport>& ranks, data_parallel_options chosen)
      : world(ranks), options(std::move(chosen)) {}

  void require_latest(std::uint64_t step) const {
    if (step != latest_step) {
      channel_of(world).refuse("a step_result was read after the next step began; read it before, and keep the value");
    }
  }

  step_numbers numbers(std::uint64_t step) override {
    require_latest(step);
    return bound->reducer().tally().read(step_stream);
  }

  bool was_used(std::uint64_t step, std::size_t parameter) override {
    require_latest(step);
    if (parameter >= bound->model().size())
      channel_of(world).refuse("`unused` got slot ", parameter, " of ", bound->model().size());
    return bound->reducer().tally().was_used(parameter, step_stream);
  }

  const std::uint32_t* overflow_flag(std::uint64_t step) override {
    require_latest(step);
    return bound->overflow_flag(step_stream);
  }

  communicator<Transport> world;
  data_parallel_options options;
  std::unique_ptr<replica<Transport>> bound;
  reporting::step_watch<Transport> watch{channel_of(world)};
  std::uint64_t bindings = 0;  // a captured step is good for one
  std::uint64_t latest_step = 0;
  stream_type step_stream{};
  bool has_result = false;
  bool has_norm = false;
  std::vector<leaf> leaves;
};

template <class Transport>
training_state<Transport>& state_of(const data_parallel<Transport>& trainer) noexcept;

}  // namespace detail

/// It borrows the tensors, which must outlive it, and never owns the loop or the optimizer.
///
/// Every rank must make each call
/// below unless its comment says that it is local. On the host the calls block, but for `begin`,
/// `ready` and `skip`; on a GPU they are ordered on the stream, and only reading a result waits.
template <class Transport>
class data_parallel {
 public:
  using stream_type = typename Transport::device_type::stream_type;

 private:
  using options = const detail::call_options<stream_type>&;

 public:
  /// Checks that all ranks have the same parameters, and gives each rank 0's weights and buffers. Blocks.
  data_parallel(const communicator<Transport>& world, parameters list, data_parallel_options chosen = {},
                options call = {})
      : state_(std::make_unique<detail::training_state<Transport>>(world, std::move(chosen))) {
    bind(std::move(list), state_->options, call);
  }

  /// Replaces each gradient with the weighted mean over all ranks. Call it after backward.
  step_result synchronize(const weight& own, options call = {}) {
    start_step(call);
    state_->watch.add(detail::data_of(own));
    state_->watch.enter_reduction(stream_of(call));
    reducer().synchronize(detail::data_of(own), stream_of(call), call.site);
    return end_step(call);
  }

  /// Starts a step whose communication overlaps backward. Call it before backward, and `finish` after.
  void begin(const weight& own, options call = {}) {
    start_step(call);
    state_->watch.begin(detail::data_of(own));
    reducer().begin(detail::data_of(own), stream_of(call), call.site);
    forget_step();
  }

  /// This gradient is final, and must not be touched until `finish`. Local, optional and thread-safe.
  void ready(slot parameter, options call = {}) { reducer().ready(parameter.index(), stream_of(call)); }

  /// This rank has no gradient for the parameter in this step, or in this micro-batch or leaf,
  /// whatever the buffer holds. Local and thread-safe; it needs no `begin`.
  void skip(slot parameter, options call = {}) { reducer().skip(parameter.index(), stream_of(call)); }

  /// Readies the remaining gradients, and completes the step.
  step_result finish(options call = {}) {
    if (state_->options.leaves != 0) start_step(call);
    state_->watch.enter_reduction(stream_of(call));
    reducer().finish(stream_of(call), call.site);
    return end_step(call);
  }

  /// Adds one micro-batch's gradients to sums that the library keeps, in fp32 or wider; clear or
  /// overwrite the gradients before the next. The last micro-batch goes to `synchronize` or `begin`
  /// instead. Local: ranks may have different numbers of micro-batches.
  void accumulate(const weight& own, options call = {}) {
    reducer().accumulate(detail::data_of(own), stream_of(call));
    state_->watch.add(detail::data_of(own));
  }

  /// This rank's leaves of a global batch, in reproducible mode. Local; valid until the next call.
  const std::vector<leaf>& leaves(std::size_t global_batch_size) {
    const std::size_t count = state_->options.leaves;
    if (count == 0) link().refuse("`leaves` needs reproducible mode; set data_parallel_options::leaves");
    state_->leaves.clear();
    for (std::size_t index = reducer().first_leaf(); index < reducer().end_leaf(); ++index) {
      state_->leaves.push_back({index, detail::share_begin(global_batch_size, index, count),
                                detail::share_begin(global_batch_size, index + 1, count)});
    }
    return state_->leaves;
  }

  /// Takes the gradients of one leaf alone. Add each of `leaves` in order, then call `finish`. Local.
  void add_leaf(const leaf& added, const weight& own, options call = {}) {
    reducer().add_leaf(added.index, detail::data_of(own), stream_of(call));
    state_->watch.add(detail::data_of(own));
  }

  /// After a step, scales the gradients by min(1, limit / (norm + 1e-6)), the norm being that of all
  /// of them together. Gradients that overflowed are left as they are.
  void clip_norm(double limit, options call = {}) {
    if (!detail::is_finite(limit) || limit <= 0) link().refuse("`clip_norm` needs a finite limit above 0, not ", limit);
    measure("clip_norm", limit, call);
  }

  /// The last step's gradient norm, before clipping. It waits for a GPU. Local after `clip_norm`.
  double norm(options call = {}) {
    if (!state_->has_norm) measure("norm", std::numeric_limits<double>::max(), call);
    return reducer().tally().read(stream_of(call)).norm;
  }

  /// What this rank updates: its share with `shard_optimizer`, else every parameter whole. With
  /// `shard_optimizer`, a step leaves the rest of the gradients undefined. Local; changes in `rebind`.
  const std::vector<shard>& shards() const noexcept { return state_->bound->shards(); }
  /// The elements in all of `shards`.
  std::size_t shard_size() const noexcept {
    return shards().empty() ? 0 : shards().back().state_offset + shards().back().size;
  }

  /// After updating `shards`, gives every rank all the weights. Does nothing without `shard_optimizer`.
  void gather_weights(options call = {}) {
    reducer().require_idle("gather_weights");
    state_->bound->gather_weights(stream_of(call), call.site);
  }

  /// Makes the buffers equal on all ranks, as before evaluating or saving. Integers are always copied from rank 0.
  void synchronize_buffers(buffer_mode mode, options call = {}) {
    reducer().require_idle("synchronize_buffers");
    state_->bound->synchronize_buffers(mode, stream_of(call), call.site);
  }

  /// Sets up again between steps, after parameters were frozen, unfrozen or resized. Slots are now
  /// those of `list`, so the options' `order` is dropped unless new options are given. Blocks.
  void rebind(parameters list, options call = {}) {
    data_parallel_options kept = state_->options;
    kept.order.clear();
    rebind(std::move(list), std::move(kept), call);
  }
  void rebind(parameters list, data_parallel_options chosen, options call = {}) {
    reducer().require_idle("rebind");
    bind(std::move(list), chosen, call);
    state_->options = std::move(chosen);
  }

  /// Where the job's steps have spent their time, and what to change. Call it between steps. Blocks.
  step_report report() {
    reducer().require_idle("report");
    detail::reporting::note_memory(link(), reducer().memory_bytes());
    return lockstep::report(state_->world);
  }

 private:
  friend detail::training_state<Transport>& detail::state_of<Transport>(const data_parallel&) noexcept;

  detail::channel<Transport>& link() const noexcept { return detail::channel_of(state_->world); }
  detail::reducer<Transport>& reducer() const noexcept { return state_->bound->reducer(); }
  stream_type stream_of(options call) const noexcept { return call.stream.value_or(link().stream()); }

  void bind(parameters list, const data_parallel_options& chosen, options call) {
    state_->bound = std::make_unique<detail::replica<Transport>>(state_->world, std::move(list), chosen,
                                                                 stream_of(call), call.site);
    ++state_->bindings;
    state_->watch.bind(state_->bound->model(), reducer(), chosen.shard_optimizer,
                       chosen.leaves == 0 && chosen.wire_type.value_or(dtype::f32) == dtype::f32, stream_of(call));
    link().check();
    forget_step();
  }

  void forget_step() noexcept {
    ++state_->latest_step;
    state_->has_result = state_->has_norm = false;
  }

  void start_step(options call) { state_->bound->check_weights(stream_of(call), call.site); }

  step_result end_step(options call) {
    forget_step();
    // After a replay it would be too late to look: the graph may go on to clear the gradients.
    if (link().device().capturing(stream_of(call))) state_->bound->overflow_flag(stream_of(call));
    state_->watch.end_step(stream_of(call));
    state_->step_stream = stream_of(call);
    state_->has_result = true;
    return detail::result_of(*state_, state_->latest_step);
  }

  void measure(const char* name, double limit, options call) {
    reducer().require_idle(name);
    if (!state_->has_result)
      link().refuse("`", name, "` works on a step's result; call it after `synchronize` or `finish`");
    state_->bound->clip(limit, stream_of(call), call.site);
    state_->has_norm = true;
  }

  std::unique_ptr<detail::training_state<Transport>> state_;
};

namespace detail {

template <class Transport>
training_state<Transport>& state_of(const data_parallel<Transport>& trainer) noexcept {
  return *trainer.state_;
}

/// A graph's replay runs no host code, so whoever launches one calls this after it, on every rank.
template <class Transport>
step_result step_replayed(data_parallel<Transport>& trainer, typename Transport::device_type::stream_type stream,
                          call_site site = {}) {
  training_state<Transport>& state = state_of(trainer);
  state.step_stream = stream;
  state.bound->step_replayed(stream, site);
  state.watch.end_replayed_step(stream);
  state.has_result = true;
  state.has_norm = false;
  return result_of(state, ++state.latest_step);
}

}  // namespace detail
}  // namespace lockstep
