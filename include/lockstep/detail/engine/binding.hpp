// One binding of a model: its plan and reducer, and what works on whole gradients and weights.
#pragma once

#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "lockstep/detail/engine/agreement.hpp"
#include "lockstep/detail/engine/options.hpp"
#include "lockstep/detail/engine/reducer.hpp"
#include "lockstep/detail/engine/replica_check.hpp"

namespace lockstep {

/// Elements [offset, offset + size) of a parameter, in memory order, that this rank updates. Their
/// optimizer state goes at `state_offset` in arrays of `shard_size()` elements.
struct shard {
  slot parameter;
  std::size_t offset = 0;
  std::size_t size = 0;
  std::size_t state_offset = 0;
};

namespace detail {

struct clip_program {
  step_numbers* numbers;
  double limit;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    numbers->norm = sqrt(numbers->squares);
    // An overflow is left as it is, for the loss scaler to see.
    const bool clips = is_finite(numbers->squares) && numbers->norm + 1e-6 > limit;
    numbers->factor = clips ? limit / (numbers->norm + 1e-6) : 1;
  }
};

struct note_overflow_program {
  step_numbers* numbers;
  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const { numbers->non_finite = is_finite(numbers->squares) ? 0 : 1; }
};

template <class Transport>
class replica {
 public:
  using device_type = typename Transport::device_type;
  using stream_type = typename device_type::stream_type;

  /// Collective. Checks that the ranks agree, and copies rank 0's weights and buffers.
  replica(const communicator<Transport>& world, parameters list, const data_parallel_options& options,
          stream_type stream, call_site site)
      : link_(channel_of(world)),
        model_(std::move(list), world.rank(), device_type::kind),
        plan_(agreed_plan(world, options, site)),
        is_sharded_(options.shard_optimizer && link_.size() > 1),
        // Reproducible mode keeps whole gradients, so that the norm adds them in one order.
        scatters_(is_sharded_ && options.leaves == 0),
        buffer_plan_(plan_buckets(model_.buffers(), reverse_order(model_.buffers().size()),
                                  bucket_bytes_for(options, device_type::kind))),
        reducer_(link_, model_, plan_, {options.wire_type, scatters_, options.leaves}),
        check_(link_, model_, options.replica_check) {
    deal_shards();
    if (link_.size() == 1) return;
    model_.current_values(tensors_);
    for_each_bucket(plan_, stream,
                    [&](std::size_t) { reducer_.exchange().broadcast({purpose::set_up, site}, slices_); });
    synchronize_buffers(buffer_mode::copy, stream, site);
  }

  const bound_model& model() const noexcept { return model_; }
  const bucket_plan& plan() const noexcept { return plan_; }
  detail::reducer<Transport>& reducer() noexcept { return reducer_; }
  const std::vector<shard>& shards() const noexcept { return shards_; }
  bool is_sharded() const noexcept { return is_sharded_; }

  /// Before a step. It goes by finished steps, so a call that is refused leaves the ranks in step.
  void check_weights(stream_type stream, call_site site) {
    const std::uint64_t finished = reducer_.finished_steps();
    if (std::exchange(checked_after_, finished) != finished) check_.step(stream, site);
  }

  void step_replayed(stream_type stream, call_site site) {
    reducer_.tally().forget();
    looked_after_ = reducer_.finished_steps();  // The graph has looked, and may since have cleared the gradients.
    check_.step(stream, site);
  }

  void gather_weights(stream_type stream, call_site site) {
    if (!is_sharded_) return;
    model_.current_values(tensors_);
    for_each_bucket(plan_, stream, [&](std::size_t index) {
      reducer_.exchange().gather_shards({purpose::sharded_weights, site, index}, slices_);
    });
  }

  void synchronize_buffers(buffer_mode mode, stream_type stream, call_site site) {
    if (link_.size() == 1) return;
    model_.current_buffers(tensors_);
    for_each_bucket(buffer_plan_, stream, [&](std::size_t index) {
      const call_context context{purpose::buffers, site};
      const dtype type = buffer_plan_[index].type;
      if (mode == buffer_mode::copy || !is_floating(type)) return reducer_.exchange().broadcast(context, slices_);
      step_numbers* const numbers = reducer_.tally().numbers();
      const double share = 1.0 / link_.size();
      link_.device().store(&numbers->factor, &share, sizeof share);
      reducer_.exchange().all_reduce(context, slices_, arithmetic_type(type), &numbers->factor, nullptr);
    });
  }

