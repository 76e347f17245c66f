// The bodies of batch_norm.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/engine/batch_statistics.hpp"

namespace lockstep {

template <class Transport>
shared_batch_norm<Transport>::shared_batch_norm(const communicator<Transport>& world, std::size_t channels)
    : state_(std::make_unique<detail::batch_statistics<typename Transport::device_type>>(detail::share_comm(world),
                                                                                         channels)) {}

template <class Transport>
shared_batch_norm<Transport>::shared_batch_norm(shared_batch_norm&& other) noexcept = default;

template <class Transport>
shared_batch_norm<Transport>& shared_batch_norm<Transport>::operator=(shared_batch_norm&& other) noexcept = default;

template <class Transport>
shared_batch_norm<Transport>::~shared_batch_norm() = default;

template <class Transport>
void shared_batch_norm<Transport>::forward(std::size_t count, tensor mean, tensor variance, options call) {
  state_->forward(count, mean, variance, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void shared_batch_norm<Transport>::backward(const weight& own, tensor sum_dy, tensor sum_dy_centred, options call) {
  state_->backward({}, detail::access::state(own), sum_dy, sum_dy_centred, stream_of(state_->comm(), call), call.site);
}

template <class Transport>
void shared_batch_norm<Transport>::backward(std::size_t count, const weight& own, tensor sum_dy, tensor sum_dy_centred,
                                            options call) {
  state_->backward(count, detail::access::state(own), sum_dy, sum_dy_centred, stream_of(state_->comm(), call),
                   call.site);
}

template <class Transport>
double shared_batch_norm<Transport>::total_count(options call) const {
  return state_->total_count(stream_of(state_->comm(), call));
}

template <class Transport>
void shared_batch_norm<Transport>::copy_total_count(tensor count, options call) const {
  state_->copy_total_count(count, stream_of(state_->comm(), call));
}

}  // namespace lockstep
