// All that a `fully_sharded` does, once for each device. sharded.hpp gives the contract of each call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/detail/engine/agreement.hpp"
#include "lockstep/detail/engine/clipping.hpp"
#include "lockstep/detail/engine/replica_check.hpp"
#include "lockstep/detail/engine/step_answers.hpp"
#include "lockstep/detail/engine/weight_check.hpp"
#include "lockstep/detail/group/dealt_memory.hpp"
#include "lockstep/detail/sharding/unit_schedule.hpp"

namespace lockstep::detail {

template <class Device>
class sharded_trainer final : public step_answers<Device> {
 public:
  using stream_type = typename Device::stream_type;
  using shared_comm = std::shared_ptr<device_comm<Device>>;

  /// Collective over both groups. `replicas` may be null.
  LOCKSTEP_DETAIL_COLD sharded_trainer(shared_comm comm, shared_comm replicas, described_model model, shard_types types,
                                       stream_type stream, call_site site)
      : step_answers<Device>(*comm),
        comm_(std::move(comm)),
        layout_(std::move(model), *comm_),
        replicas_(agreed_replicas(std::move(replicas), types, site)),
        store_(*comm_, replicas_.get(), layout_, on_wire(types), stream),
        totals_(*comm_, layout_.parameters().size(), 1, replicas_.get()),
        audit_(*comm_, replicas_ ? comm_->job_samplers() : comm_->samplers()),
        schedule_(*comm_, layout_, store_, totals_.numbers(), audit_, stream),
        dealt_(comm_->group(), [this](const void* data) { return store_.values().holds(data); }),
        used_here_(layout_.parameters().size()),
        was_set_(used_here_.size()) {
    const fused_collectives* const fused = comm_->transport().fused();
    const bool has_wire = fused == nullptr || fused->spans_hosts();
    comm_->record().note_replica(true, has_wire && store_.types().wire == dtype::f32, 0);
    comm_->record().note_overlap();
    if (replicas_) {
      replicas_->count_calls_in(*comm_);
      watch_replicas();
    }
    comm_->check(site);
  }

  ~sharded_trainer() {
    if (step_.phase == step_phase::idle || std::uncaught_exceptions() > exceptions_at_start_ ||
        comm_->monitor().failed())
      return;
    comm_->warn("a fully sharded model was destroyed in the middle of step ", step_.finished + 1,
                ", whose micro-batches were never applied; the last of each step goes to `finish`, or with libtorch to "
                "`backward`");
  }

  device_comm<Device>& comm() const noexcept { return *comm_; }
  const std::vector<shard>& shards() const noexcept { return layout_.shards(); }
  tensor_view own_values() const noexcept { return view_of_slice(store_.values().part(0, layout_.trained_count())); }
  tensor_view own_gradients() const noexcept { return view_of_slice(store_.gradients()); }
  std::size_t memory_bytes() const noexcept { return store_.memory_bytes() + schedule_.memory_bytes(); }

  LOCKSTEP_DETAIL_COLD void assign(std::size_t parameter, const tensor_view& whole, stream_type stream,
                                   call_site site) {
    require_idle("assign");
    require_none_held("assign", &held_unit::holds);
    require_uncaptured(stream);
    described("assign", parameter);
    if (comm_->rank() == 0 && (!replicas_ || replicas_->rank() == 0)) require_assignable(parameter, whole);
    schedule_.drop_prefetched();
    store_.assign(layout_.parameters()[parameter], whole, stream, site);
    was_set_[parameter] = 1;
  }

  void discard_prefetched(stream_type stream) {
    require_idle("discard_prefetched");
    schedule_.drop_prefetched();
    schedule_.join(stream);
  }

  void gather(unit_use use, stream_type stream, call_site site) {
    const char* const name = use.is_backward ? "gather_for_backward" : "gather";
    held(name, use.unit);
    require_uncaptured(stream);
    if (use.is_backward && step_.phase != step_phase::open)
      comm_->refuse("`gather_for_backward` was called for ", title_of(use.unit), " before `begin`; call that first");
    schedule_.gather(use, step_.phase == step_phase::open, stream, site);
  }

  void release(std::size_t unit, stream_type stream) {
    const held_unit& state = held("release", unit);
    if (state.holds == state.backward_holds) {
      comm_->refuse("`release` was called for ", title_of(unit),
                    state.holds == 0 ? ", which is not held; call it once for each `gather`"
                                     : ", which was gathered for backward; end that with `reduce`");
    }
    schedule_.release(unit, stream);
  }

