// A stage's messages to its neighbours, and what all stages must know of a step.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "lockstep/detail/device/step_numbers.hpp"
#include "lockstep/detail/group/device_comm.hpp"
#include "lockstep/detail/pipeline/parcel.hpp"

namespace lockstep::detail {

struct step_outcome {
  double non_finite;
  double ranks_stopping;
};

struct offer_outcome_program {
  const step_numbers* numbers;
  step_outcome* outcome;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    *outcome = {static_cast<double>(numbers->non_finite), numbers->ranks_stopping};
  }
};

struct take_outcome_program {
  step_numbers* numbers;
  const step_outcome* outcome;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    numbers->non_finite = outcome->non_finite != 0 ? 1 : 0;
    numbers->ranks_stopping = outcome->ranks_stopping;
  }
};

/// Its operations are called outside tasks.
template <class Device>
class stage_link {
 public:
  using stream_type = typename Device::stream_type;

  /// Borrows `stages`.
  explicit stage_link(device_comm<Device>& stages)
      : stages_(stages), outcome_(stages.device().allocate(sizeof(step_outcome))) {}

  /// Sends `out` to a neighbour and receives `in` from it, together. Either may be null. The neighbour makes the
  /// matching call, so neither send waits for the other. The host waits for the headers, on a GPU too.
  void exchange(int neighbour, const parcel<Device>* out, parcel<Device>* in, const stage_call& own, stream_type stream,
                call_site site) {
    const global_rank peer(neighbour);
    const call_context context{purpose::pipeline, site};
    const tensor_view sent = out != nullptr ? view_of_values(&out->header(), 1) : tensor_view();
    const tensor_view received = in != nullptr ? view_of_values(&in->header(), 1) : tensor_view();
    message_batch& batch = stages_.messages().start("a pipeline");
    if (out != nullptr) batch.add_send(sent, peer);
    if (in != nullptr) batch.add_receive(received, peer);
    stages_.send_receive(context, stream);

    if (in != nullptr) {
      require_same_call(in->header().call, own, neighbour);
      in->make_room(stages_.device());
    }
    batch.start("a pipeline");
    bool has_data = false;
    for (std::size_t which = 0; out != nullptr && which < out->size(); ++which) {
      if ((*out)[which].size() == 0) continue;
      batch.add_send((*out)[which], peer);
      has_data = true;
    }
    for (std::size_t which = 0; in != nullptr && which < in->size(); ++which) {
      if ((*in)[which].size() == 0) continue;
      batch.add_receive((*in)[which], peer);
      has_data = true;
    }
    if (has_data) stages_.send_receive(context, stream);
  }

  /// On every stage, once its own gradients are reduced. Each learns whether any has overflowed, or has had SIGTERM.
  void share_outcome(step_numbers* numbers, stream_type stream, call_site site) {
    if (stages_.size() == 1) return;
    Device& device = stages_.device();
    auto* const outcome = static_cast<step_outcome*>(outcome_.data());
    device.enqueue(stream, [&] {
      device.run(offer_outcome_program{numbers, outcome});
      stages_.all_reduce({purpose::step_finish, site}, {outcome, sizeof *outcome / sizeof(double), dtype::f64},
                         reduce_op::max);
      device.run(take_outcome_program{numbers, outcome});
    });
  }

 private:
  static std::string describe(const stage_call& made) {
    return concat(made.is_evaluation != 0 ? "`evaluate`" : "`step`", " with ", made.micro_batches,
                  made.micro_batches == 1 ? " micro-batch" : " micro-batches");
  }

  void require_same_call(const stage_call& theirs, const stage_call& own, int neighbour) const {
    if (theirs.micro_batches == own.micro_batches && theirs.is_evaluation == own.is_evaluation) return;
    const group& members = stages_.group();
    members.monitor().raise(error(error_kind::mismatch, members.job_rank(),
                                  concat("stage ", members.rank(), " called ", describe(own), ", but stage ", neighbour,
                                         " (rank ", members.job_rank(neighbour).value(), ") called ", describe(theirs),
                                         members.suffix(), "; the stages of a pipeline must make the same calls")));
  }

  device_comm<Device>& stages_;
  typename Device::memory outcome_;
};

}  // namespace lockstep::detail
