// One binding of a model: its plan and reducer, and what works on whole gradients and weights.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "lockstep/detail/engine/agreement.hpp"
#include "lockstep/detail/engine/clipping.hpp"
#include "lockstep/detail/engine/int8_reduction.hpp"
#include "lockstep/detail/engine/options.hpp"
#include "lockstep/detail/engine/reducer.hpp"
#include "lockstep/detail/engine/replica_check.hpp"
#include "lockstep/detail/engine/wave_reduction.hpp"

namespace lockstep::detail {

/// Whether set-up gives every rank the first one's weights and buffers, or finds that it has them already.
enum class starting_weights : std::uint8_t { copied, checked };

template <class Device>
class binding {
 public:
  using stream_type = typename Device::stream_type;

  /// Collective. Checks that the ranks agree. It borrows `current` and `audit`.
  LOCKSTEP_DETAIL_COLD binding(device_comm<Device>& comm, step<stream_type>& current, input_audit<Device>& audit,
                               parameters list, const data_parallel_options& options, starting_weights weights,
                               stream_type stream, call_site site)
      : comm_(comm),
        step_(current),
        steps_before_(current.finished),
        model_(std::move(list), comm),
        plan_(agreed_plan(options, site)),
        buffer_plan_(plan_buckets(model_.buffers(), reverse_order(model_.buffers().size()),
                                  bucket_bytes_for(options, Device::kind))),
        is_sharded_(options.shard_optimizer && comm.size() > 1),
        shard_map_(comm.rank(), comm.size()),
        shards_(is_sharded_ ? shard_map_.own_shards(plan_) : whole_parameters()),
        exchange_(comm, shard_map_),
        totals_(comm, model_.size(), std::max<std::size_t>(options.leaves, 1)),
        reduction_(choose_reduction(options, site)),
        reducer_(comm, model_, plan_, current, totals_, audit, *reduction_, tree_),
        check_(
            comm, model_, options.replica_check,
            is_sharded_ ? "call `gather_weights` after each update" : "call `rebind` after changing weights by hand"),
        buffer_overlaps_(model_.buffers().size()) {
    if (comm.size() == 1) return;
    if (weights == starting_weights::copied) {
      model_.current_values(tensors_);
      for_each_bucket(plan_, stream, [&](std::size_t) { exchange_.broadcast({purpose::set_up, site}, slices_); });
    } else {
      check_.after_resize(stream, site);
    }
    if (!reduction_->uses_exchange()) {
      comm.device().wait();
      exchange_.release();  // That reduction has wire buffers of its own.
    }
    if (weights == starting_weights::copied) synchronize_buffers(buffer_mode::copy, stream, site);
  }

  const bound_model& model() const noexcept { return model_; }
  detail::reducer<Device>& reducer() noexcept { return reducer_; }
  step_totals<Device>& totals() noexcept { return totals_; }
  /// Null unless in reproducible mode.
  const leaf_tree<Device>* tree() const noexcept { return tree_; }
  bool is_sharded() const noexcept { return is_sharded_; }
  const std::vector<shard>& shards() const noexcept { return shards_; }

  /// What the library holds on the device for this model.
  std::size_t memory_bytes() const noexcept {
    return exchange_.memory_bytes() + reduction_->memory_bytes() + reducer_.memory_bytes();
  }

  /// It goes by finished steps, so a call that is refused leaves the ranks in step.
  void check_weights(stream_type stream, call_site site) { check_.after(step_.finished - steps_before_, stream, site); }

  /// Before a step, and before a replay. A graph must not do this each time, so a capture leaves it to the replay.
  void drop_stale_state(stream_type stream) {
    if (step_.phase == step_phase::open || !reduction_->carries_stale_state() || comm_.device().capturing(stream))
      return;
    comm_.device().enqueue(stream, [&] { reduction_->drop_carried_state(); });
  }

  /// Waits for the device, and says what it has found in steps whose results nobody read.
  LOCKSTEP_DETAIL_COLD void conclude(stream_type stream) {
    totals_.read(stream);
    check_.conclude();
  }

  void gather_weights(stream_type stream, call_site site) {
    if (!is_sharded_) return;
    const axis_order order = model_.writable_values(tensors_);
    for_each_bucket(plan_, stream, [&](std::size_t index) {
      exchange_.gather_shards({purpose::sharded_weights, site, index, order}, slices_);
    });
  }

  void synchronize_buffers(buffer_mode mode, stream_type stream, call_site site) {
    if (comm_.size() == 1) return;
    const call_context context{purpose::buffers, site, 0, model_.current_buffers(tensors_)};
    // A module under two names has its buffers listed twice, and those cannot be averaged where they lie.
    const bool overlap = buffer_overlaps_.find([&](std::size_t index) { return tensors_[index]; }).has_value();
    for_each_bucket(buffer_plan_, stream, [&](std::size_t index) {
      const dtype type = buffer_plan_[index].type;
      if (mode == buffer_mode::copy || !is_floating(type)) return exchange_.broadcast(context, slices_);
      step_numbers* const numbers = totals_.numbers();
      const double share = 1.0 / comm_.size();
      comm_.device().store(&numbers->factor, &share, sizeof share);
      if (overlap) return exchange_.all_reduce_copy(context, slices_, arithmetic_type(type), &numbers->factor);
      exchange_.all_reduce(context, slices_, arithmetic_type(type), &numbers->factor, nullptr);
    });
  }

