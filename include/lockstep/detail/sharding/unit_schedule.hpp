// Holds the units in use, and queues their gathers and reductions so that they run while another unit computes.
#pragma once

#include <array>
#include <cstddef>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "lockstep/detail/base/task.hpp"
#include "lockstep/detail/engine/input_audit.hpp"
#include "lockstep/detail/sharding/buffer_pool.hpp"
#include "lockstep/detail/sharding/fetch_order.hpp"
#include "lockstep/detail/sharding/shard_store.hpp"
#include "lockstep/detail/sharding/stale_probe.hpp"

namespace lockstep::detail {

struct held_unit {
  std::size_t holds = 0;           ///< Gathers of either kind that have not been ended,
  std::size_t backward_holds = 0;  ///< and those of them that `reduce` must end.
  void* weights = nullptr;
  void* gradients = nullptr;
  bool was_reduced = false;  ///< In this step.
};

/// The program waits for the whole queue when it takes a unit, and only then are the next gather and the last unit's
/// reduction queued. So both overlap this unit's compute, and two buffers of each kind are enough.
///
/// Its operations are called outside tasks, and do not check their order.
template <class Device>
class unit_schedule {
 public:
  using stream_type = typename Device::stream_type;

  /// It borrows all of these.
  LOCKSTEP_DETAIL_COLD unit_schedule(device_comm<Device>& comm, const model_layout& layout, shard_store<Device>& store,
                                     step_numbers* numbers, input_audit<Device>& audit, stream_type stream)
      : comm_(comm),
        device_(comm.device()),
        layout_(layout),
        store_(store),
        numbers_(numbers),
        audit_(audit),
        first_unit_(comm.group().log().add_units(comm.monitor().keep_names(layout.described().units))),
        units_(layout.units().size()),
        order_(units_.size()),
        probe_(device_, stream),
        weight_pool_(device_, false),
        gradient_pool_(device_, true) {}

  unit_schedule(const unit_schedule&) = delete;
  unit_schedule& operator=(const unit_schedule&) = delete;

  /// Queued tasks point at this object.
  ~unit_schedule() {
    if constexpr (Device::kind == memory_kind::host) {
      if (queued_ == 0) return;
      if (std::uncaught_exceptions() > exceptions_at_start_) {
        // The running one may wait for a slow peer, and an exception must not wait with it.
        if (device_.drop_waiting()) comm_.monitor().halt(error(error_kind::rank_lost, "left a pass with an exception"));
        device_.cancel();
        return;
      }
      try {
        device_.wait();                  // The other ranks may have begun a gather that nobody needs.
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the monitor has the cause, and ends the job.
      }
    } else {
      device_.cancel();
    }
  }

  const std::vector<held_unit>& units() const noexcept { return units_; }
  std::size_t memory_bytes() const noexcept { return weight_pool_.memory_bytes() + gradient_pool_.memory_bytes(); }

  void gather(unit_use use, bool has_backward_begun, stream_type stream, call_site site) {
    held_unit& held = units_[use.unit];
    const purpose reason = use.is_backward ? purpose::unit_backward : purpose::unit_forward;
    std::optional<std::size_t> next;
    bool was_probed = false;
    if (held.holds == 0) {
      if (ahead_.unit != use.unit) drop_prefetched();
      if (ahead_.buffer == nullptr) fetch(use.unit, {reason, site, tag_of(use.unit, use.unit)}, false, stream);
      was_probed = ahead_.is_checked;
      held.weights = std::exchange(ahead_.buffer, nullptr);
      next = order_.next_after(use, has_backward_begun);
    }
    if (const std::size_t count = layout_.units()[use.unit].trained().in_buffer.count;
        use.is_backward && held.backward_holds == 0 && count != 0) {
      held.gradients = gradient_pool_.take(bytes_of(count), stream);
    }
    ++held.holds;
    held.backward_holds += use.is_backward ? 1 : 0;
    join(stream);
    if (was_probed) device_.submit(stream, task_of<&unit_schedule::run_probe>(*this, use.unit));
    if (was_probed && Device::kind == memory_kind::host) device_.join(stream);
    require_fresh();
    if (next && comm_.size() > 1) fetch(*next, {reason, site, tag_of(use.unit, *next)}, !has_backward_begun, stream);
    queue_reduction(stream);
  }

  void release(std::size_t unit, stream_type stream) {
    // The buffer's next task may be queued from another stream.
    if constexpr (Device::kind != memory_kind::host) device_.submit(stream, {[](void*, std::size_t) {}, nullptr, 0});
    held_unit& held = units_[unit];
    if (--held.holds == 0) weight_pool_.give_back(std::exchange(held.weights, nullptr));
  }

  /// With `is_audited`, the audit sees these gradients.
  void reduce(std::size_t unit, bool is_audited, stream_type stream, call_site site) {
    release(unit, stream);
    held_unit& held = units_[unit];
    if (--held.backward_holds != 0 || held.gradients == nullptr) return;
    queue_reduction(stream);
    const pack_mode mode = std::exchange(held.was_reduced, true) ? pack_mode::add : pack_mode::assign;
    finished_ = {unit,
                 std::exchange(held.gradients, nullptr),
                 {purpose::unit_gradients, site, tag_of(unit, unit)},
                 mode,
                 is_audited};
  }

