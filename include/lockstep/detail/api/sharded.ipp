// The bodies of sharded.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/sharding/sharded_trainer.hpp"

namespace lockstep {
namespace detail {

template <class Device>
LOCKSTEP_DETAIL_COLD std::shared_ptr<sharded_trainer<Device>> make_sharded_trainer(
    const std::shared_ptr<device_comm<Device>>& sharers, std::shared_ptr<device_comm<Device>> replicas,
    const sharded_parameters& list, const sharding_options& chosen,
    const call_options<typename Device::stream_type>& call) {
  start_timing(*sharers);
  const shard_types types{chosen.type, chosen.compute_type.value_or(chosen.type), chosen.wire_type};
  return std::make_shared<sharded_trainer<Device>>(sharers, std::move(replicas), access::state(list), types,
                                                   stream_of(*sharers, call), call.site);
}

}  // namespace detail

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE fully_sharded<Transport>::fully_sharded(const communicator<Transport>& world,
                                                               const sharded_parameters& list,
                                                               const sharding_options& chosen, options call)
    : state_(detail::make_sharded_trainer(detail::share_comm(world), {}, list, chosen, call)) {}

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE fully_sharded<Transport>::fully_sharded(const communicator<Transport>& sharers,
                                                               const communicator<Transport>& replicas,
                                                               const sharded_parameters& list,
                                                               const sharding_options& chosen, options call)
    : state_(detail::make_sharded_trainer(detail::share_comm(sharers), detail::share_comm(replicas), list, chosen,
                                          call)) {}

template <class Transport>
fully_sharded<Transport>::fully_sharded(fully_sharded&& other) noexcept = default;

template <class Transport>
fully_sharded<Transport>& fully_sharded<Transport>::operator=(fully_sharded&& other) noexcept = default;

template <class Transport>
fully_sharded<Transport>::~fully_sharded() = default;

template <class Transport>
void fully_sharded<Transport>::assign(slot parameter, const detail::any_tensor& whole, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->assign(parameter.index(), whole, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void fully_sharded<Transport>::gather(unit used, options call) {
  state_->gather({used.index(), false}, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void fully_sharded<Transport>::release(unit used, options call) {
  state_->release(used.index(), stream_of(state_->comm(), call));
}

template <class Transport>
void fully_sharded<Transport>::begin(const weight& own, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->begin(detail::access::state(own), stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void fully_sharded<Transport>::gather_for_backward(unit used, options call) {
  state_->gather({used.index(), true}, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void fully_sharded<Transport>::reduce(unit used, options call) {
  state_->reduce(used.index(), stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void fully_sharded<Transport>::accumulate(options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->accumulate(stream_of(state_->comm(), call));
}

template <class Transport>
step_result fully_sharded<Transport>::finish(options call) {
  const auto turn = state_->comm().take_turn(call.site);
  return state_->finish(stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void fully_sharded<Transport>::discard_prefetched(options call) {
  state_->discard_prefetched(stream_of(state_->comm(), call));
}

template <class Transport>
tensor_view fully_sharded<Transport>::value(slot parameter) const {
  return state_->value(parameter.index());
}

template <class Transport>
tensor_view fully_sharded<Transport>::gradient(slot parameter) {
  return state_->gradient(parameter.index());
}

template <class Transport>
void fully_sharded<Transport>::clip_norm(double limit, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->clip_norm(limit, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
double fully_sharded<Transport>::norm(options call) {
  return state_->norm(stream_of(state_->comm(), call), call.site);
}

template <class Transport>
tensor_view fully_sharded<Transport>::own_values() const noexcept {
  return state_->own_values();
}

template <class Transport>
tensor_view fully_sharded<Transport>::own_gradients() const noexcept {
  return state_->own_gradients();
}

template <class Transport>
const std::vector<shard>& fully_sharded<Transport>::shards() const noexcept {
  return state_->shards();
}

template <class Transport>
step_report fully_sharded<Transport>::report(detail::call_site site) {
  state_->require_idle("report");
  state_->comm().note_memory(state_->memory_bytes());
  return detail::report_on(state_->comm(), site);
}

template <class Transport>
detail::shard_lister fully_sharded<Transport>::lister() const {
  return detail::lister_of(state_, "fully_sharded");
}

}  // namespace lockstep
