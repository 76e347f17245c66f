// Turns the gradients of a stage's micro-batches into the mean over the global batch, with its replicas.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "lockstep/detail/engine/trainer.hpp"

namespace lockstep::detail {

template <class Device>
class stage_gradients {
 public:
  using stream_type = typename Device::stream_type;

  /// With `adds`, backward adds each micro-batch's sum to the gradients. Else the library takes them after each.
  stage_gradients(std::shared_ptr<device_comm<Device>> replicas, bool adds)
      : replica_(std::move(replicas)), adds_(adds) {
    replica_.current().wants_overflow = true;  // Another stage may ask.
  }

  trainer<Device>& replica() noexcept { return replica_; }
  const trainer<Device>& replica() const noexcept { return replica_; }

  void start_step(stream_type stream) {
    clear(stream);
    total_ = {};
    skips_.assign(replica_.bound().model().size(), 0);
    is_first_ = true;
  }

  /// Why a micro-batch of this step cannot have this weight, or null.
  const char* objection_to(const weight_data& own) const noexcept {
    if (!adds_) return nullptr;
    if (own.is_mean && own.has_data)
      return "`adds_gradients` needs losses that are sums, and sum_over; for a mean_over, turn that option off";
    if (!is_first_ && own.amount != 0 && total_.amount != 0 && own.loss_scale != total_.loss_scale)
      return "`adds_gradients` needs one loss scale for all micro-batches of a step";
    return nullptr;
  }

  void before_backward(const weight_data& own, bool is_last, stream_type stream, call_site site) {
    weight_data sum = own;
    sum.is_mean = false;
    sum.amount += total_.amount;
    sum.has_data = own.has_data || (!is_first_ && total_.has_data);
    if (own.amount == 0) sum.loss_scale = total_.loss_scale;
    total_ = sum;
    is_first_ = false;
    if (is_last) replica_.begin(adds_ ? total_ : own, stream, site);
  }

  void after_backward(const weight_data& own, bool is_last, stream_type stream) {
    if (is_last || adds_) return;
    replica_.accumulate(own, stream);
    clear(stream);
  }

  /// Thread-safe for different parameters. Added gradients can be passed over only if all `micro_batches` have skipped
  /// them.
  void skip(std::size_t parameter, std::size_t micro_batch, std::size_t micro_batches, stream_type stream) {
    if (adds_ && parameter < skips_.size()) {
      if (skips_[parameter] == micro_batch) ++skips_[parameter];
      if (skips_[parameter] != micro_batches) return;
    }
    replica_.reducer().skip(parameter, stream);
  }

  step_result finish(stream_type stream, call_site site) {
    const weight no_micro_batches = end_of_data();
    if (!is_first_) return replica_.finish(stream, site);
    return replica_.synchronize(access::state(no_micro_batches), stream, site);
  }

 private:
  void clear(stream_type stream) {
    const bound_model& model = replica_.bound().model();
    Device& device = replica_.comm().device();
    device.enqueue(stream, [&] {
      for (std::size_t index = 0; index < model.size(); ++index) {
        const slice gradient = model.gradient(index);
        if (gradient.data != nullptr) device.fill(gradient.data, 0, gradient.bytes());
      }
    });
  }

  trainer<Device> replica_;
  bool adds_;
  weight_data total_;  ///< Of the step's micro-batches so far, as one sum.
  bool is_first_ = true;
  std::vector<std::size_t> skips_;  ///< How many of the first micro-batches have skipped each parameter.
};

}  // namespace lockstep::detail