  void end_micro_batch(stream_type stream) {
    queue_reduction(stream);
    drop_prefetched();
    order_.end_micro_batch();
  }

  /// After the last `end_micro_batch`.
  void end_step(stream_type stream) {
    device_.enqueue(stream, [&] {
      for (std::size_t unit = 0; unit < units_.size(); ++unit) {
        if (!std::exchange(units_[unit].was_reduced, false)) store_.clear_gradients(layout_.units()[unit].trained());
      }
    });
    queued_ = 0;
    require_fresh();
  }

  /// The weights are about to change, or have.
  void drop_prefetched() noexcept {
    if (ahead_.buffer != nullptr) weight_pool_.give_back(std::exchange(ahead_.buffer, nullptr));
  }

  /// After the weights have been loaded. Blocks.
  LOCKSTEP_DETAIL_COLD void gather_held_again(stream_type stream) {
    drop_prefetched();
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      if (units_[unit].holds != 0)
        queue<&unit_schedule::run_gather>({unit, units_[unit].weights, {purpose::unit_forward, {}, tag_of(unit, unit)}},
                                          stream);
    }
    join(stream);
    device_.wait();
  }

  /// Later work on the stream follows all that is queued. The report counts the wait as communication that is exposed.
  void join(stream_type stream) {
    step_timer& timer = comm_.record().timer();
    const open_span waiting = comm_.size() > 1 ? timer.open(span_kind::queue, &stream) : open_span{};
    device_.join(stream);
    timer.close(waiting, &stream);
    queued_ = 0;
  }

 private:
  /// A gather or a reduction.
  struct transfer {
    std::size_t unit = 0;
    void* buffer = nullptr;
    call_context context{};
    pack_mode mode = pack_mode::assign;
    bool is_checked = false;  ///< A gather by the probe, or a reduction by the audit.
  };

  /// A mismatch names the unit that the program uses, whichever the call fetches.
  std::uint64_t tag_of(std::size_t used, std::size_t moved) const noexcept {
    return (first_unit_ + used) | std::uint64_t{moved == used ? 0 : moved + 1} << unit_bits;
  }

  std::size_t bytes_of(std::size_t count) const noexcept {
    return std::max<std::size_t>(count, 1) * size_of(store_.types().computed);
  }

  template <auto Method>
  void queue(const transfer& work, stream_type stream) {
    if (queued_ == transfers_.size()) join(stream);
    transfers_[queued_] = work;
    device_.submit(stream, task_of<Method>(*this, queued_++));
  }

  void fetch(std::size_t unit, const call_context& context, bool is_probed, stream_type stream) {
    ahead_ = {unit, weight_pool_.take(bytes_of(layout_.units()[unit].count()), stream), context, pack_mode::assign,
              is_probed};
    queue<&unit_schedule::run_gather>(ahead_, stream);
  }

  void queue_reduction(stream_type stream) {
    if (finished_.buffer == nullptr) return;
    queue<&unit_schedule::run_reduction>(finished_, stream);
    gradient_pool_.give_back(std::exchange(finished_.buffer, nullptr));
  }

  slice own_values_of(std::size_t unit) const noexcept {
    const element_run own = layout_.units()[unit].trained().in_shards;
    return store_.values().part(own.start, own.count);
  }

  void require_fresh() {
    const std::optional<std::size_t> stale = probe_.found();
    if (!stale) return;
    comm_.monitor().raise(
        error(error_kind::usage, comm_.group().job_rank(),
              concat("the weights of unit '", layout_.described().units[*stale],
                     "' were changed after it had been fetched ahead, so the old ones were used; call "
                     "`discard_prefetched` before any change that does not directly follow `finish`")));
  }

  void run_probe(std::size_t unit) { probe_.compare(own_values_of(unit), unit); }

  void run_gather(std::size_t index) {
    const transfer& work = transfers_[index];
    const auto range = device_.mark("lockstep gather");
    if (work.is_checked) probe_.note(own_values_of(work.unit));
    store_.gather(work.context, layout_.units()[work.unit], work.buffer);
  }

  void run_reduction(std::size_t index) {
    const transfer& work = transfers_[index];
    const unit_block& block = layout_.units()[work.unit].trained();
    const auto range = device_.mark("lockstep reduce");
    if (work.is_checked) audit_.look_at(only(slice{work.buffer, block.in_buffer.count, store_.types().computed}));
    store_.reduce(work.context, block, work.buffer, numbers_, work.mode);
  }

  device_comm<Device>& comm_;
  Device& device_;
  const model_layout& layout_;
  shard_store<Device>& store_;
  step_numbers* numbers_;
  input_audit<Device>& audit_;
  std::size_t first_unit_;  ///< In the group's log.
  std::vector<held_unit> units_;
  fetch_order order_;
  stale_probe<Device> probe_;
  buffer_pool<Device> weight_pool_;
  buffer_pool<Device> gradient_pool_;  ///< A free one holds zeros, once the queue is done.
  transfer ahead_;                     ///< The gather of a unit that the program has not asked for yet.
  transfer finished_;                  ///< The reduction that is not queued yet.
  std::array<transfer, 8> transfers_;  ///< What tasks read.
  std::size_t queued_ = 0;             ///< How many of those may not have run.
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace lockstep::detail
