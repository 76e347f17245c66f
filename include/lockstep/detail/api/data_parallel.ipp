// The bodies of data_parallel.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/engine/compare_gradients.hpp"
#include "lockstep/detail/engine/trainer.hpp"

namespace lockstep {

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE data_parallel<Transport>::data_parallel(const communicator<Transport>& world, parameters list,
                                                               data_parallel_options chosen, options call)
    : state_(std::make_shared<detail::trainer<typename Transport::device_type>>(detail::share_comm(world))) {
  detail::start_timing(state_->comm());
  rebind(std::move(list), std::move(chosen), call);
}

template <class Transport>
data_parallel<Transport>::data_parallel(data_parallel&& other) noexcept = default;

template <class Transport>
data_parallel<Transport>& data_parallel<Transport>::operator=(data_parallel&& other) noexcept = default;

template <class Transport>
data_parallel<Transport>::~data_parallel() = default;

template <class Transport>
step_result data_parallel<Transport>::synchronize(const weight& own, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  return state_->synchronize(detail::access::state(own), stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void data_parallel<Transport>::begin(const weight& own, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->begin(detail::access::state(own), stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void data_parallel<Transport>::ready(slot parameter, options call) {
  state_->reducer().ready(parameter.index(), stream_of(state_->comm(), call));
}

template <class Transport>
void data_parallel<Transport>::skip(slot parameter, options call) {
  state_->reducer().skip(parameter.index(), stream_of(state_->comm(), call));
}

template <class Transport>
void data_parallel<Transport>::drop_step() {
  state_->reducer().drop();
}

template <class Transport>
step_result data_parallel<Transport>::finish(options call) {
  const auto turn = state_->comm().take_turn(call.site);
  return state_->finish(stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void data_parallel<Transport>::accumulate(const weight& own, options call) {
  state_->accumulate(detail::access::state(own), stream_of(state_->comm(), call));
}

template <class Transport>
const std::vector<leaf>& data_parallel<Transport>::leaves(std::size_t global_batch_size) {
  return state_->leaves(global_batch_size);
}

template <class Transport>
void data_parallel<Transport>::add_leaf(const leaf& added, const weight& own, options call) {
  state_->add_leaf(added.index, detail::access::state(own), stream_of(state_->comm(), call));
}

template <class Transport>
void data_parallel<Transport>::clip_norm(double limit, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->clip_norm(limit, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
double data_parallel<Transport>::norm(options call) {
  return state_->norm(stream_of(state_->comm(), call), call.site);
}

template <class Transport>
const std::vector<shard>& data_parallel<Transport>::shards() const noexcept {
  return state_->bound().shards();
}

template <class Transport>
std::size_t data_parallel<Transport>::shard_size() const noexcept {
  return shards().empty() ? 0 : shards().back().state_offset + shards().back().size;
}

template <class Transport>
void data_parallel<Transport>::gather_weights(options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->reducer().require_idle("gather_weights");
  state_->bound().gather_weights(stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void data_parallel<Transport>::synchronize_buffers(buffer_mode mode, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->reducer().require_idle("synchronize_buffers");
  state_->bound().synchronize_buffers(mode, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE void data_parallel<Transport>::rebind(parameters list, options call) {
  data_parallel_options kept = state_->options();
  kept.order.clear();
  rebind(std::move(list), std::move(kept), call);
}

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE void data_parallel<Transport>::rebind(parameters list, data_parallel_options chosen,
                                                             options call) {
  state_->bind(std::move(list), std::move(chosen), stream_of(state_->comm(), call), call.site);
}

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE void data_parallel<Transport>::resize(parameters list, options call) {
  state_->resize(std::move(list), stream_of(state_->comm(), call), call.site);
}

template <class Transport>
step_report data_parallel<Transport>::report(detail::call_site site) {
  state_->reducer().require_idle("report");
  state_->comm().note_memory(state_->bound().memory_bytes());
  return detail::report_on(state_->comm(), site);
}

template <class Transport>
std::uint64_t data_parallel<Transport>::finished_steps() const noexcept {
  return state_->current().finished;
}

template <class Transport>
bool data_parallel<Transport>::is_dropping() const noexcept {
  return state_->current().is_dropped;
}

template <class Transport>
gradient_comparison data_parallel<Transport>::compare(const std::function<void()>& whole_batch) {
  return detail::compare_gradients(*state_, whole_batch);
}

template <class Transport>
detail::shard_lister data_parallel<Transport>::lister() const {
  return detail::lister_of(state_, "data_parallel");
}

}  // namespace lockstep
