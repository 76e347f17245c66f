// All that a `data_parallel` does, once for each device. data_parallel.hpp gives the contract of each call.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/detail/engine/binding.hpp"
#include "lockstep/detail/engine/step_answers.hpp"
#include "lockstep/detail/engine/zero_probe.hpp"

namespace lockstep::detail {

template <class Device>
class trainer final : public step_answers<Device> {
 public:
  using stream_type = typename Device::stream_type;

  /// It has no model until `bind`.
  explicit trainer(std::shared_ptr<device_comm<Device>> comm)
      : step_answers<Device>(*comm), comm_(std::move(comm)), audit_(*comm_, comm_->samplers()) {}

  ~trainer() {
    if (!bound_ || std::uncaught_exceptions() > exceptions_at_start_ || comm_->monitor().failed()) return;
    try {
      conclude();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the monitor has the cause, and ends the job.
    }
  }

  device_comm<Device>& comm() const noexcept { return *comm_; }
  const data_parallel_options& options() const noexcept { return options_; }
  binding<Device>& bound() const noexcept { return *bound_; }
  detail::reducer<Device>& reducer() const noexcept { return bound_->reducer(); }
  step<stream_type>& current() noexcept { return step_; }
  /// How often it has been bound. A captured step is good for one binding.
  std::uint64_t bindings() const noexcept { return bindings_; }

  LOCKSTEP_DETAIL_COLD void bind(parameters list, data_parallel_options chosen, stream_type stream, call_site site,
                                 starting_weights weights = starting_weights::copied) {
    if (bound_) reducer().require_idle("rebind");
    bound_ = std::make_unique<binding<Device>>(comm(), step_, audit_, std::move(list), chosen, weights, stream, site);
    options_ = std::move(chosen);
    audit_.set_enabled(options_.replica_check != on_drift::ignore);
    ++bindings_;
    step_.has_result = false;
    const bound_model& model = bound_->model();
    if (comm_->size() > 1) probe_.bind(comm(), model, stream);
    const bool has_wire = comm_->transport().fused() == nullptr || comm_->transport().fused()->spans_hosts();
    const bool may_narrow = options_.leaves == 0 && options_.wire_type.value_or(dtype::f32) == dtype::f32 && has_wire &&
                            model.size() != 0 && model.trained()[0].type == dtype::f32;
    comm_->record().note_replica(options_.shard_optimizer, may_narrow, probe_.longest_name());
    comm_->check(site);
  }

  LOCKSTEP_DETAIL_COLD void resize(parameters list, stream_type stream, call_site site) {
    reducer().require_idle("resize");
    if (options_.shard_optimizer) {
      comm_->refuse(
          "`resize` would move the shards, and not the optimizer's state with them; turn shard_optimizer off, or keep "
          "the rows that grow in a sharded_table");
    }
    bind(std::move(list), options_, stream, site, starting_weights::checked);
  }

  step_result synchronize(const weight_data& own, stream_type stream, call_site site) {
    bound_->check_weights(stream, site);
    bound_->drop_stale_state(stream);
    timer().add_weight(own.amount);
    timer().open(span_kind::reduction, &stream);
    reducer().synchronize(own, stream, site);
    return end_step(stream);
  }

  void begin(const weight_data& own, stream_type stream, call_site site) {
    bound_->check_weights(stream, site);
    bound_->drop_stale_state(stream);
    if (!std::exchange(has_overlapped_, true)) comm_->record().note_overlap();
    timer().add_weight(own.amount);
    reducer().begin(own, stream, site);
  }

  step_result finish(stream_type stream, call_site site) {
    if (bound_->tree() != nullptr) bound_->check_weights(stream, site);
    timer().open(span_kind::reduction, &stream);
    reducer().finish(stream, site);
    return end_step(stream);
  }

  void accumulate(const weight_data& own, stream_type stream) {
    reducer().accumulate(own, stream);
    timer().add_weight(own.amount);
  }

  const std::vector<leaf>& leaves(std::size_t global_batch_size) {
    const leaf_tree<Device>* const tree = bound_->tree();
    if (tree == nullptr) comm_->refuse("`leaves` needs reproducible mode; set data_parallel_options::leaves");
    leaves_.clear();
    for (std::size_t index = tree->first_leaf(); index < tree->end_leaf(); ++index) {
      leaves_.push_back({index, share_begin(global_batch_size, index, options_.leaves),
                         share_begin(global_batch_size, index + 1, options_.leaves)});
    }
    return leaves_;
  }

