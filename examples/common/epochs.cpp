#include "common/epochs.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/checkpoint/safetensors.hpp"

namespace trainer {
namespace {

const lockstep::named_view* first_not_finite(const std::vector<lockstep::named_view>& weights) {
  for (const lockstep::named_view& tensor : weights) {
    if (tensor.view.type() != lockstep::dtype::f32) continue;
    const auto* const values = static_cast<const float*>(tensor.view.data());
    if (!std::all_of(values, values + tensor.view.size(), [](float value) { return std::isfinite(value); }))
      return &tensor;
  }
  return nullptr;
}

class epoch_loop {
 public:
  epoch_loop(lockstep::job& job, const options& shared, const lockstep::batch_sampler& sampler,
             lockstep::checkpoint& state, const training_hooks& hooks)
      : job_(job),
        options_(shared),
        state_(state),
        hooks_(hooks),
        sampler_(sampler),
        progress_(job, shared),
        order_{sampler.samples(), shared.no_shuffle ? 0U : 1U, shared.no_shuffle ? 0 : shared.seed} {}

  bool run() {
    if (sampler_.samples() == 0) throw std::runtime_error("the data set has no training samples");
    if (!options_.checkpoint.empty() || job_.can_survive()) resume();
    // A job that was cut short between a commit and its epoch's line still owes that line.
    const bool is_at_line = finished() || position_.samples_consumed == 0;
    if (is_at_line && !has_recovered_) loss_ = {};
    const bool owes_line = is_at_line && loss_.samples != 0;
    if (owes_line || (finished() && !has_recovered_))
      report(position_.epoch + (position_.samples_consumed == 0 ? 0 : 1), 0);
    while (!finished() && !stopped_) train_epoch();
    if (!options_.checkpoint.empty()) save();
    return !stopped_;
  }

 private:
  bool finished() const { return position_.epoch >= options_.epochs || steps_ >= options_.max_steps; }

  bool is_time_to_save() const { return options_.checkpoint_every != 0 && steps_ % options_.checkpoint_every == 0; }

  /// Where a line of figures is due, the commit follows that.
  bool is_time_to_commit() const {
    return job_.can_survive() && steps_ % options_.commit_every == 0 && !finished() && !stopped_ &&
           position_.samples_consumed != 0;
  }

  /// About SIGTERM, at the same steps on every rank. A save and an epoch's end wait for the device anyway.
  bool is_time_to_ask() const {
    if (options_.checkpoint.empty() || finished()) return false;
    return steps_ % hooks_.stop_interval == 0 || is_time_to_save() || position_.samples_consumed == 0;
  }

  static std::string describe(const std::array<std::uint64_t, 3>& order) {
    return std::to_string(order[0]) + " samples and " +
           (order[1] == 0 ? "--no-shuffle" : "--seed " + std::to_string(order[2]));
  }

  void resume() {
    const auto order_now = order_;
    state_.add_value("trainer.steps", steps_);
    state_.add_value("trainer.epoch", position_.epoch);
    state_.add_value("trainer.samples_consumed", position_.samples_consumed);
    state_.add({"trainer.order", order_});
    state_.add_value("trainer.loss", loss_);
    state_.make_optional("trainer.loss");
    // A run that is told to take no step may read a folder that it cannot write, or that another job does.
    if (!finished() && !options_.checkpoint.empty()) state_.prepare();
    const std::optional<lockstep::loaded_checkpoint> loaded = state_.load();
    if (!loaded) return;
    if (order_ != order_now) {
      throw std::runtime_error("the checkpoint " + options_.checkpoint + " was saved with " + describe(order_) +
                               ", and this run has " + describe(order_now) + "; match them, or use another folder");
    }
    has_recovered_ = loaded->from_commit;
    if (!has_recovered_) saved_at_ = steps_;
    if (hooks_.resumed) hooks_.resumed();
    say(job_, options_,
        "resumed from " + (has_recovered_ ? "memory" : options_.checkpoint) + " after step " + std::to_string(steps_) +
            (has_recovered_ ? ", committed" : ", saved") + " at world size " + std::to_string(loaded->world_size));
    // The disk may be lost with rank 0's host.
    if (!has_recovered_) state_.commit();
  }

