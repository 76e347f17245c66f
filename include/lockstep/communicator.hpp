// Checked collectives over any transport.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "lockstep/detail/base/arguments.hpp"
#include "lockstep/detail/group/device_comm.hpp"
#include "lockstep/detail/group/host_staging.hpp"

namespace lockstep {

template <class Transport>
class communicator;

namespace detail {

template <class Transport>
channel<Transport>& channel_of(const communicator<Transport>& world) noexcept;

template <class Transport, class Work>
void run_bridged(const communicator<Transport>& world, typename Transport::device_type::stream_type stream,
                 const tensor_view& in, const tensor_view& out, const Work& work);

}  // namespace detail

/// The ranks of a job, connected. Get one from `host::connect`, `cuda::connect` or `mpi::connect`.
/// Copies share one connection, which one thread uses at a time. The job must outlive it.
///
/// Unless its comment says otherwise, every rank must make each call, in the same order and with the
/// same counts, dtype and root; a difference throws on every rank. Tensors are borrowed. On the host
/// a call blocks until it is done. On a GPU it is ordered on the stream and returns at once, unless a
/// tensor is in host memory. Counts are in elements, one for each rank.
template <class Transport>
class communicator {
  using tensor = const detail::any_tensor&;
  using counts = const std::vector<std::size_t>&;

 public:
  using stream_type = typename Transport::device_type::stream_type;

 private:
  using options = const detail::call_options<stream_type>&;

 public:
  template <class... Arguments>
  explicit communicator(lockstep::job& job, Arguments&&... arguments)
      : state_(std::make_shared<state>(job, std::forward<Arguments>(arguments)...)) {}

  // These five are local, and do not block.
  global_rank rank() const noexcept { return global_rank(link().rank()); }
  int size() const noexcept { return link().size(); }
  lockstep::job& job() const noexcept { return link().job(); }
  /// The stream of calls that name none.
  stream_type stream() const noexcept { return link().stream(); }
  void set_stream(stream_type stream) noexcept { link().set_stream(stream); }

  /// Blocks until all calls so far are done and known to have matched on every rank, or throws.
  void check() const { link().check(); }

  /// Blocks the host, on a GPU too, until every rank has arrived.
  void barrier(options call = {}) const {
    link().device().enqueue(stream_of(call), [&] { link().barrier(context(call)); });
    if (!link().device().capturing(stream_of(call))) link().device().wait();
  }

  /// Replaces `inout` with its reduction over the ranks. All receive the same bits.
  void all_reduce(tensor inout, reduce_op op, options call = {}) const {
    require_writable("all_reduce", inout);
    run(call, inout, inout, [&](detail::slice data, detail::slice) { link().all_reduce(context(call), data, op); });
  }

  /// Replaces the root's `inout` with the reduction, and leaves the others' alone.
  void reduce(tensor inout, reduce_op op, global_rank root, options call = {}) const {
    require_rooted("reduce", inout, root, rank() == root);
    run(call, inout, inout,
        [&](detail::slice data, detail::slice) { link().reduce(context(call), data, op, root.value()); });
  }

  /// Copies the root's `inout` to the other ranks.
  void broadcast(tensor inout, global_rank root, options call = {}) const {
    require_rooted("broadcast", inout, root, rank() != root);
    run(call, inout, inout,
        [&](detail::slice data, detail::slice) { link().broadcast(context(call), data, root.value()); });
  }

  /// Fills `all` with every rank's `mine`, in rank order. `mine` may be this rank's own part of `all`.
  void all_gather(tensor mine, tensor all, options call = {}) const { all_gather(mine, all, even(mine.size()), call); }
  void all_gather(tensor mine, tensor all, counts parts, options call = {}) const {
    require_pair("all_gather", mine, all);
    const detail::partition layout = deal("all_gather", parts, all, state_->first_offsets);
    require_own_part("all_gather", mine, all, layout);
    run(call, mine, all,
        [&](detail::slice in, detail::slice out) { link().all_gather(context(call), in.data, out, layout); });
  }

  /// Reduces `all` over the ranks, and gives each its part in `mine`, which may be that part of `all`.
  void reduce_scatter(tensor all, tensor mine, reduce_op op, options call = {}) const {
    reduce_scatter(all, mine, even(mine.size()), op, call);
  }
  void reduce_scatter(tensor all, tensor mine, counts parts, reduce_op op, options call = {}) const {
    require_pair("reduce_scatter", all, mine);
    const detail::partition layout = deal("reduce_scatter", parts, all, state_->first_offsets);
    require_own_part("reduce_scatter", mine, all, layout);
    run(call, all, mine,
        [&](detail::slice in, detail::slice out) { link().reduce_scatter(context(call), in, out.data, layout, op); });
  }

