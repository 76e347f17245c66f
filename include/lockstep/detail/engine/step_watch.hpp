// What a replica or a table calls as it steps, so that the job's record is written.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "lockstep/detail/engine/reducer.hpp"
#include "lockstep/detail/engine/zero_probe.hpp"
#include "lockstep/detail/report/files.hpp"
#include "lockstep/report.hpp"

namespace lockstep::detail::reporting {

/// Local. From now on steps are timed, and the job writes its report as it ends, if LOCKSTEP_REPORT asks for one.
template <class Transport>
job_state& start_timing(channel<Transport>& link) {
  job_state& state = state_of(link.job());
  link.clock().start();
  if (state.parting_words == nullptr) start_clocks(state.training);
  state.parting_words = [](job_state& own) { return encode(take_record(own)); };
  state.hear_parting_words = write_requested_files;
  return state;
}

/// Checks that cost more than a few nanoseconds are made in steps 1, 2, 4, 8 and so on.
constexpr bool is_spot_check(std::uint64_t step) noexcept { return (step & (step - 1)) == 0; }

template <class Transport>
void note_memory(channel<Transport>& link, std::size_t library_bytes) {
  rank_facts& facts = state_of(link.job()).training.numbers;
  facts.library_bytes = std::max<std::uint64_t>(facts.library_bytes, library_bytes);
  facts.device_bytes = std::max<std::uint64_t>(facts.device_bytes, link.device().memory_in_use());
}

/// One for each `data_parallel`. All of it is local, and none of it waits for a GPU.
template <class Transport>
class step_watch {
 public:
  using stream_type = typename Transport::device_type::stream_type;

  explicit step_watch(channel<Transport>& link) : link_(link), state_(start_timing(link)) {}

  /// Borrows both, until the next call.
  void bind(const bound_model& model, const reducer<Transport>& steps, bool is_sharded, bool may_narrow,
            stream_type stream) {
    reducer_ = &steps;
    rank_facts& facts = state_.training.numbers;
    facts.has_replica = true;
    facts.shards_optimizer = is_sharded;
    facts.has_wire =
        may_narrow && !Transport::reduces_slices && model.size() != 0 && model.trained()[0].type == dtype::f32;
    facts.sparse_bytes = 0;
    if (link_.size() == 1) return;
    probe_.bind(link_, model, stream);
    probe_.reserve_name(state_.training.sparse_parameter);
  }

  void add(const weight_data& given) noexcept { state_.timer.add_weight(given.amount); }

  void begin(const weight_data& given) noexcept {
    state_.training.numbers.overlaps = true;
    add(given);
  }

  /// The caller has nothing left to do but wait for the step's result.
  void enter_reduction(stream_type stream) noexcept {
    state_.timer.open(&link_.clock(), span_kind::reduction, &stream);
  }

  void end_step(stream_type stream) {
    if (link_.device().capturing(stream)) return;
    const std::uint64_t step = state_.timer.end_step(link_.clock(), &stream);
    if (is_spot_check(step)) {
      note_memory(link_, reducer_->memory_bytes());
      if (link_.size() > 1) probe_.look(step, stream);
    }
    if (probe_.is_awaited()) probe_.collect(state_.training);
  }

  /// The graph may have cleared its gradients by now, so they are not looked at.
  void end_replayed_step(stream_type stream) {
    ++state_.training.numbers.replayed_steps;
    if (is_spot_check(state_.timer.end_step(link_.clock(), &stream))) note_memory(link_, reducer_->memory_bytes());
  }

 private:
  channel<Transport>& link_;
  job_state& state_;
  const reducer<Transport>* reducer_ = nullptr;
  zero_probe<Transport> probe_;
};

}  // namespace lockstep::detail::reporting

namespace lockstep {

/// For a loop without a `data_parallel`, as one of sparse rows or of plain collectives: tells the step report that a
/// step's gradients have been reduced, from `samples` samples on this rank. Local; it never blocks. Every rank should
/// call it as often. It does nothing in a job that has had a `data_parallel`, whose steps count instead.
template <class Transport>
void mark_step(const communicator<Transport>& world, std::size_t samples,
               const detail::call_options<typename Transport::device_type::stream_type>& call = {}) {
  auto& link = detail::channel_of(world);
  detail::job_state& state = detail::state_of(world.job());
  const auto stream = call.stream.value_or(world.stream());
  if (state.training.numbers.has_replica || link.device().capturing(stream)) return;
  if (!link.clock().has_started()) detail::reporting::start_timing(link);
  state.timer.add_weight(static_cast<double>(samples));
  const std::uint64_t step = state.timer.end_step(link.clock(), &stream);
  if (detail::reporting::is_spot_check(step)) detail::reporting::note_memory(link, 0);
}

}  // namespace lockstep