  void take_loss() {
    const loss_total since = hooks_.take_loss();
    loss_.sum += since.sum;
    loss_.samples += since.samples;
  }

  /// The epoch's loss so far is part of the state, so that its line counts each sample once, whichever ranks are lost.
  void keep_loss() {
    if (job_.can_survive()) take_loss();
  }

  void start_save() {
    keep_loss();
    hooks_.saves_in_background ? state_.save_async() : state_.save();
    saved_at_ = steps_;
  }

  /// Returns once the state as it is now is on disk.
  void save() {
    saved_at_ == steps_ ? state_.wait() : state_.save();
    saved_at_ = steps_;
  }

  /// The save comes before the validation, which the scheduler's grace may not outlast.
  void stop() {
    stopped_ = true;
    keep_loss();
    save();
    progress_.erase_bar();
    say(job_, options_,
        "stopped by SIGTERM: saved step " + std::to_string(steps_) + " in " + options_.checkpoint +
            "; the same command resumes");
  }

  void train_epoch() {
    const std::uint64_t epoch = position_.epoch;
    const auto start = std::chrono::steady_clock::now();
    for (const auto& batch : sampler_.epoch(epoch, position_.samples_consumed)) {
      progress_.advance(epoch + 1, position_.samples_consumed, sampler_.samples());
      hooks_.step(batch, steps_);
      ++steps_;
      position_ = batch.next_position();
      if (is_time_to_ask() && hooks_.stop_requested()) {
        stop();
      } else if (is_time_to_save()) {
        start_save();
      }
      if (is_time_to_commit()) {
        keep_loss();
        state_.commit();
      }
      if (finished() || stopped_) break;
    }
    take_loss();
    report(epoch + 1, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }

  void report(std::uint64_t epoch, double seconds) {
    figures line{{"epoch", epoch},
                 {"steps", steps_},
                 {"world_size", static_cast<std::uint64_t>(job_.size())},
                 {"seconds", seconds},
                 {"train_loss", loss_.samples == 0 ? std::nan("") : loss_.sum / loss_.samples}};
    for (auto& figure : hooks_.evaluate()) line.push_back(std::move(figure));
    progress_.print(line);
    loss_ = {};
    state_.commit();
  }

  lockstep::job& job_;
  const options& options_;
  lockstep::checkpoint& state_;
  const training_hooks& hooks_;
  const lockstep::batch_sampler& sampler_;
  progress progress_;
  std::array<std::uint64_t, 3> order_;  ///< What decides the order of samples: their number, shuffling and the seed.
  lockstep::sampler_position position_;
  std::uint64_t steps_ = 0;
  std::optional<std::uint64_t> saved_at_;
  loss_total loss_;  ///< That no line has had yet.
  bool has_recovered_ = false;
  bool stopped_ = false;
};

}  // namespace

bool run_epochs(lockstep::job& job, const options& shared, std::uint64_t samples, lockstep::checkpoint& state,
                const training_hooks& hooks) {
  return run_epochs(job, shared, make_sampler(job, shared, samples), state, hooks);
}

bool run_epochs(lockstep::job& job, const options& shared, const lockstep::batch_sampler& sampler,
                lockstep::checkpoint& state, const training_hooks& hooks) {
  return epoch_loop(job, shared, sampler, state, hooks).run();
}

void require_finite(const std::vector<lockstep::named_view>& weights) {
  if (const auto* tensor = first_not_finite(weights)) throw diverged(tensor->name + " is not finite");
}

void load_weights(const options& shared, const std::vector<lockstep::named_view>& weights) {
  if (shared.init.empty()) return;
  lockstep::load_safetensors(shared.init, weights);
  if (const auto* tensor = first_not_finite(weights)) {
    throw std::runtime_error("--init " + shared.init + ": its \"" + tensor->name + "\" holds NaN or infinity");
  }
}

void save_weights(const lockstep::job& job, const options& shared, const std::vector<lockstep::named_view>& weights) {
  if (job.rank() != 0 || shared.save.empty()) return;
  require_finite(weights);
  lockstep::save_safetensors(shared.save, weights, {{"format", "pt"}});
}

}  // namespace trainer