  /// Fills the root's `all` with every rank's `mine`. On other ranks `all` and `parts` are not looked at.
  void gather(tensor mine, tensor all, global_rank root, options call = {}) const {
    gather(mine, all, even(mine.size()), root, call);
  }
  void gather(tensor mine, tensor all, counts parts, global_rank root, options call = {}) const {
    require_rooted("gather", mine, root, false);
    const tensor_view target = rank() == root ? tensor_view(all) : nothing_like(mine);
    const detail::partition received = deal("gather", rank() == root ? parts : even(0), target, state_->second_offsets);
    exchange(detail::operation::gather, mine, all_at(root, mine.size(), state_->first_offsets), target, received,
             root.value(), call);
  }

  /// Gives each rank its part of the root's `all`. On other ranks `all` and `parts` are not looked at.
  void scatter(tensor all, tensor mine, global_rank root, options call = {}) const {
    scatter(all, mine, even(mine.size()), root, call);
  }
  void scatter(tensor all, tensor mine, counts parts, global_rank root, options call = {}) const {
    require_rooted("scatter", mine, root, true);
    const tensor_view source = rank() == root ? tensor_view(all) : nothing_like(mine);
    const detail::partition sent = deal("scatter", rank() == root ? parts : even(0), source, state_->first_offsets);
    exchange(detail::operation::scatter, source, sent, mine, all_at(root, mine.size(), state_->second_offsets),
             root.value(), call);
  }

  /// Sends part r of `out` to rank r, and receives part r of `in` from it. The two must not overlap.
  void all_to_all(tensor out, tensor in, options call = {}) const {
    counts parts = even(out.size() / static_cast<std::size_t>(size()));
    all_to_all(out, parts, in, parts, call);
  }
  void all_to_all(tensor out, counts sent, tensor in, counts received, options call = {}) const {
    exchange(detail::operation::all_to_all, out, deal("all_to_all", sent, out, state_->first_offsets), in,
             deal("all_to_all", received, in, state_->second_offsets), -1, call);
  }

  /// Only `to` takes part, by calling `receive`. A send may wait for that, so of two ranks that swap
  /// tensors one must receive first.
  void send(tensor out, global_rank to, options call = {}) const {
    require_peer("send", out, to, false);
    run(call, out, {}, [&](detail::slice data, detail::slice) { link().send(context(call), data, to.value()); });
  }

  /// Takes what `from` sends, which must have the same size and dtype.
  void receive(tensor in, global_rank from, options call = {}) const {
    require_peer("receive", in, from, true);
    run(call, {}, in, [&](detail::slice, detail::slice data) { link().receive(context(call), data, from.value()); });
  }

  // One number from each rank. These block, on a GPU too.
  template <class T>
  T sum(T value, options call = {}) const {
    return reduced(value, reduce_op::sum, call);
  }
  template <class T>
  T mean(T value, options call = {}) const {
    return reduced(value, reduce_op::mean, call);
  }
  template <class T>
  T min(T value, options call = {}) const {
    return reduced(value, reduce_op::min, call);
  }
  template <class T>
  T max(T value, options call = {}) const {
    return reduced(value, reduce_op::max, call);
  }

  /// The root's value, of any trivially copyable type.
  template <class T>
  T broadcast_value(T value, global_rank root = global_rank(0), options call = {}) const {
    broadcast(view_of_values(&value, 1), root, call);
    return value;
  }

  /// Every rank's value, of any trivially copyable type but bool, in rank order.
  template <class T>
  std::vector<T> all_gather_value(const T& value, options call = {}) const {
    std::vector<T> all(static_cast<std::size_t>(size()), value);
    all_gather(view_of_values(&value, 1), view_of_values(all.data(), all.size()), call);
    return all;
  }

 private:
  struct state {
    template <class... Arguments>
    explicit state(lockstep::job& job, Arguments&&... arguments) : link(job, std::forward<Arguments>(arguments)...) {}

    detail::channel<Transport> link;
    detail::host_bridge<Transport> bridge;
    std::vector<std::size_t> even_counts;
    std::vector<std::size_t> first_offsets;
    std::vector<std::size_t> second_offsets;
  };

  friend detail::channel<Transport>& detail::channel_of<Transport>(const communicator&) noexcept;
  template <class T, class Work>
  friend void detail::run_bridged(const communicator<T>&, typename T::device_type::stream_type, const tensor_view&,
                                  const tensor_view&, const Work&);

  detail::channel<Transport>& link() const noexcept { return state_->link; }
  stream_type stream_of(options call) const noexcept { return call.stream.value_or(stream()); }
  static detail::call_context context(options call) noexcept { return {detail::purpose::user, call.site}; }

  template <class Work>
  void run(options call, const tensor_view& in, const tensor_view& out, const Work& work) const {
    state_->bridge.run(link(), stream_of(call), in, out, work);
  }

  void exchange(detail::operation kind, const tensor_view& out, detail::partition sent, const tensor_view& in,
                detail::partition received, int root, options call) const {
    const char* name = detail::name_of(kind);
    require_pair(name, out, in);
    const int me = link().rank();
    if (sent.count(me) != received.count(me)) {
      link().refuse(name, " sends ", sent.count(me), " elements from this rank to itself, but expects ",
                    received.count(me), "; make the counts agree");
    }
    if (overlap(out, in)) link().refuse(name, " cannot work in place; pass tensors that do not overlap");
    run(call, out, in, [&](detail::slice from, detail::slice to) {
      link().all_to_all(context(call), from, sent, to, received, kind, root);
    });
  }

