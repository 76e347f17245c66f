// The training loop, in any mode and on any transport.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

#include "autograd/optimizer.hpp"
#include "common/autograd_traits.hpp"
#include "common/epochs.hpp"
#include "common/launch.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"
#include "mlp/pipelined.hpp"
#include "mlp/replicated.hpp"
#include "mlp/setup.hpp"
#include "mlp/sharded.hpp"
#include "mlp/shared_dataset.hpp"

namespace mlp {

template <class Transport, class Mode>
class training {
 public:
  training(const lockstep::communicator<Transport>& world, const settings& chosen, autograd::device& where)
      : world_(world),
        settings_(chosen),
        model_(where, architecture(chosen.hidden), *shared_dataset(world, chosen.shared), chosen.precision),
        mode_(world, chosen, model_),
        optimizer_(make_optimizer(where, chosen.shared, mode_.engine().shard_size())),
        on_gpu_(where.is_gpu()) {}

  /// Returns the exit status.
  int run() {
    lockstep::checkpoint state = trainer::open_checkpoint(world_, settings_.shared);
    name_state(state);
    trainer::training_hooks hooks;
    hooks.step = [this](const batch& samples, std::uint64_t steps_done) { step(samples, steps_done); };
    hooks.stop_requested = [this] { return last_step_ && last_step_->stop_requested(); };
    if (on_gpu_ && !scales_loss())
      hooks.stop_interval = trainer::gpu_stop_interval;  // the loss scaler reads every step anyway
    hooks.take_loss = [this] { return take_training_loss(world_, model_); };
    hooks.evaluate = [this] { return evaluate(); };
    hooks.resumed = [this] { scaler_.restore(scaler_state_); };
    hooks.saves_in_background = true;
    const auto sampler = trainer::make_sampler(mode_.sharers(), settings_.shared, model_.samples_in(split::train));
    if (!trainer::run_epochs(world_.job(), settings_.shared, sampler, state, hooks)) return trainer::stopped_status;
    world_.check();
    mode_.save();
    trainer::say(world_.job(), settings_.shared, mode_.engine().report().summary());
    return 0;
  }

 private:
  bool scales_loss() const { return settings_.precision == autograd::precision::fp16; }

  void name_state(lockstep::checkpoint& state) {
    mode_.add_weights(state);
    if (scales_loss()) state.add_value("scaler", scaler_state_);
    if (optimizer_.rule() != autograd::method::adam) return;
    state.add_value("adam.steps", optimizer_.steps());
    state.add_optimizer_state(mode_.engine(), {"adam.mean", optimizer_.mean()});
    state.add_optimizer_state(mode_.engine(), {"adam.mean_square", optimizer_.mean_square()});
  }

  void step(const batch& samples, std::uint64_t steps_done) {
    // Over the global batch, so that each sample's fp16 gradients are the same at every world size.
    const double factor = scales_loss() ? scaler_.scale() / static_cast<double>(samples.global_size()) : 1;
    const lockstep::step_result result = mode_.differentiate(samples, static_cast<float>(factor));
    last_step_ = result;
    if (scales_loss()) {
      const bool usable = scaler_.update(result.finite());
      scaler_state_ = scaler_.state();
      skipped_steps_ = usable ? 0 : skipped_steps_ + 1;
      if (skipped_steps_ == trainer::most_skipped_steps)
        throw trainer::diverged("fp16 overflowed in " + std::to_string(skipped_steps_) + " steps in a row");
      if (!usable) return;
    } else if (!on_gpu_ &&
               !result.finite()) {  // Asking would stall a GPU, so there the next save or epoch's end tells.
      throw gradients_not_finite(steps_done);
    }
    if (settings_.step.clip_norm > 0) mode_.engine().clip_norm(settings_.step.clip_norm);
    update_weights();
    mode_.gather_weights();
  }

  void update_weights() {
    const lockstep::timed_section timed(world_, lockstep::activity::optimizer);
    optimizer_.begin_step();
    mode_.update(optimizer_);
  }

  trainer::figures evaluate() {
    const auto& sharers = mode_.sharers();
    const range all{0, model_.samples_in(split::test)};
    mode_.test(all.part(static_cast<std::size_t>(sharers.rank().value()), static_cast<std::size_t>(sharers.size())));
    // In fp16 a loss overflows long before the weights are lost.
    return epoch_figures(world_, model_, mode_.own_weights(), /*loss_may_overflow=*/scales_loss());
  }

  const lockstep::communicator<Transport>& world_;
  const settings& settings_;
  network model_;
  Mode mode_;
  autograd::optimizer optimizer_;
  bool on_gpu_;
  std::optional<lockstep::step_result> last_step_;
  std::uint64_t skipped_steps_ = 0;  ///< In a row.
  lockstep::loss_scaler scaler_;
  lockstep::loss_scaler_state scaler_state_ = scaler_.state();
};

/// Returns the exit status. Every rank must call it.
template <class Transport>
int train(const lockstep::communicator<Transport>& world, const settings& chosen, autograd::device& where) {
  trainer::require_same_flags(world, chosen.shared);
  chosen.require_fit(world.size(), world.job().can_survive());
  if (world.rank() == 0) require_no_further_layer(chosen);
  try {
    if (chosen.shard_weights) return training<Transport, sharded<Transport>>(world, chosen, where).run();
    if (chosen.pipeline_stages != 0) return training<Transport, pipelined<Transport>>(world, chosen, where).run();
    return training<Transport, replicated<Transport>>(world, chosen, where).run();
  } catch (const std::bad_alloc& failure) {
    throw std::runtime_error(std::string("out of memory (") + failure.what() +
                             "); use a smaller --hidden or --batch-size, or --shard-weights on more hosts");
  }
}

}  // namespace mlp