  /// Measures the norm over this group and any other `stages`, and scales the gradients down if it is above `limit`.
  void clip(double limit, device_comm<Device>* stages, stream_type stream, call_site site) {
    find_results(stream);
    comm_.device().enqueue(stream, [&] {
      clip_gradients(comm_, slices_, reduction_->scatters(), stages, totals_.numbers(), limit, site);
    });
    totals_.forget();
  }

  /// For a step that did not read its gradients, and whose scale is therefore 1.
  LOCKSTEP_DETAIL_COLD void look_for_overflow_late(stream_type stream) {
    find_results(stream);
    step_numbers* const numbers = totals_.numbers();
    comm_.device().enqueue(stream, [&] { comm_.device().scale(slices_, &numbers->scale, &numbers->non_finite); });
    totals_.forget();
  }

 private:
  LOCKSTEP_DETAIL_COLD bucket_plan agreed_plan(const data_parallel_options& options, call_site site) const {
    group& members = comm_.group();
    require_valid(options, members.job_rank(), members.size());
    const std::vector<std::size_t> order = ready_order(options, model_.size(), members.job_rank());
    const std::string lost = describe_lost_gradients(model_);
    if (members.size() > 1) {
      comm_.device().wait();  // Another model's buckets may still be queued, and are numbered first.
      require_agreement(members, describe_model(model_) + describe_options(options, order), lost, site);
    } else if (!lost.empty()) {
      comm_.warn(lost);
    }
    // Shards follow the plan, and programs may have stored their state by it.
    const bool is_fixed = options.shard_optimizer || options.leaves != 0;
    std::size_t most_pieces = max_bucket_pieces;
    if constexpr (Device::kind != memory_kind::host) {
      if (!is_fixed) most_pieces = Device::slices_per_launch;  // One launch then packs a bucket.
    }
    return plan_buckets(model_.trained(), order, bucket_bytes_for(options, Device::kind), most_pieces,
                        !is_fixed && Device::kind == memory_kind::host);
  }

  std::vector<shard> whole_parameters() const {
    std::vector<shard> shards(model_.size());
    for (std::size_t index = 0, state_offset = 0; index < shards.size(); state_offset += shards[index++].size) {
      shards[index] = {slot(index), 0, model_.trained()[index].count, state_offset};
    }
    return shards;
  }

  /// Reproducible mode keeps whole gradients even with a sharded optimizer, so that the norm adds them in one order.
  LOCKSTEP_DETAIL_COLD std::unique_ptr<bucket_reduction> choose_reduction(const data_parallel_options& options,
                                                                          call_site site) {
    if (options.leaves != 0) {
      auto tree = std::make_unique<leaf_tree<Device>>(comm_, plan_, shard_map_, options.leaves, totals_.numbers());
      tree_ = tree.get();
      return tree;
    }
    if (comm_.size() == 1) return std::make_unique<local_reduction<Device>>(comm_.device(), totals_.numbers());
    if (options.wire_type == dtype::i8) {
      if (const std::optional<host_map> hosts = find_wire(comm_, site)) {
        return std::make_unique<int8_reduction<Device>>(comm_, exchange_, plan_, *hosts,
                                                        is_sharded_ ? &shard_map_ : nullptr, totals_.numbers());
      }
    }
    if constexpr (Device::kind != memory_kind::host) {
      if (!is_sharded_ && !plan_.empty())
        return std::make_unique<wave_reduction<Device>>(comm_, model_, plan_, totals_, options.wire_type, site);
    }
    return std::make_unique<collective_reduction<Device>>(exchange_, plan_, options.wire_type, is_sharded_,
                                                          totals_.numbers());
  }

  /// Runs `work(index)` in one task, with `slices_` set to each bucket's part of `tensors_`.
  template <class Work>
  void for_each_bucket(const bucket_plan& plan, stream_type stream, const Work& work) {
    if (plan.empty()) return;
    comm_.device().enqueue(stream, [&] {
      for (std::size_t index = 0; index < plan.size(); ++index) {
        slices_of(plan[index], tensors_, slices_);
        work(index);
      }
    });
  }

  /// Sets `slices_` to the gradients that hold this rank's part of the last step's result.
  void find_results(stream_type stream) {
    slices_.clear();
    const auto add = [&](std::size_t index, std::size_t offset, std::size_t size) {
      // A gradient that nobody used may hold anything. It keeps its place, so all ranks add in one order.
      const slice gradient = model_.gradient(index);
      // A single rank need not ask its device, which a capture would refuse.
      const bool counts = gradient.data != nullptr &&
                          (reducer_.was_used_here(index) || (comm_.size() > 1 && totals_.was_used(index, stream)));
      slices_.push_back(counts ? gradient.part(offset, size) : slice{nullptr, size, gradient.type});
    };
    if (reduction_->scatters()) {
      for (const shard& own : shards_) add(own.parameter.index(), own.offset, own.size);
    } else {
      for (std::size_t index = 0; index < model_.size(); ++index) add(index, 0, model_.trained()[index].count);
    }
  }

  device_comm<Device>& comm_;
  step<stream_type>& step_;
  std::uint64_t steps_before_;
  bound_model model_;
  bucket_plan plan_;
  bucket_plan buffer_plan_;
  bool is_sharded_;
  shard_map shard_map_;
  std::vector<shard> shards_;
  bucket_exchange<Device> exchange_;
  step_totals<Device> totals_;
  leaf_tree<Device>* tree_ = nullptr;
  std::unique_ptr<bucket_reduction> reduction_;
  detail::reducer<Device> reducer_;
  replica_check<Device> check_;
  overlap_finder buffer_overlaps_;
  std::vector<slice> tensors_;
  std::vector<slice> slices_;
};

}  // namespace lockstep::detail
