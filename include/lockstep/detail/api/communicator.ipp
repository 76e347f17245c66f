// The bodies of communicator.hpp.
#pragma once

#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep {
namespace detail {

template <class Transport>
device_comm<typename Transport::device_type>& comm_of(const communicator<Transport>& world) noexcept {
  return static_cast<device_comm<typename Transport::device_type>&>(*access::state(world));
}

/// The same, for what must keep it alive.
template <class Transport>
auto share_comm(const communicator<Transport>& world) noexcept {
  return std::static_pointer_cast<device_comm<typename Transport::device_type>>(access::state(world));
}

/// A communicator of all the job's ranks, over the transport that `connect(group&)` gives.
template <class Transport, class Connect>
LOCKSTEP_DETAIL_OPAQUE communicator<Transport> connect_job(job& ranks, const Connect& connect) {
  return access::make<communicator<Transport>>(
      ranks, std::make_shared<device_comm<typename Transport::device_type>>(
                 group::of_job(*access::state(ranks)), sampler_record_of(ranks), sampler_record_of(ranks), connect));
}

template <class Device>
typename Device::stream_type stream_of(const device_comm<Device>& comm,
                                       const call_options<typename Device::stream_type>& call) noexcept {
  return call.stream.value_or(comm.stream());
}

template <class Stream>
call_context context_of(const call_options<Stream>& call, axis_order order = any_order) noexcept {
  return {call.reason, call.site, 0, order};
}

inline tensor_view nothing_like(const tensor_view& view) noexcept {
  return {static_cast<void*>(nullptr), 0, view.type(), view.memory()};
}

/// An all-to-all, a gather or a scatter, as `kind` says.
template <class Device>
void redistribute(device_comm<Device>& comm, operation kind, const tensor_view& out, partition sent,
                  const tensor_view& in, partition received, int root,
                  const call_options<typename Device::stream_type>& call) {
  const char* name = name_of(kind);
  comm.arguments().require_pair(name, out, in);
  if (sent.count(comm.rank()) != received.count(comm.rank())) {
    comm.refuse(name, " sends ", sent.count(comm.rank()), " elements from this rank to itself, but expects ",
                received.count(comm.rank()), "; make the counts agree");
  }
  comm.arguments().require_apart(name, out, in);
  const tensor_view& part = kind == operation::scatter ? in : out;
  comm.arguments().require_fit(name, part, kind == operation::scatter ? out : in);
  comm.run_from_to(stream_of(comm, call), out, in, [&](slice from, slice to) {
    comm.all_to_all(context_of(call, order_of_part(part)), from, sent, to, received, kind, root);
  });
}

}  // namespace detail

template <class Transport>
communicator<Transport>::communicator(lockstep::job& job, std::shared_ptr<detail::any_comm> comm) noexcept
    : state_(std::move(comm)), job_(&job), rank_(state_->rank()), size_(state_->size()) {}

template <class Transport>
typename Transport::stream_type communicator<Transport>::stream() const noexcept {
  return detail::comm_of(*this).stream();
}

template <class Transport>
void communicator<Transport>::set_stream(stream_type stream) noexcept {
  detail::comm_of(*this).set_stream(stream);
}

template <class Transport>
LOCKSTEP_DETAIL_OPAQUE communicator<Transport> communicator<Transport>::split(int colour, int key,
                                                                              detail::call_site site) const {
  const auto turn = state_->take_turn(site);
  return {*job_, detail::comm_of(*this).split(colour, key, site)};
}

template <class Transport>
void communicator<Transport>::check(detail::call_site site) const {
  state_->check(site);
}

template <class Transport>
void communicator<Transport>::barrier(options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  comm.device().enqueue(stream_of(comm, call), [&] { comm.barrier(context_of(call)); });
  if (!comm.device().capturing(stream_of(comm, call))) comm.device().wait();
}

template <class Transport>
void communicator<Transport>::all_reduce(tensor inout, reduce_op op, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  comm.arguments().require_usable("all_reduce", inout, true);
  op = detail::booleans::reduction_of(inout, op);
  comm.run_in_place(stream_of(comm, call), inout,
                    [&](detail::slice data) { comm.all_reduce(context_of(call, order_of(inout)), data, op); });
}

template <class Transport>
void communicator<Transport>::reduce(tensor inout, reduce_op op, global_rank root, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  comm.arguments().require_member("reduce", root);
  comm.arguments().require_usable("reduce", inout, rank() == root);
  op = detail::booleans::reduction_of(inout, op);
  comm.run_in_place(stream_of(comm, call), inout, [&](detail::slice data) {
    comm.reduce(context_of(call, order_of(inout)), data, op, root.value());
  });
}

template <class Transport>
void communicator<Transport>::broadcast(tensor inout, global_rank root, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  comm.arguments().require_member("broadcast", root);
  comm.arguments().require_usable("broadcast", inout, rank() != root);
  comm.run_in_place(stream_of(comm, call), inout,
                    [&](detail::slice data) { comm.broadcast(context_of(call, order_of(inout)), data, root.value()); });
}

