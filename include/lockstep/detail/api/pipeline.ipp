// The bodies of pipeline.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/pipeline/stage_runner.hpp"

namespace lockstep {
namespace detail {

/// Calls one of the program's functions with a stage as its `micro_batch`.
struct micro_batch_call {
  callback<micro_batch> program;

  void operator()(stage_calls& stage) const {
    auto given = access::make<micro_batch>(stage);
    program(given);
  }
};

}  // namespace detail

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE pipeline<Transport>::pipeline(const communicator<Transport>& stages,
                                                     const communicator<Transport>& replicas, parameters list,
                                                     pipeline_options chosen, options call)
    : state_(std::make_shared<detail::stage_runner<typename Transport::device_type>>(
          detail::share_comm(stages), detail::share_comm(replicas), std::move(list), chosen.adds_gradients,
          std::move(chosen.replicas), stream_of(detail::comm_of(stages), call), call.site)) {
  detail::start_timing(state_->stages());
}

template <class Transport>
pipeline<Transport>::pipeline(pipeline&& other) noexcept = default;

template <class Transport>
pipeline<Transport>& pipeline<Transport>::operator=(pipeline&& other) noexcept = default;

template <class Transport>
pipeline<Transport>::~pipeline() = default;

template <class Transport>
step_result pipeline<Transport>::step(std::size_t micro_batches, function forward, function backward, options call) {
  const auto turn = state_->stages().take_turn(call.site);
  return state_->step(micro_batches, detail::micro_batch_call{forward}, detail::micro_batch_call{backward},
                      stream_of(state_->stages(), call), call.site);
}

template <class Transport>
void pipeline<Transport>::evaluate(std::size_t micro_batches, function forward, options call) {
  const auto turn = state_->stages().take_turn(call.site);
  state_->evaluate(micro_batches, detail::micro_batch_call{forward}, stream_of(state_->stages(), call), call.site);
}

template <class Transport>
std::size_t pipeline<Transport>::most_in_flight() const noexcept {
  return state_->most_in_flight();
}

template <class Transport>
void pipeline<Transport>::clip_norm(double limit, options call) {
  const auto turn = state_->stages().take_turn(call.site);
  state_->require_idle("clip_norm");
  state_->replica().clip_norm(limit, stream_of(state_->stages(), call), call.site, &state_->stages());
}

template <class Transport>
double pipeline<Transport>::norm(options call) {
  state_->require_idle("norm");
  return state_->replica().norm(stream_of(state_->stages(), call), call.site, &state_->stages());
}

template <class Transport>
const std::vector<shard>& pipeline<Transport>::shards() const noexcept {
  return state_->replica().bound().shards();
}

template <class Transport>
std::size_t pipeline<Transport>::shard_size() const noexcept {
  return shards().empty() ? 0 : shards().back().state_offset + shards().back().size;
}

template <class Transport>
void pipeline<Transport>::gather_weights(options call) {
  state_->require_idle("gather_weights");
  state_->replica().bound().gather_weights(stream_of(state_->stages(), call), call.site);
}

template <class Transport>
void pipeline<Transport>::synchronize_buffers(buffer_mode mode, options call) {
  state_->require_idle("synchronize_buffers");
  state_->replica().bound().synchronize_buffers(mode, stream_of(state_->stages(), call), call.site);
}

template <class Transport>
step_report pipeline<Transport>::report(detail::call_site site) {
  state_->require_idle("report");
  state_->stages().note_memory(state_->memory_bytes());
  return detail::report_on(state_->stages(), site);
}

template <class Transport>
detail::shard_lister pipeline<Transport>::lister() const {
  return detail::lister_of(state_, "pipeline");
}

}  // namespace lockstep
