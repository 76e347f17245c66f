// The bodies of sparse.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/rows/replicated_rows.hpp"
#include "lockstep/detail/rows/sharded_rows.hpp"

namespace lockstep {

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE sparse_reducer<Transport>::sparse_reducer(const communicator<Transport>& world, std::string name,
                                                                 std::uint64_t rows, std::size_t width, dtype type)
    : state_(std::make_unique<detail::replicated_rows<typename Transport::device_type>>(
          detail::share_comm(world), std::move(name), rows, width, type)) {}

template <class Transport>
sparse_reducer<Transport>::sparse_reducer(sparse_reducer&& other) noexcept = default;

template <class Transport>
sparse_reducer<Transport>& sparse_reducer<Transport>::operator=(sparse_reducer&& other) noexcept = default;

template <class Transport>
sparse_reducer<Transport>::~sparse_reducer() = default;

template <class Transport>
sparse_rows sparse_reducer<Transport>::reduce(tensor indices, tensor values, const weight& own, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  return state_->reduce(indices, values, detail::access::state(own), stream_of(state_->comm(), call), call.site);
}

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE sharded_table<Transport>::sharded_table(const communicator<Transport>& world, std::string name,
                                                               std::uint64_t rows, std::size_t width, dtype type)
    : state_(std::make_unique<detail::sharded_rows<typename Transport::device_type>>(
          detail::share_comm(world), std::move(name), rows, width, type)),
      extent_(state_->extent()) {}

template <class Transport>
sharded_table<Transport>::sharded_table(sharded_table&& other) noexcept = default;

template <class Transport>
sharded_table<Transport>& sharded_table<Transport>::operator=(sharded_table&& other) noexcept = default;

template <class Transport>
sharded_table<Transport>::~sharded_table() = default;

template <class Transport>
void sharded_table<Transport>::lookup(tensor shard, tensor indices, tensor out, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->lookup(shard, indices, out, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
sparse_rows sharded_table<Transport>::reduce(tensor gradients, const weight& own, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  return state_->reduce(gradients, detail::access::state(own), stream_of(state_->comm(), call), call.site);
}

template <class Transport>
resized_rows sharded_table<Transport>::resize(tensor copies, std::uint64_t appended, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  const detail::resize_plan& plan = state_->resize(copies, appended, stream_of(state_->comm(), call), call.site);
  return {plan.local_survivors(), plan.local_with_origin() - plan.local_survivors(),
          plan.local_after() - plan.local_with_origin()};
}

template <class Transport>
void sharded_table<Transport>::move_rows(tensor from, tensor to, new_rows clones, options call) {
  const auto turn = state_->comm().take_turn(call.site);
  state_->move_rows(from, to, clones == new_rows::zero, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
std::optional<std::uint64_t> sharded_table<Transport>::old_row(std::size_t local) const {
  return state_->old_row(local);
}

template <class Transport>
std::optional<std::uint64_t> sharded_table<Transport>::new_row(std::uint64_t old) const {
  return state_->new_row(old);
}

template <class Transport>
bool sparse_reducer<Transport>::stop_requested() const noexcept {
  return state_->stop_requested();
}

template <class Transport>
bool sharded_table<Transport>::stop_requested() const noexcept {
  return state_->stop_requested();
}

}  // namespace lockstep
