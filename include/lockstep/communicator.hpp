// Checked collectives over any transport, and groups of ranks.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "lockstep/detail/base/adapter_services.hpp"
#include "lockstep/detail/base/arguments.hpp"
#include "lockstep/job.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep {

namespace detail {
class any_comm;

const std::shared_ptr<sampler_record>& samplers_of(const any_comm& comm) noexcept;
/// `shown` is the value in words, if it has any.
void require_same(any_comm& comm, std::string_view what, const tensor_view& value, std::string_view shown,
                  call_site site);
}  // namespace detail

/// A borrowed tensor, and the rank that it goes to or comes from. Write it as `{tensor, peer}`.
struct message {
  detail::any_tensor tensor;
  global_rank peer;
};

/// A group of ranks, connected. `host::connect`, `cuda::connect` and `mpi::connect` give one of all the job's ranks,
/// and `split` gives smaller ones. Copies share one connection, which one thread uses at a time; different
/// communicators may be used from different threads at once. After its job has ended, it may only be destroyed.
///
/// A rank, a root or a peer is an index in this communicator. Errors name ranks by their number in the job.
///
/// Unless its comment says otherwise, every rank of the communicator must make each call, in the same order and with
/// the same counts, dtype and root; a difference fails the job. Every call throws once the job has failed. A bad
/// argument throws a usage error on this rank alone, before anything is sent. Tensors are borrowed. On the host a call
/// blocks until it is done. On a GPU it is ordered on the stream and returns at once, unless a tensor is in host
/// memory. The last argument may be a stream to use instead of `stream()`. Counts are in elements, one for each rank.
///
/// Elements travel in memory order. Ranks whose views state different layouts fail the job, and so a part whose layout
/// is not its whole's is refused. A flat view states none.
template <class Transport>
class communicator {
  using tensor = const detail::any_tensor&;
  using counts = const std::vector<std::size_t>&;
  using options = const detail::call_options<typename Transport::stream_type>&;

 public:
  using stream_type = typename Transport::stream_type;

  // These five are local, and do not block.
  global_rank rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }
  lockstep::job& job() const noexcept { return *job_; }
  /// The stream of calls that name none.
  stream_type stream() const noexcept;
  void set_stream(stream_type stream) noexcept;

  /// Gives this rank a new communicator of the ranks that passed the same `colour`, ordered by `key` and then by their
  /// rank here. Any int is a colour. Blocks, on a GPU too. The result starts with this one's stream, has calls and a
  /// step report of its own, can be split again, and may outlive this communicator.
  [[nodiscard]] communicator split(int colour, int key = 0, detail::call_site site = detail::call_site::here()) const;

  /// Blocks until all calls so far are done and known to have matched on every rank, or throws.
  void check(detail::call_site site = detail::call_site::here()) const;

  /// Blocks the host, on a GPU too, until every rank has arrived.
  void barrier(options call = {}) const;

  /// Replaces `inout` with its reduction over the ranks. All receive the same bits.
  void all_reduce(tensor inout, reduce_op op, options call = {}) const;

  /// Replaces the root's `inout` with the reduction, and leaves the others' alone.
  void reduce(tensor inout, reduce_op op, global_rank root, options call = {}) const;

  /// Copies the root's `inout` to the other ranks.
  void broadcast(tensor inout, global_rank root, options call = {}) const;

  /// Fills `all` with every rank's `mine`, in rank order. `mine` may be this rank's own part of `all`.
  void all_gather(tensor mine, tensor all, options call = {}) const;
  void all_gather(tensor mine, tensor all, counts parts, options call = {}) const;

  /// Reduces `all` over the ranks, and gives each its part in `mine`, which may be that part of `all`.
  void reduce_scatter(tensor all, tensor mine, reduce_op op, options call = {}) const;
  void reduce_scatter(tensor all, tensor mine, counts parts, reduce_op op, options call = {}) const;

  /// Fills the root's `all` with every rank's `mine`. On other ranks `all` and `parts` are not looked at.
  void gather(tensor mine, tensor all, global_rank root, options call = {}) const;
  void gather(tensor mine, tensor all, counts parts, global_rank root, options call = {}) const;

  /// Gives each rank its part of the root's `all`. On other ranks `all` and `parts` are not looked at.
  void scatter(tensor all, tensor mine, global_rank root, options call = {}) const;
  void scatter(tensor all, tensor mine, counts parts, global_rank root, options call = {}) const;

  /// Sends part r of `out` to rank r, and receives part r of `in` from it. The two must not overlap.
  void all_to_all(tensor out, tensor in, options call = {}) const;
  void all_to_all(tensor out, counts sent, tensor in, counts received, options call = {}) const;

  /// Only `to` takes part, by receiving. A send may wait for that, so two ranks that swap tensors use `send_receive`.
  void send(tensor out, global_rank to, options call = {}) const;

  /// Takes what `from` sends, which must have the same size and dtype.
  void receive(tensor in, global_rank from, options call = {}) const;

  /// Posts all of these together, so that none waits for another, and completes them all:
  ///
  ///     world.send_receive({{out, next}}, {{in, previous}});
  ///
  /// Only the peers take part, with any of the three calls. Messages between two ranks arrive in the order of their
  /// sends. A rank may send to itself if it receives that here too. A received tensor must overlap no other.
  void send_receive(const std::vector<message>& sends, const std::vector<message>& receives, options call = {}) const;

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

  /// The root's value, of any trivially copyable type. Blocks.
  template <class T>
  T broadcast_value(T value, global_rank root = global_rank(0), options call = {}) const {
    broadcast(detail::view_of_values(&value, 1), root, call);
    return value;
  }

  /// Every rank's value, of any trivially copyable type but bool, in rank order. Blocks.
  template <class T>
  std::vector<T> all_gather_value(const T& value, options call = {}) const {
    std::vector<T> all(static_cast<std::size_t>(size()), value);
    all_gather(detail::view_of_values(&value, 1), detail::view_of_values(all.data(), all.size()), call);
    return all;
  }

  /// Fails the job, naming `what` and a rank that is the odd one out, unless `value` is the same on every rank. It is a
  /// tensor, a number or a string, such as a data set or a digest of one. Only a hash of its bytes travels. Blocks.
  template <class T>
  void require_same(std::string_view what, const T& value, detail::call_site site = detail::call_site::here()) const {
    if constexpr (std::is_convertible_v<const T&, std::string_view>) {
      const std::string_view text = value;  // NOLINT(*-array-to-pointer-decay)
      detail::require_same(*state_, what, host_view(text.data(), text.size()), text, site);
    } else if constexpr (std::is_arithmetic_v<T>) {
      detail::require_same(*state_, what, detail::view_of_values(&value, 1), detail::concat(value), site);
    } else {
      detail::require_same(*state_, what, detail::view_of(value), {}, site);
    }
  }

 private:
  friend struct detail::access;
  friend const auto& sampler_record_of(const communicator& world) noexcept {
    return detail::samplers_of(*world.state_);
  }

  communicator(lockstep::job& job, std::shared_ptr<detail::any_comm> comm) noexcept;

  template <class T>
  T reduced(T value, reduce_op op, options call) const {
    all_reduce(host_view(&value, 1), op, call);
    return value;
  }

  std::shared_ptr<detail::any_comm> state_;
  lockstep::job* job_;
  global_rank rank_;
  int size_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/any_communicator.ipp"
#include "lockstep/detail/api/communicator.ipp"
#endif
