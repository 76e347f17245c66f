// Full sharding: each rank keeps a share of the weights, gradients and optimizer state, and holds whole only the units
// that it is using.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/base/described_model.hpp"
#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/report.hpp"
#include "lockstep/step.hpp"

namespace lockstep {

/// Names a unit: its place in the order of `sharded_parameters::add_unit`, from 0.
class unit {
 public:
  constexpr unit() noexcept = default;
  constexpr explicit unit(std::size_t index) noexcept : index_(index) {}
  constexpr std::size_t index() const noexcept { return index_; }

 private:
  std::size_t index_ = 0;
};

namespace detail {

template <class Device>
class sharded_trainer;

}  // namespace detail

/// A model as names and shapes, so that no rank needs its weights to describe it. Every rank adds the same in the same
/// order, best that of the forward pass. Nothing here communicates; `fully_sharded` checks it all.
class sharded_parameters {
 public:
  /// A unit is what is gathered at once, usually a layer or a block.
  unit add_unit(std::string name) {
    state_.units.push_back(std::move(name));
    return unit(state_.units.size() - 1);
  }

  /// A row-major parameter. Add a tied weight once, and gather its unit wherever it is used.
  template <class Extents = std::initializer_list<detail::any_extent>>
  slot add(unit owner, std::string name, const Extents& shape) {
    detail::described_parameter added{std::move(name), owner.index(), {}};
    for (const auto& extent : shape) added.shape.push_back(static_cast<std::int64_t>(extent));
    state_.parameters.push_back(std::move(added));
    return slot(state_.parameters.size() - 1);
  }

  /// The same for one that is not trained. It is sharded too, but has no gradient and is in no `shards`.
  template <class Extents = std::initializer_list<detail::any_extent>>
  slot add_frozen(unit owner, std::string name, const Extents& shape) {
    const slot added = add(owner, std::move(name), shape);
    state_.parameters.back().is_frozen = true;
    return added;
  }

 private:
  friend struct detail::access;

  detail::described_model state_;
};

/// Every rank must choose the same; set-up checks that.
struct sharding_options {
  /// fp32 or fp64: of the shards, which the optimizer updates.
  dtype type = dtype::f32;
  /// Of the weights that are gathered and the gradients that backward writes, if not `type`. Sums stay in `type`.
  std::optional<dtype> compute_type;
  /// fp32 or bf16: how gradients other than fp64 travel between GPUs and between hosts.
  dtype wire_type = dtype::f32;
};

/// A step is one or more micro-batches, each of them:
///
///     for each unit:             gather(u);  forward with value(p);  release(u);
///     begin(weight);
///     for each unit, in reverse: gather_for_backward(u);  backward with value(p) into gradient(p);  reduce(u);
///     accumulate(), or finish() after the last
///
/// It owns the shards and the buffers of the units in use, on the communicator's device, and lends views of them. It
/// never owns the loop or the optimizer. It shares the communicators.
///
/// Every rank must make each call, for the same units in the same order, unless its comment says that it is local. That
/// holds for a rank without samples too, which gives a weight of 0 and need compute nothing. A difference fails the
/// job, and the error names the ranks and their units. On the host the calls may block; on a GPU they are ordered on
/// the stream, only reading a result waits, and none can be captured in a graph. A call out of order throws a usage
/// error. Every call throws once the job has failed.
template <class Transport>
class fully_sharded {
  using options = const detail::call_options<typename Transport::stream_type>&;

 public:
  using stream_type = typename Transport::stream_type;

  /// Shards the model over `world`. The weights start as zeros: `assign` or load them, or write `own_values`. Fails the
  /// job unless all ranks have the same parameters and options. Blocks.
  fully_sharded(const communicator<Transport>& world, const sharded_parameters& list,
                const sharding_options& chosen = {}, options call = {});

  /// Shards it over `sharers`, as the ranks of one host. `replicas` joins the ranks that have the same rank in their
  /// `sharers`, and they hold the same shards. "Every rank" then means those of all these groups.
  fully_sharded(const communicator<Transport>& sharers, const communicator<Transport>& replicas,
                const sharded_parameters& list, const sharding_options& chosen = {}, options call = {});

  fully_sharded(fully_sharded&& other) noexcept;
  fully_sharded& operator=(fully_sharded&& other) noexcept;
  ~fully_sharded();

  /// Between steps, sets a parameter to the first rank's `whole`, of any floating dtype, on the host or the device.
  /// The other ranks' is not looked at, and may be `tensor_view()`. Blocks.
  void assign(slot parameter, const detail::any_tensor& whole, options call = {});

  /// Makes the unit's weights whole until `release`, and starts to fetch the unit that is expected next. Several units
  /// may be held at once, and one several times; it is fetched only if it is not held already.
  void gather(unit used, options call = {});
  void release(unit used, options call = {});

  /// Starts a micro-batch's backward pass. `own` says how much this rank's gradients of it count.
  void begin(const weight& own, options call = {});

  /// Like `gather`, and gives the unit gradients of zero, which backward may overwrite or add to.
  void gather_for_backward(unit used, options call = {});

  /// Adds the unit's gradients to their owners' shards, while the next unit computes, and releases it. A unit may be
  /// reduced any number of times in a pass, as for a tied weight.
  void reduce(unit used, options call = {});

  /// Ends a micro-batch that is not the step's last.
  void accumulate(options call = {});

  /// Ends the last, and leaves in `own_gradients` this rank's part of the mean over the global batch. No unit may be
  /// held.
  step_result finish(options call = {});

  /// A parameter's whole value, read-only, while its unit is held. The address changes with each use. Local.
  tensor_view value(slot parameter) const;

  /// Its whole gradient, to write between `gather_for_backward` and `reduce`. A parameter for which no rank with
  /// samples has asked is `unused` in the step's result. Local.
  tensor_view gradient(slot parameter);

  /// As `data_parallel`'s, for the norm of the whole model's gradient.
  void clip_norm(double limit, options call = {});
  double norm(options call = {});

  /// What this rank updates: flat views of `shard_size()` elements, which never move. Change the values only between
  /// steps, while no unit is held; see `discard_prefetched`. Local.
  tensor_view own_values() const noexcept;
  tensor_view own_gradients() const noexcept;

  /// Between steps: a pass that ends early, as of one of two towers, may have fetched a unit that is not used yet. Call
  /// this before you change the values then. Otherwise its use fails the job, if a sample of the shard has changed.
  void discard_prefetched(options call = {});

  /// Which elements of which parameters those are, at most one shard for each; `state_offset` is its place in both
  /// views, and in the optimizer's state. Local.
  const std::vector<shard>& shards() const noexcept;
  std::size_t shard_size() const noexcept { return own_values().size(); }

  /// Where the steps of `world` or `sharers` have spent their time, and what to change. Between steps. Blocks.
  step_report report(detail::call_site site = detail::call_site::here());

 private:
  friend struct detail::access;
  friend struct detail::shard_access;

  detail::shard_lister lister() const;

  std::shared_ptr<detail::sharded_trainer<typename Transport::device_type>> state_;
};

template <class Transport>
inline constexpr bool detail::is_dealt_model<fully_sharded<Transport>> = true;

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/sharded.ipp"
#endif
