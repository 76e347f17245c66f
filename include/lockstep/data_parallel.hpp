// Makes a training loop data-parallel: after a step, every rank holds the mean gradient of the global batch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/parameters.hpp"
#include "lockstep/report.hpp"
#include "lockstep/step.hpp"

namespace lockstep {

namespace detail {
template <class Device>
class trainer;
}  // namespace detail

/// It borrows the tensors, which must outlive it, and never owns the loop or the optimizer. It shares the communicator,
/// which may be any group of the job's ranks; "every rank" and "rank 0" below are that group's.
///
/// Every rank must make each call unless its comment says that it is local. On the host the calls block, but for
/// `begin`, `ready` and `skip`; on a GPU they are ordered on the stream, and only reading a result waits. A call out of
/// order or a bad tensor throws a usage error that names the parameter. Every call throws once the job has failed.
template <class Transport>
class data_parallel {
  using options = const detail::call_options<typename Transport::stream_type>&;

 public:
  using stream_type = typename Transport::stream_type;

  /// Gives each rank rank 0's weights and buffers. Fails the job unless all have the same parameters and options.
  /// Blocks.
  data_parallel(const communicator<Transport>& world, parameters list, data_parallel_options chosen = {},
                options call = {});
  data_parallel(data_parallel&& other) noexcept;
  data_parallel& operator=(data_parallel&& other) noexcept;
  ~data_parallel();

  /// Replaces each gradient with the weighted mean over all ranks. Call it after backward.
  step_result synchronize(const weight& own, options call = {});

  /// Starts a step whose communication overlaps backward. Call it before backward, and `finish` after.
  void begin(const weight& own, options call = {});

  /// This gradient is final, and must not be touched until `finish`. Local, optional and thread-safe.
  void ready(slot parameter, options call = {});

  /// This rank has no gradient for the parameter in this step, or in this micro-batch or leaf,
  /// whatever the buffer holds. Local and thread-safe; it needs no `begin`.
  void skip(slot parameter, options call = {});

  /// This rank cannot complete its gradients, as when backward runs out of memory. Call it at any time before `finish`
  /// or `synchronize`, and then call that: on every rank its result is `dropped`. Local and thread-safe. A step in a
  /// CUDA graph cannot be dropped.
  void drop_step();

  /// Readies the remaining gradients, and completes the step.
  step_result finish(options call = {});

  /// Adds one micro-batch's gradients to sums that the library keeps, in fp32 or wider; clear or
  /// overwrite the gradients before the next. The last micro-batch goes to `synchronize` or `begin`
  /// instead. Local: ranks may have different numbers of micro-batches.
  void accumulate(const weight& own, options call = {});

  /// This rank's leaves of a global batch, in reproducible mode. Local; valid until the next call.
  const std::vector<leaf>& leaves(std::size_t global_batch_size);

  /// Takes the gradients of one leaf alone. Add each of `leaves` in order, then call `finish`. Local.
  void add_leaf(const leaf& added, const weight& own, options call = {});

  /// After a step, scales the gradients by min(1, limit / (norm + 1e-6)), the norm being that of all
  /// of them together. Gradients that overflowed are left as they are.
  void clip_norm(double limit, options call = {});

  /// The last step's gradient norm, before clipping. It waits for a GPU. Local after `clip_norm`.
  double norm(options call = {});

  /// What this rank updates: its share with `shard_optimizer`, else every parameter whole. With
  /// `shard_optimizer`, a step leaves the rest of the gradients undefined. Local; changes in `rebind`.
  const std::vector<shard>& shards() const noexcept;
  /// The elements in all of `shards`. Local.
  std::size_t shard_size() const noexcept;

  /// After updating `shards`, gives every rank all the weights. Does nothing without `shard_optimizer`.
  void gather_weights(options call = {});

  /// Makes the buffers equal on all ranks, as before evaluating or saving. Integers are always copied from rank 0.
  void synchronize_buffers(buffer_mode mode, options call = {});

  /// Sets up again between steps, after parameters were frozen, unfrozen or resized. Slots are now
  /// those of `list`, so the options' `order` is dropped unless new options are given. Blocks.
  void rebind(parameters list, options call = {});
  void rebind(parameters list, data_parallel_options chosen, options call = {});

  /// Like `rebind`, after every rank has resized parameters and their gradients alike, but it copies no weight or
  /// buffer. `list` has the same slots; a view in it must be of the new memory. Fails the job if the ranks' sizes
  /// differ, or their weights unless `replica_check` is `ignore`. Not for `shard_optimizer`. Blocks.
  void resize(parameters list, options call = {});

  /// Where the communicator's steps have spent their time, and what to change. Call it between steps. Blocks.
  step_report report(detail::call_site site = detail::call_site::here());

 private:
  friend struct detail::access;
  template <class AnyTransport, class WholeBatch>
  friend gradient_comparison compare_with_one_rank(data_parallel<AnyTransport>& replica, WholeBatch&& whole_batch);

  friend struct detail::shard_access;
  friend struct detail::adapter_access;

  std::uint64_t finished_steps() const noexcept;
  bool is_dropping() const noexcept;
  gradient_comparison compare(const std::function<void()>& whole_batch);
  detail::shard_lister lister() const;

  std::shared_ptr<detail::trainer<typename Transport::device_type>> state_;
};

/// Lets you prove your own integration: do N ranks compute the gradient that one would?
///
/// Call it right after a step. `whole_batch()` must leave in the gradients the mean over the whole
/// global batch, computed on this rank alone and without `ready`; they are zero when it starts. The
/// step's result is put back afterwards. It allows for `clip_norm`, and a `shared_batch_norm` that `whole_batch` calls
/// keeps to this rank's values. Local: it blocks, copies the gradients to the host, and with
/// `shard_optimizer` looks at this rank's shards.
template <class Transport, class WholeBatch>
gradient_comparison compare_with_one_rank(data_parallel<Transport>& replica, WholeBatch&& whole_batch) {
  return replica.compare([&] { whole_batch(); });
}

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/data_parallel.ipp"
#endif