  void reduce(std::size_t unit, stream_type stream, call_site site) {
    if (held("reduce", unit).backward_holds == 0)
      comm_->refuse("`reduce` was called for ", title_of(unit), " without `gather_for_backward`; call that first");
    schedule_.reduce(unit, step_.is_audited, stream, site);
  }

  void begin(const weight_data& own, stream_type stream, call_site site) {
    comm_->monitor().throw_if_failed();
    if (step_.phase == step_phase::open)
      comm_->refuse("`begin` was called twice; end each micro-batch with `accumulate`, and the last with `finish`");
    require_valid(own, *comm_, Device::kind);
    require_uncaptured(stream);
    const bool is_first = step_.phase == step_phase::idle;
    if (is_first) step_.is_audited = audit_.is_due(step_.finished + 1);
    schedule_.join(stream);
    if (is_first && step_.finished == 0 && layout_.units().size() > 1) warn_of_zeros(stream, site);
    if (is_first && replica_check_) replica_check_->after(step_.finished, stream, site);
    totals_.pass_on_sigterm(stream);
    comm_->device().enqueue(stream, [&] {
      totals_.add_weight(own, is_first, 0);
      if (is_first && step_.is_audited) audit_.start();
    });
    step_.open(reduced_from::sums, own, site);
    counts_here_ = (Device::kind == memory_kind::host ? own.read() != 0 : !own.is_known_zero());
    timer().add_weight(own.amount);
  }

  void accumulate(stream_type stream) {
    require_pass_over("accumulate", &held_unit::backward_holds);
    schedule_.end_micro_batch(stream);
    step_.phase = step_phase::accumulating;
  }

  step_result finish(stream_type stream, call_site site) {
    // After `accumulate` there is nothing left to end, but the step.
    if (step_.phase != step_phase::accumulating) require_pass_over("finish", &held_unit::backward_holds);
    require_none_held("finish", &held_unit::holds);
    Device& device = comm_->device();
    timer().open(span_kind::reduction, &stream);
    schedule_.end_micro_batch(stream);
    schedule_.end_step(stream);
    device.enqueue(stream, [&] { totals_.share_weights_of_sums(site, step_.weight); });
    store_.take_mean(totals_.numbers(), stream, site);
    device.enqueue(stream, [&] {
      totals_.share_usage(site, used_here_, false, any_order);
      if (step_.is_audited) audit_.compare(&totals_.numbers()->own_weight, site);
    });
    std::fill(used_here_.begin(), used_here_.end(), 0);
    totals_.forget();
    step_.abandon();
    step_.finish(stream, false);
    audit_.conclude();
    const std::uint64_t timed = timer().end_step(&stream, timed_as_);
    if (step_.finished == 1)
      check_sampler_size(*comm_, comm_->size() * (replicas_ ? replicas_->size() : 1), "fully_sharded");
    if (is_spot_check(timed)) comm_->note_memory(memory_bytes());
    return this->result();
  }

  tensor_view value(std::size_t parameter) const {
    const described_parameter& about = described("value", parameter);
    void* const buffer = schedule_.units()[about.unit].weights;
    if (buffer == nullptr) {
      comm_->refuse("the value of '", about.name, "' was asked for while ", title_of(about.unit),
                    " is not held; ask between `gather` and `release`, or `gather_for_backward` and `reduce`");
    }
    return in_buffer(parameter, buffer).as_read_only();
  }

  tensor_view gradient(std::size_t parameter) {
    const described_parameter& about = described("gradient", parameter);
    if (about.is_frozen) comm_->refuse("parameter '", about.name, "' is frozen, and has no gradient");
    const held_unit& unit = schedule_.units()[about.unit];
    if (unit.backward_holds == 0) {
      comm_->refuse("the gradient of '", about.name, "' was asked for outside the backward pass of ",
                    title_of(about.unit),
                    "; ask between `gather_for_backward` and `reduce`, and give the optimizer `own_gradients`");
    }
    if (counts_here_) used_here_[parameter] = 1;
    return in_buffer(parameter, unit.gradients);
  }

  void clip_norm(double limit, stream_type stream, call_site site) {
    require_valid_limit(limit, *comm_);
    measure("clip_norm", limit, stream, site);
  }

  double norm(stream_type stream, call_site site) {
    if (!step_.has_result || !step_.has_norm) measure("norm", no_limit, stream, site);
    return totals_.read(stream).norm;
  }

  void require_idle(const char* name) const {
    comm_->monitor().throw_if_failed();
    if (step_.phase != step_phase::idle)
      comm_->refuse("`", name, "` was called in the middle of a step; call it after `finish`");
  }

