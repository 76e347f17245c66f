// What Python's GradScaler does round a step, for a module that may have been given a loss scaler.
#pragma once

#include <cstdint>
#include <utility>

#include "lockstep/detail/libtorch/exchange.hpp"
#include "lockstep/detail/libtorch/streams.hpp"
#include "lockstep/loss_scaler.hpp"

namespace lockstep::detail {

class loss_scaling {
 public:
  /// Borrows the scaler. Blocks.
  template <class Transport>
  void use(const torch_world<Transport>& world, loss_scaler& scaler, call_site site) {
    world.require_same("the loss scale", scaler.scale(), site);
    scaler_ = &scaler;
  }

  bool is_on() const noexcept { return scaler_ != nullptr; }

  weight scaled(const weight& own) const {
    return is_on() ? own.with_loss_scale(access::state(own).loss_scale * scaler_->scale()) : own;
  }

  at::Tensor scaled(const at::Tensor& loss) const {
    return is_on() ? loss.to(wide_type_of(loss)) * scaler_->scale() : loss;
  }

  /// Returns whether the optimizer should run.
  template <class Transport>
  bool update(const torch_world<Transport>& world, bool is_finite, std::uint64_t step) {
    const double before = scaler_->scale();
    if (scaler_->update(is_finite)) return true;
    if (scaler_->scale() == before && world.rank() == 0 && !std::exchange(has_named_floor_, true)) {
      world.warn("step ", step, " overflowed at the lowest loss scale, so the loss itself is not finite, and steps ",
                 "are skipped while it stays so; lower the learning rate, or compute in bf16");
    }
    return false;
  }

 private:
  loss_scaler* scaler_ = nullptr;
  bool has_named_floor_ = false;
};

}  // namespace lockstep::detail