template <class Transport>
void communicator<Transport>::all_gather(tensor mine, tensor all, options call) const {
  const auto turn = state_->take_turn(call.site);
  all_gather(mine, all, detail::comm_of(*this).arguments().even(mine.size()), call);
}

template <class Transport>
void communicator<Transport>::all_gather(tensor mine, tensor all, counts parts, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  detail::argument_checks& arguments = comm.arguments();
  arguments.require_pair("all_gather", mine, all);
  const detail::partition layout = arguments.deal("all_gather", parts, all, detail::side::received);
  arguments.require_own_part("all_gather", mine, all, layout);
  arguments.require_fit("all_gather", mine, all);
  comm.run_from_to(stream_of(comm, call), mine, all, [&](detail::slice from, detail::slice to) {
    comm.all_gather(context_of(call, order_of_part(mine)), from.data, to, layout);
  });
}

template <class Transport>
void communicator<Transport>::reduce_scatter(tensor all, tensor mine, reduce_op op, options call) const {
  const auto turn = state_->take_turn(call.site);
  reduce_scatter(all, mine, detail::comm_of(*this).arguments().even(mine.size()), op, call);
}

template <class Transport>
void communicator<Transport>::reduce_scatter(tensor all, tensor mine, counts parts, reduce_op op, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  detail::argument_checks& arguments = comm.arguments();
  arguments.require_pair("reduce_scatter", all, mine);
  const detail::partition layout = arguments.deal("reduce_scatter", parts, all, detail::side::sent);
  arguments.require_own_part("reduce_scatter", mine, all, layout);
  arguments.require_fit("reduce_scatter", mine, all);
  op = detail::booleans::reduction_of(all, op);
  comm.run_from_to(stream_of(comm, call), all, mine, [&](detail::slice from, detail::slice to) {
    comm.reduce_scatter(context_of(call, order_of(all)), from, to.data, layout, op);
  });
}

template <class Transport>
void communicator<Transport>::gather(tensor mine, tensor all, global_rank root, options call) const {
  const auto turn = state_->take_turn(call.site);
  gather(mine, all, detail::comm_of(*this).arguments().even(mine.size()), root, call);
}

template <class Transport>
void communicator<Transport>::gather(tensor mine, tensor all, counts parts, global_rank root, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  detail::argument_checks& arguments = comm.arguments();
  arguments.require_member("gather", root);
  const tensor_view target = rank() == root ? tensor_view(all) : detail::nothing_like(mine);
  const detail::partition received =
      arguments.deal("gather", rank() == root ? parts : arguments.even(0), target, detail::side::received);
  redistribute(comm, detail::operation::gather, mine, arguments.all_at(root, mine.size(), detail::side::sent), target,
               received, root.value(), call);
}

template <class Transport>
void communicator<Transport>::scatter(tensor all, tensor mine, global_rank root, options call) const {
  const auto turn = state_->take_turn(call.site);
  scatter(all, mine, detail::comm_of(*this).arguments().even(mine.size()), root, call);
}

template <class Transport>
void communicator<Transport>::scatter(tensor all, tensor mine, counts parts, global_rank root, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  detail::argument_checks& arguments = comm.arguments();
  arguments.require_member("scatter", root);
  const tensor_view source = rank() == root ? tensor_view(all) : detail::nothing_like(mine);
  const detail::partition sent =
      arguments.deal("scatter", rank() == root ? parts : arguments.even(0), source, detail::side::sent);
  redistribute(comm, detail::operation::scatter, source, sent, mine,
               arguments.all_at(root, mine.size(), detail::side::received), root.value(), call);
}

template <class Transport>
void communicator<Transport>::all_to_all(tensor out, tensor in, options call) const {
  const auto turn = state_->take_turn(call.site);
  counts parts = detail::comm_of(*this).arguments().even(out.size() / static_cast<std::size_t>(size()));
  all_to_all(out, parts, in, parts, call);
}

template <class Transport>
void communicator<Transport>::all_to_all(tensor out, counts sent, tensor in, counts received, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  redistribute(comm, detail::operation::all_to_all, out,
               comm.arguments().deal("all_to_all", sent, out, detail::side::sent), in,
               comm.arguments().deal("all_to_all", received, in, detail::side::received), -1, call);
}

template <class Transport>
void communicator<Transport>::send(tensor out, global_rank to, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  comm.messages().start("send").add_send(out, to);
  comm.send_receive(context_of(call), stream_of(comm, call));
}

template <class Transport>
void communicator<Transport>::receive(tensor in, global_rank from, options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  comm.messages().start("receive").add_receive(in, from);
  comm.send_receive(context_of(call), stream_of(comm, call));
}

template <class Transport>
void communicator<Transport>::send_receive(const std::vector<message>& sends, const std::vector<message>& receives,
                                           options call) const {
  const auto turn = state_->take_turn(call.site);
  auto& comm = detail::comm_of(*this);
  detail::message_batch& batch = comm.messages().start("send_receive");
  for (const message& each : sends) batch.add_send(each.tensor, each.peer);
  for (const message& each : receives) batch.add_receive(each.tensor, each.peer);
  comm.send_receive(context_of(call), stream_of(comm, call));
}

}  // namespace lockstep