  LOCKSTEP_DETAIL_COLD shard_listing list_shards() {
    shard_listing listing;
    listing.is_sharded = true;
    listing.after_load = [this] {
      std::fill(was_set_.begin(), was_set_.end(), 1);
      schedule_.gather_held_again(comm_->stream());
    };
    const int copy_of = replicas_ && replicas_->rank() != 0 ? replicas_->group().job_rank(0).value() : no_rank;
    const auto listed = [&](const shard& part) {
      const std::size_t index = part.parameter.index();
      return listed_shard{part,
                          layout_.described().parameters[index].name,
                          layout_.shaped(index, nullptr, store_.types().kept, Device::kind),
                          {},
                          copy_of};
    };
    for (const shard& part : shards()) listing.shards.push_back(listed(part));
    for (const parameter_layout& each : layout_.parameters()) {
      // A parameter without elements is in nobody's shards, and files must still have it.
      const bool stands_in = each.count == 0 && comm_->rank() == 0;
      if (each.own.size == 0 && !stands_in) continue;
      const tensor_view own = view_of_slice(store_.values().part(each.own.state_offset, each.own.size));
      listing.tensors.push_back(listed(each.own));
      listing.tensors.back().own = [own] { return own; };
      if (stands_in && !layout_.described().parameters[each.own.parameter.index()].is_frozen)
        listing.shards.push_back(listed(each.own));
    }
    return listing;
  }

 private:
  using step_answers<Device>::step_;

  step_totals<Device>& totals() noexcept override { return totals_; }
  step_timer& timer() const noexcept { return comm_->record().timer(); }

  static tensor_view view_of_slice(const slice& own) noexcept { return {own.data, own.count, own.type, Device::kind}; }

  static shard_types on_wire(shard_types types) noexcept {
    types.wire = wire_type_for(types.kept, types.wire, Device::kind);
    return types;
  }

  /// Checks that all ranks agree. Gives null for a group of one.
  LOCKSTEP_DETAIL_COLD shared_comm agreed_replicas(shared_comm replicas, shard_types types, call_site site) const {
    if (types.kept != dtype::f32 && types.kept != dtype::f64) {
      comm_->refuse("the shards' `type` is ", name_of(types.kept),
                    "; choose fp32 or fp64, and set compute_type for half precision");
    }
    if (!is_floating(types.computed) || size_of(types.computed) > size_of(types.kept))
      comm_->refuse("compute_type is ", name_of(types.computed),
                    "; choose a floating dtype that is no wider than `type`");
    if (types.wire != dtype::f32 && types.wire != dtype::bf16)
      comm_->refuse("wire_type is ", name_of(types.wire),
                    ", which cannot carry a sharded model's sums; choose fp32 or bf16");
    const std::string lines =
        layout_.describe(types.kept) + concat("type ", name_of(types.kept), '\0', "compute_type ",
                                              name_of(types.computed), '\0', "wire_type ", name_of(types.wire), '\0');
    comm_->device().wait();  // Another model's calls may still be queued, and are numbered first.
    require_agreement(comm_->group(), lines, {}, site);
    if (!replicas) return nullptr;
    replicas->device().wait();
    require_grid(*comm_, *replicas, "shard", site);
    require_agreement(replicas->group(), lines, {}, site);
    return replicas->size() > 1 ? std::move(replicas) : nullptr;
  }

  LOCKSTEP_DETAIL_COLD void watch_replicas() {
    parameters own;
    for (const shard& part : shards()) {
      own.add(layout_.described().parameters[part.parameter.index()].name,
              own_values().subview(part.state_offset, part.size),
              own_gradients().subview(part.state_offset, part.size));
    }
    replica_check_.emplace(*replicas_, shards_as_model_.emplace(std::move(own), *replicas_), on_drift::warn,
                           "fill `own_values` from a seed that does not depend on the rank, or use `assign`");
  }

  /// Biases start as zeros, but a matrix that does was most likely forgotten. It waits for the device.
  LOCKSTEP_DETAIL_COLD void warn_of_zeros(stream_type stream, call_site site) {
    const std::vector<double> squares = store_.squares_of(layout_.parameters(), stream, site);
    const bool are_all_zero = std::all_of(squares.begin(), squares.end(), [](double each) { return each == 0; });
    for (std::size_t index = 0; comm_->rank() == 0 && index < squares.size(); ++index) {
      const described_parameter& about = layout_.described().parameters[index];
      if (squares[index] != 0 || was_set_[index] != 0 || layout_.parameters()[index].count == 0) continue;
      if (about.shape.size() < 2 && !are_all_zero) continue;
      return comm_->warn("parameter '", about.name, "' is still zero in the first step",
                         are_all_zero ? ", as all others are" : "",
                         "; `assign` it, zeros too if they are meant, or load it, or write it in `own_values`");
    }
  }