  /// Measures the global norm, and scales the gradients down if it is above `limit`.
  void clip(double limit, stream_type stream, call_site site) {
    find_results(stream);
    device_type& device = link_.device();
    step_numbers* const numbers = reducer_.tally().numbers();
    device.enqueue(stream, [&] {
      device.sum_of_squares(slices_, &numbers->squares);
      if (scatters_)
        link_.all_reduce({purpose::gradient_norm, site}, {&numbers->squares, 1, dtype::f64}, reduce_op::sum);
      device.run(clip_program{numbers, limit});
      device.scale(slices_, &numbers->factor);
    });
    reducer_.tally().forget();
  }

  const std::uint32_t* overflow_flag(stream_type stream) {
    step_numbers* const numbers = reducer_.tally().numbers();
    const std::uint64_t finished = reducer_.finished_steps();
    if (!reducer_.looked_for_overflow() && std::exchange(looked_after_, finished) != finished) {
      find_results(stream);
      link_.device().enqueue(stream, [&] {
        link_.device().sum_of_squares(slices_, &numbers->squares);
        link_.device().run(note_overflow_program{numbers});
      });
      reducer_.tally().forget();
    }
    return &numbers->non_finite;
  }

 private:
  bucket_plan agreed_plan(const communicator<Transport>& world, const data_parallel_options& options,
                          call_site site) const {
    require_valid(options, world.rank(), world.size());
    require_same_layout(model_);
    const std::vector<std::size_t> order = ready_order(options, model_.size(), world.rank());
    if (world.size() > 1) require_agreement(world, describe_model(model_) + describe_options(options, order), site);
    return plan_buckets(model_.trained(), order, bucket_bytes_for(options, device_type::kind));
  }

  void deal_shards() {
    std::size_t state_offset = 0;
    const auto own = [&](std::size_t parameter, std::size_t offset, std::size_t size) {
      shards_.push_back({slot(parameter), offset, size, state_offset});
      state_offset += size;
    };
    if (!is_sharded_) {
      for (std::size_t index = 0; index < model_.size(); ++index) own(index, 0, model_.trained()[index].count);
      return;
    }
    for (const bucket& each : plan_) {
      const std::size_t stride = shard_stride(each.count, link_.size());
      const std::size_t begin = stride * static_cast<std::size_t>(link_.rank());
      std::size_t place = 0;
      for (const bucket_piece& piece : each.pieces) {
        const std::size_t first = std::max(begin, place);
        const std::size_t last = std::min(begin + stride, place + piece.count);
        if (first < last) own(piece.tensor, piece.offset + first - place, last - first);
        place += piece.count;
      }
    }
  }

  /// Runs `work(index)` in one task, with `slices_` set to each bucket's part of `tensors_`.
  template <class Work>
  void for_each_bucket(const bucket_plan& plan, stream_type stream, const Work& work) {
    if (plan.empty()) return;
    link_.device().enqueue(stream, [&] {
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
      const bool counts = gradient.data != nullptr && (reducer_.was_used_here(index) ||
                                                       (link_.size() > 1 && reducer_.tally().was_used(index, stream)));
      slices_.push_back(counts ? gradient.part(offset, size) : slice{nullptr, size, gradient.type});
    };
    if (scatters_) {
      for (const shard& own : shards_) add(own.parameter.index(), own.offset, own.size);
    } else {
      for (std::size_t index = 0; index < model_.size(); ++index) add(index, 0, model_.trained()[index].count);
    }
  }

  channel<Transport>& link_;
  bound_model model_;
  bucket_plan plan_;
  bool is_sharded_;
  bool scatters_;
  bucket_plan buffer_plan_;
  detail::reducer<Transport> reducer_;
  replica_check<Transport> check_;
  std::uint64_t checked_after_ = 0;  // the step whose weights were last counted by the check
  std::uint64_t looked_after_ = 0;   // the step whose gradients a single rank last searched for an overflow
  std::vector<shard> shards_;
  std::vector<slice> tensors_;
  std::vector<slice> slices_;
};

}  // namespace detail
}  // namespace lockstep