  template <class T>
  T reduced(T value, reduce_op op, options call) const {
    all_reduce(host_view(&value, 1), op, call);
    return value;
  }

  template <class T>
  static tensor_view view_of_values(T* values, std::size_t count) noexcept {
    static_assert(std::is_trivially_copyable_v<T>, "only a trivially copyable value can travel between ranks");
    if constexpr (detail::has_dtype<T>) {
      return host_view(values, count);
    } else {
      return host_view(values, count * sizeof(T), dtype::u8);
    }
  }

  static tensor_view nothing_like(const tensor_view& view) noexcept {
    return {static_cast<void*>(nullptr), 0, view.type(), view.memory()};
  }

  static bool overlap(const tensor_view& a, const tensor_view& b) noexcept {
    const auto first = reinterpret_cast<std::uintptr_t>(a.data());
    const auto second = reinterpret_cast<std::uintptr_t>(b.data());
    return a.size() != 0 && b.size() != 0 && first < second + b.size_bytes() && second < first + a.size_bytes();
  }

  counts even(std::size_t count) const {
    state_->even_counts.assign(static_cast<std::size_t>(size()), count);
    return state_->even_counts;
  }

  detail::partition all_at(global_rank root, std::size_t count, std::vector<std::size_t>& offsets) const {
    return detail::all_at(root.value(), size(), count, offsets);
  }

  detail::partition deal(const char* name, counts parts, const tensor_view& whole,
                         std::vector<std::size_t>& offsets) const {
    if (parts.size() != static_cast<std::size_t>(size())) {
      link().refuse(name, " got ", parts.size(), " counts for ", size(), " ranks; give one for each rank");
    }
    offsets.assign(1, 0);
    for (const std::size_t part : parts) offsets.push_back(offsets.back() + std::min(part, SIZE_MAX - offsets.back()));
    if (offsets.back() != whole.size()) {
      link().refuse(name, " has a tensor of ", whole.size(), " elements, but the parts of the ", size(),
                    " ranks add up to ", offsets.back(), "; resize the tensor, or give counts that fill it");
    }
    return detail::partition(offsets);
  }

  void require_readable(const char* name, const tensor_view& view) const {
    if (view.data() == nullptr && view.size() != 0) {
      link().refuse(name, " got a null pointer for ", view.size(), " elements; allocate the tensor first");
    }
    if (view.memory() != memory_kind::host && view.memory() != Transport::device_type::kind) {
      link().refuse(name, " got GPU memory on a host communicator; use lockstep::cuda::connect, or a host_view");
    }
  }

  void require_writable(const char* name, const tensor_view& view) const {
    require_readable(name, view);
    if (view.read_only()) link().refuse(name, " must write to a tensor that is const; pass one that is not");
  }

  void require_rooted(const char* name, const tensor_view& view, global_rank root, bool writes) const {
    if (root.value() < 0 || root.value() >= size()) {
      link().refuse(name, " names rank ", root.value(), ", but the ranks are 0 to ", size() - 1);
    }
    writes ? require_writable(name, view) : require_readable(name, view);
  }

  void require_peer(const char* name, const tensor_view& view, global_rank peer, bool writes) const {
    require_rooted(name, view, peer, writes);
    if (peer == rank()) link().refuse(name, " names this rank itself, which would wait for ever; name another");
  }

  void require_pair(const char* name, const tensor_view& in, const tensor_view& out) const {
    require_readable(name, in);
    require_writable(name, out);
    if (in.type() != out.type()) {
      link().refuse(name, " got ", name_of(in.type()), " to read and ", name_of(out.type()),
                    " to write; use one dtype");
    }
  }

  void require_own_part(const char* name, const tensor_view& mine, const tensor_view& all,
                        detail::partition layout) const {
    const detail::slice own = layout.part_of(detail::slice_of(all), link().rank());
    if (mine.size() != own.count) {
      link().refuse(name, " has ", mine.size(), " elements on this rank, but its count says ", own.count);
    }
    if (overlap(mine, all) && mine.data() != own.data) {
      link().refuse(name, " got tensors that overlap; in place, this rank's tensor must be its own part of the whole");
    }
  }

  std::shared_ptr<state> state_;
};

namespace detail {

template <class Transport>
channel<Transport>& channel_of(const communicator<Transport>& world) noexcept {
  return world.link();
}

/// Runs `work(in, out)` as a task on slices of device memory, carrying host tensors there and back.
template <class Transport, class Work>
void run_bridged(const communicator<Transport>& world, typename Transport::device_type::stream_type stream,
                 const tensor_view& in, const tensor_view& out, const Work& work) {
  world.state_->bridge.run(world.link(), stream, in, out, work);
}

}  // namespace detail
}  // namespace lockstep
