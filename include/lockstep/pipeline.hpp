// Pipelines: each rank holds some consecutive layers, and micro-batches flow through them, one forward then one
// backward.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/detail/base/stage_calls.hpp"
#include "lockstep/parameters.hpp"
#include "lockstep/report.hpp"
#include "lockstep/step.hpp"

namespace lockstep {

namespace detail {
template <class Device>
class stage_runner;
}  // namespace detail

/// What a stage's forward or backward function is given, for the length of that call. All of it is local, and a call in
/// the wrong pass or on the wrong stage throws a usage error. Tensors are on the communicator's device. Those that you
/// give are copied at once, in the order of the step's stream; those that you get are the library's.
class micro_batch {
 public:
  micro_batch(const micro_batch&) = delete;
  micro_batch& operator=(const micro_batch&) = delete;
  ~micro_batch() = default;

  /// From 0, in this step. Forward and backward each see them in rising order.
  std::size_t index() const noexcept { return stage_->index(); }
  /// Where to keep its activations until its backward: below `most_in_flight()`, and no other micro-batch's till then.
  std::size_t in_flight_index() const noexcept { return stage_->in_flight_index(); }

  /// The outputs of the stage before, with their shapes. They stay valid until this micro-batch's backward returns.
  std::size_t inputs() const noexcept { return stage_->inputs(); }
  tensor_view input(std::size_t which = 0) const { return stage_->input(which); }

  /// In forward, on every stage but the last: up to 8 tensors, of any dtype and shape, which may be empty.
  void add_output(const detail::any_tensor& output) { stage_->add_output(output); }

  /// In forward, on the last stage: what its loss is the mean or the sum over. Backward does not weigh anything itself.
  void set_weight(const weight& own) { stage_->set_weight(detail::access::state(own)); }

  /// In backward, on every stage but the last. It is not `defined` if the next stage has set none for that output.
  tensor_view output_gradient(std::size_t which = 0) const { return stage_->output_gradient(which); }

  /// In backward, on every stage but the first, with the input's size and dtype. Setting none at all is an error,
  /// unless the weight is 0 or no input has floating elements; `tensor_view()` says that there is none.
  void set_input_gradient(const detail::any_tensor& gradient, std::size_t which = 0) {
    stage_->set_input_gradient(gradient, which);
  }

  /// In backward, optional and thread-safe: this micro-batch has nothing more for the parameter's gradient. In a step's
  /// last one, that lets the replicas' reduction overlap the rest of backward.
  void ready(slot parameter) { stage_->ready(parameter.index()); }

  /// In backward, optional and thread-safe: this micro-batch has no gradient for the parameter. If none on any replica
  /// has, it is `unused` in the step's result.
  void skip(slot parameter) { stage_->skip(parameter.index()); }

 private:
  friend struct detail::access;

  explicit micro_batch(detail::stage_calls& stage) noexcept : stage_(&stage) {}

  detail::stage_calls* stage_;
};

/// Every rank must choose the same; set-up checks that.
struct pipeline_options {
  /// A promise that every weight is a `sum_over`, and that backward adds to the gradients: nothing, at a weight of 0.
  /// It spares the library a copy of them, and a pass after each micro-batch. Without it backward may add or overwrite.
  bool adds_gradients = false;
  /// For the replicas of a stage. `leaves` must be 0.
  data_parallel_options replicas;
};

/// This rank's stage, which is its rank in `stages`. It borrows the stage's tensors, which must outlive it, and needs
/// no autograd. It shares the communicators.
///
/// Every rank of all the pipelines must make each call unless its comment says otherwise. The calls block. On a GPU
/// their work is ordered on the stream, but the host waits for each micro-batch's shapes, so none can be captured in a
/// graph. An exception that leaves one of your functions fails the job. Every call throws once the job has failed.
template <class Transport>
class pipeline {
  using options = const detail::call_options<typename Transport::stream_type>&;
  using function = detail::callback<micro_batch>;

 public:
  using stream_type = typename Transport::stream_type;

  /// `replicas` joins the ranks that have the same stage, one of each pipeline; it may be this rank alone. They each
  /// take a share of the batch, and get its first rank's weights and buffers. `list` has this stage's parameters, under
  /// their names in the whole model. Fails the job if two stages have one name, since stages cannot share a weight.
  /// Blocks.
  pipeline(const communicator<Transport>& stages, const communicator<Transport>& replicas, parameters list,
           pipeline_options chosen = {}, options call = {});

  pipeline(pipeline&& other) noexcept;
  pipeline& operator=(pipeline&& other) noexcept;
  ~pipeline();

  /// Clears the gradients, calls `forward(micro_batch&)` and later `backward(micro_batch&)` for each micro-batch, and
  /// leaves in the gradients the mean over the global batch. The stages of one pipeline give the same count. A count of
  /// 0 is like `end_of_data()`, without `keep_sum`. The result's `finite` and `stop_requested` are those of all stages.
  step_result step(std::size_t micro_batches, function forward, function backward, options call = {});

  /// Only forward, as for validation. It needs no weights, and only the stages of this pipeline take part.
  void evaluate(std::size_t micro_batches, function forward, options call = {});

  /// How many micro-batches this stage may have between their forward and their backward. Local.
  std::size_t most_in_flight() const noexcept;

  /// As `data_parallel`'s, for the norm of all stages' gradients together.
  void clip_norm(double limit, options call = {});
  double norm(options call = {});

  /// As `data_parallel`'s, among this stage's replicas.
  const std::vector<shard>& shards() const noexcept;
  std::size_t shard_size() const noexcept;
  void gather_weights(options call = {});
  void synchronize_buffers(buffer_mode mode, options call = {});

  /// Where this pipeline's steps have spent their time, with each stage's idle time. Between steps. Blocks.
  step_report report(detail::call_site site = detail::call_site::here());

 private:
  friend struct detail::shard_access;

  detail::shard_lister lister() const;

  std::shared_ptr<detail::stage_runner<typename Transport::device_type>> state_;
};

template <class Transport>
inline constexpr bool detail::is_dealt_model<pipeline<Transport>> = true;

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/pipeline.ipp"
#endif