  void add_leaf(std::size_t index, const weight_data& own, stream_type stream) {
    reducer().add_leaf(index, own, stream);
    timer().add_weight(own.amount);
  }

  /// The norm is also that of the other `stages` of a pipeline.
  void clip_norm(double limit, stream_type stream, call_site site, device_comm<Device>* stages = nullptr) {
    require_valid_limit(limit, *comm_);
    measure("clip_norm", limit, stages, stream, site);
  }

  double norm(stream_type stream, call_site site, device_comm<Device>* stages = nullptr) {
    if (!step_.has_result || !step_.has_norm) measure("norm", no_limit, stages, stream, site);
    return bound_->totals().read(stream).norm;
  }

  /// What a checkpoint needs to know of the optimizer's shards.
  LOCKSTEP_DETAIL_COLD shard_listing list_shards() const {
    const bound_model& model = bound_->model();
    shard_listing listing;
    listing.is_sharded = bound_->is_sharded();
    for (const shard& part : bound_->shards())
      listing.shards.push_back({part, model.entry(part.parameter.index()).name, model.value(part.parameter.index())});
    return listing;
  }

  /// A graph's replay runs no host code, so whoever launches one calls this after it, on every rank.
  step_result end_replayed_step(stream_type stream, call_site site) {
    step_.finish(stream, false);
    step_.reads_gradients = true;
    bound_->totals().forget();
    if (audit_.is_due(step_.finished)) comm_->device().enqueue(stream, [&] { audit_.compare(nullptr, site); });
    audit_.conclude();
    bound_->check_weights(stream, site);
    comm_->record().note_replay();
    if (is_spot_check(timer().end_step(&stream, timed_as_))) comm_->note_memory(bound_->memory_bytes());
    return result();
  }

  void require_result(const char* name) const {
    reducer().require_idle(name);
    if (!step_.has_result)
      comm_->refuse("`", name, "` works on a step's result; call it after `synchronize` or `finish`");
  }

  const std::uint32_t* overflow_flag(std::uint64_t number) override {
    require_latest(number);
    step_.wants_overflow = true;
    step_.has_unread_drop = false;
    if (!std::exchange(step_.reads_gradients, true)) {
      comm_->warn("`finite` was first asked in step ", number,
                  ", so this once a single rank answers from the gradients as they are "
                  "now, and not as the step left them; ask in the first step too");
      bound_->look_for_overflow_late(step_.stream);
    }
    return &bound_->totals().numbers()->non_finite;
  }

 private:
  using step_answers<Device>::step_;
  using step_answers<Device>::require_latest;
  using step_answers<Device>::result;

  step_totals<Device>& totals() noexcept override { return bound_->totals(); }
  step_timer& timer() const noexcept { return comm_->record().timer(); }

  /// A GPU runs behind the host, so the last steps' findings would otherwise be lost.
  LOCKSTEP_DETAIL_COLD void conclude() {
    if (step_.phase == step_phase::open) {
      comm_->warn("a data_parallel was destroyed between `begin` and `finish`, so its last step has no result");
    } else if constexpr (Device::kind != memory_kind::host) {
      if (!comm_->device().capturing(comm_->device().queue())) bound_->conclude(comm_->device().queue());
    }
  }

  step_result end_step(stream_type stream) {
    if (step_.was_captured) return result();
    audit_.conclude();
    if (const std::uint64_t timed = timer().end_step(&stream, timed_as_); timed != 0 && is_spot_check(timed)) {
      if (timed == 1) check_sampler_size(*comm_, comm_->size(), "data_parallel");
      comm_->note_memory(bound_->memory_bytes());
      if (comm_->size() > 1) probe_.look(timed, stream);
    }
    if (probe_.is_awaited()) probe_.collect();
    return result();
  }

  void measure(const char* name, double limit, device_comm<Device>* stages, stream_type stream, call_site site) {
    require_result(name);
    bound_->clip(limit, stages, stream, site);
    step_.has_norm = true;
  }

  std::shared_ptr<device_comm<Device>> comm_;
  input_audit<Device> audit_;
  data_parallel_options options_;
  std::unique_ptr<binding<Device>> bound_;
  zero_probe<Device> probe_;
  std::size_t timed_as_ = timer().number_model();
  std::uint64_t bindings_ = 0;
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool has_overlapped_ = false;
  std::vector<leaf> leaves_;
};

}  // namespace lockstep::detail