  std::string title_of(std::size_t unit) const { return concat("unit '", layout_.described().units[unit], "'"); }

  const held_unit& held(const char* name, std::size_t unit) const {
    comm_->monitor().throw_if_failed();
    const std::size_t units = layout_.units().size();
    if (unit >= units) comm_->refuse("`", name, "` got unit ", unit, " of ", units, "; use a unit from `add_unit`");
    return schedule_.units()[unit];
  }

  const described_parameter& described(const char* name, std::size_t parameter) const {
    const std::size_t slots = layout_.parameters().size();
    if (parameter >= slots)
      comm_->refuse("`", name, "` got slot ", parameter, " of ", slots, "; use a slot from `add`");
    return layout_.described().parameters[parameter];
  }

  tensor_view in_buffer(std::size_t parameter, void* buffer) const {
    const dtype type = store_.types().computed;
    void* const data = buffer == nullptr ? nullptr : slice{buffer, 0, type}.at(layout_.parameters()[parameter].start);
    return layout_.shaped(parameter, data, type, Device::kind);
  }

  void require_uncaptured(stream_type stream) const {
    if (comm_->device().capturing(stream))
      comm_->refuse(
          "a CUDA graph cannot capture a fully sharded model, whose buffers change; capture each unit's compute");
  }

  void require_none_held(const char* name, std::size_t held_unit::* holds) const {
    for (std::size_t unit = 0; unit < schedule_.units().size(); ++unit) {
      const held_unit& state = schedule_.units()[unit];
      if (state.*holds == 0) continue;
      comm_->refuse("`", name, "` was called while ", title_of(unit), " is held; call `",
                    state.backward_holds != 0 ? "reduce" : "release", "` for it first");
    }
  }

  void require_pass_over(const char* name, std::size_t held_unit::* holds) const {
    comm_->monitor().throw_if_failed();
    if (step_.phase != step_phase::open)
      comm_->refuse("`", name, "` was called without `begin`; call that before backward");
    require_none_held(name, holds);
  }

  LOCKSTEP_DETAIL_COLD void require_assignable(std::size_t parameter, const tensor_view& whole) const {
    const tensor_view wanted = layout_.shaped(parameter, nullptr, store_.types().kept, Device::kind);
    bool fits = whole.size() == wanted.size() && is_floating(whole.type()) && is_row_major(whole);
    if (whole.dimensions() > 1) fits = fits && whole.dimensions() == wanted.dimensions();
    for (std::size_t axis = 0; fits && whole.dimensions() > 1 && axis < whole.dimensions(); ++axis)
      fits = whole.extent(axis) == wanted.extent(axis);
    if (!fits) {
      comm_->refuse("`assign` got ", describe(whole), " for parameter '",
                    layout_.described().parameters[parameter].name, "', which is ", describe(wanted),
                    "; pass floating elements of that shape, row-major or flat");
    }
    comm_->arguments().require_usable("assign", whole, false);
    if (whole.size() == 0 || whole.memory() == memory_kind::host) return;
    if (const std::string where = comm_->misplacement(whole.data()); !where.empty())
      comm_->refuse("the tensor for `assign` is ", where);
  }

  void measure(const char* name, double limit, stream_type stream, call_site site) {
    require_idle(name);
    if (!step_.has_result) comm_->refuse("`", name, "` works on a step's result; call it after `finish`");
    comm_->device().enqueue(stream, [&] {
      clip_gradients<Device>(*comm_, only(store_.gradients()), true, nullptr, totals_.numbers(), limit, site);
    });
    totals_.forget();
    step_.has_norm = true;
  }

  shared_comm comm_;
  model_layout layout_;
  shared_comm replicas_;
  shard_store<Device> store_;
  step_totals<Device> totals_;
  input_audit<Device> audit_;
  unit_schedule<Device> schedule_;
  std::optional<bound_model> shards_as_model_;
  std::optional<replica_check<Device>> replica_check_;
  dealt_memory dealt_;
  std::vector<std::uint8_t> used_here_;  ///< In this step, by a micro-batch that counts.
  std::vector<std::uint8_t> was_set_;    ///< By `assign` or a load.
  bool counts_here_ = false;             ///< Whether this micro-batch may have a weight above 0.
  std::size_t timed_as_ = timer().number_model();
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace lockstep::detail
