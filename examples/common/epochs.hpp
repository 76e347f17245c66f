// The loop round a trainer's step: where to start, when to stop, when to save and what to print.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common/options.hpp"
#include "common/progress.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/lockstep.hpp"

namespace trainer {

struct training_hooks {
  /// Takes one step. `steps_done` counts from the start of training.
  std::function<void(const lockstep::batch_sampler::batch&, std::uint64_t steps_done)> step;
  /// Waits for the steps queued so far, so that their time is counted.
  std::function<void()> wait;
  /// Gives the rest of an epoch's line: train_loss, valid_loss, valid_samples and the trainer's own.
  std::function<figures()> evaluate;
  /// Optional: runs after a checkpoint has been loaded.
  std::function<void()> resumed;
};

/// Trains until --epochs or --max-steps. `state` names the model and the optimizer, in the folder of --checkpoint; the
/// position in the data is added here. Every rank must call it.
void run_epochs(lockstep::job& job, const options& shared, std::uint64_t samples, lockstep::checkpoint& state,
                const training_hooks& hooks);

/// Fills host tensors from --init, if it was given.
void load_weights(const options& shared, const std::vector<lockstep::named_view>& weights);

/// Rank 0 writes host tensors to --save, if it was given.
void save_weights(const lockstep::job& job, const options& shared, const std::vector<lockstep::named_view>& weights);

}  // namespace trainer
