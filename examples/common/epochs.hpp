// The loop round a trainer's step: where to start, when to stop, when to save or commit, and what to print.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/options.hpp"
#include "common/progress.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/lockstep.hpp"

namespace trainer {

/// The exit status of a run that SIGTERM stopped, as a shell reports a process that it ended.
inline constexpr int stopped_status = 143;

struct diverged : std::runtime_error {
  explicit diverged(const std::string& symptom)
      : std::runtime_error("training diverged; lower --lr (" + symptom + ")") {}
};

struct loss_total {
  double sum = 0;
  double samples = 0;
};

/// Of every rank's summed loss, whatever their order. Every rank must call it.
template <class Transport>
loss_total total_over(const lockstep::communicator<Transport>& world, double sum, std::uint64_t samples) {
  lockstep::mean_metric loss;
  loss.add(sum, samples);
  loss = loss.merged(world);
  return {loss.sum(), loss.count()};
}

struct training_hooks {
  /// Takes one step. `steps_done` counts from the start of training.
  std::function<void(const lockstep::batch_sampler::batch&, std::uint64_t steps_done)> step;
  /// Whether any step so far carried a SIGTERM. It is asked only with --checkpoint.
  std::function<bool()> stop_requested;
  /// The most steps between two such questions, for a trainer that must wait for a GPU to answer. Equal on all ranks.
  std::uint64_t stop_interval = 1;
  /// The training loss over all ranks since it was last taken. It waits for the steps queued so far.
  std::function<loss_total()> take_loss;
  /// Gives the rest of an epoch's line: valid_loss, valid_samples and the trainer's own. It throws
  /// `diverged` if training has.
  std::function<figures()> evaluate;
  /// Optional: runs after a checkpoint has been loaded.
  std::function<void()> resumed;
  /// Training goes on while --checkpoint-every writes, at the price of a copy of the state in host memory.
  bool saves_in_background = false;
};

/// The checkpoint of --checkpoint and --keep-checkpoints. It never takes NaN or infinity.
template <class Transport>
lockstep::checkpoint open_checkpoint(const lockstep::communicator<Transport>& world, const options& shared) {
  return {world, shared.checkpoint, {shared.keep_checkpoints, /*require_finite=*/true}};
}

/// Trains until --epochs or --max-steps and returns true, or until SIGTERM and returns false. `state` names the model
/// and the optimizer; the position in the data is added here. Every rank must call it.
[[nodiscard]] bool run_epochs(lockstep::job& job, const options& shared, std::uint64_t samples,
                              lockstep::checkpoint& state, const training_hooks& hooks);

/// The order of samples that the flags ask for, dealt to the ranks of a job or a communicator.
template <class World>
lockstep::batch_sampler make_sampler(const World& world, const options& shared, std::uint64_t samples) {
  return {world, samples, shared.batch_size, {shared.seed, !shared.no_shuffle}};
}

/// `run_epochs` for ranks that share a batch with only some of the job's, as a pipeline's stages do.
[[nodiscard]] bool run_epochs(lockstep::job& job, const options& shared, const lockstep::batch_sampler& sampler,
                              lockstep::checkpoint& state, const training_hooks& hooks);

/// Throws `diverged` if one of these fp32 host tensors holds NaN or infinity.
void require_finite(const std::vector<lockstep::named_view>& weights);

/// Fills host tensors from --init, if it was given. Throws if they are not finite.
void load_weights(const options& shared, const std::vector<lockstep::named_view>& weights);

/// Rank 0 writes host tensors to --save, if it was given. Throws instead if they are not finite.
void save_weights(const lockstep::job& job, const options& shared, const std::vector<lockstep::named_view>& weights);

}  // namespace trainer
