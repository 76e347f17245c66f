// What the trainers on libtorch share: their flags, their devices, and the step.
#pragma once

#include <ATen/Parallel.h>
#include <malloc.h>
#include <torch/utils.h>
#include <zlib.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/connect.hpp"
#include "common/epochs.hpp"
#include "common/fused_adam.hpp"
#include "common/launch.hpp"
#include "common/step_options.hpp"
#include "lockstep/adapters/libtorch/checkpoint.hpp"
#ifdef TRAINER_HAS_MPI
#include "lockstep/mpi/communicator.hpp"
#endif
#ifdef TRAINER_HAS_CUDA
#include "common/gpus.hpp"
#endif

namespace trainer {

struct torch_options : options {
  step_options step;
};

/// Runs `train(world, device)` on every rank, on CPUs or GPUs, and returns the exit status.
template <class Train>
int launch_on_libtorch(int argc, char** argv, command_line& flags, options& shared, const Train& train,
                       const std::function<void()>& check = {}) {
  // Every step frees and allocates the same large tensors, which glibc would map and fault in anew.
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  const auto start = [&](const auto& world, at::Device device) {
    at::set_num_threads(world.job().threads());
    require_same_flags(world, shared);
    return train(world, device);
  };
  backends built;
  built.host = [&](lockstep::job& job) { return start(connect_cpus(job), at::kCPU); };
#ifdef TRAINER_HAS_MPI
  built.mpi = [&](lockstep::job& job) { return start(lockstep::mpi::connect(job), at::kCPU); };
#endif
#ifdef TRAINER_HAS_CUDA
  built.cuda = [&](lockstep::job& job) {
    const gpu_world gpus = connect_gpus(job);
    return start(gpus.world, at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(gpus.device)));
  };
#endif
  built.cuda_needs = "nvcc, NCCL and a libtorch for CUDA";
  return launch(argc, argv, flags, shared, built, check);
}

/// For a run that is short of memory: the largest tensors go back to the system, where they would leave holes in the
/// heap.
inline void return_large_tensors() {
  ::mallopt(M_MMAP_MAX, 1 << 16);
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
}

/// Of the bytes of a vector or a string, and those that gave `before`.
template <class Values>
std::uint32_t digest_of(const Values& values, std::uint32_t before = 0) {
  return static_cast<std::uint32_t>(
      ::crc32_z(before, reinterpret_cast<const Bytef*>(values.data()), values.size() * sizeof values[0]));
}

/// This rank's part of the samples from `begin` to `end`.
template <class World>
std::pair<std::int64_t, std::int64_t> share_of(const World& world, std::int64_t begin, std::int64_t end) {
  const std::int64_t rank = world.rank().value();
  return {begin + (end - begin) * rank / world.size(), begin + (end - begin) * (rank + 1) / world.size()};
}

inline lockstep::data_parallel_options replica_options(const step_options& chosen) {
  lockstep::data_parallel_options options;
  options.shard_optimizer = chosen.shard_optimizer;
  options.wire_type = chosen.wire_type();
  return options;
}

/// `Parallel` is the model's `distributed_module` or `fully_sharded_module`. It borrows all that it is given.
template <class Transport, class Parallel>
class torch_training {
  static constexpr bool is_replicated = std::is_same_v<Parallel, lockstep::libtorch::distributed_module<Transport>>;

 public:
  /// The mean loss of the samples with these indices, of which there may be none.
  using loss_function = std::function<at::Tensor(const at::Tensor& indices)>;

  torch_training(const lockstep::communicator<Transport>& world, at::Device device, torch::nn::Module& model,
                 Parallel& distributed, const torch_options& chosen)
      : world_(world), device_(device), model_(model), chosen_(chosen), distributed_(distributed) {
    optimizer_ = chosen.optimizer == "sgd" ? make_optimizer<torch::optim::SGD>() : make_optimizer<fused_adam>();
    if (type_ == at::kHalf) distributed_.use_loss_scaler(scaler_);
  }

  /// Returns false if SIGTERM stopped it. `validate` gives an epoch's figures from valid_loss on.
  /// A checkpoint must have the same `digest` of the data and the model's settings.
  bool run(std::uint64_t samples, std::uint32_t digest, const loss_function& loss_of,
           const std::function<figures()>& validate) {
    lockstep::checkpoint state = open_checkpoint(world_, chosen_);
    lockstep::libtorch::add_training_state(state, weights(), *optimizer_);
    state.add_value("scaler", scaler_);
    std::uint32_t saved_digest = digest;
    state.add_value("trainer.digest", saved_digest);
    if (!chosen_.checkpoint.empty()) require_same_optimizer(state);

    training_hooks hooks;
    hooks.step = [&](const auto& batch, std::uint64_t steps_done) { step(batch, steps_done, loss_of); };
    hooks.stop_requested = [&] { return last_step_ && last_step_->stop_requested(); };
    hooks.take_loss = [&] {
      const auto sum = std::exchange(loss_sum_, at::zeros({}, at::kDouble)).template item<double>();
      return total_over(world_, sum, std::exchange(trained_, 0));
    };
    hooks.evaluate = [&] { return evaluate(validate); };
    hooks.resumed = [&] {
      if (saved_digest != digest) refuse_checkpoint("other data, or another configuration of the model");
      optimizer_->param_groups()[0].options().set_lr(chosen_.learning_rate);
    };
    if (device_.is_cuda()) hooks.stop_interval = gpu_stop_interval;
    if (!run_epochs(world_.job(), chosen_, samples, state, hooks)) return false;
    if constexpr (is_replicated) {
      say(world_.job(), chosen_, distributed_.replica().report().summary());
    } else {
      say(world_.job(), chosen_, distributed_.report().summary());
    }
    return true;
  }

 private:
  /// What has the tensors that this rank keeps.
  const auto& weights() const {
    if constexpr (is_replicated) {
      return model_;
    } else {
      return distributed_;
    }
  }

  template <class Stock>
  std::unique_ptr<torch::optim::Optimizer> make_optimizer() {
    if constexpr (is_replicated) {
      if (chosen_.step.shard_optimizer) {
        return std::make_unique<lockstep::libtorch::sharded_optimizer<Stock>>(distributed_, model_.parameters(),
                                                                              chosen_.learning_rate);
      }
    }
    return std::make_unique<Stock>(weights().parameters(), chosen_.learning_rate);
  }

  [[noreturn]] void refuse_checkpoint(const std::string& what) const {
    throw std::runtime_error("the checkpoint " + chosen_.checkpoint + " was saved with " + what +
                             "; match it, or use another folder");
  }

  void require_same_optimizer(lockstep::checkpoint& state) const {
    const std::optional<lockstep::checkpoint_contents> saved = state.contents();
    if (!saved) return;
    const auto is_moment = [](const auto& each) { return each.name.rfind("optimizer.exp_avg.", 0) == 0; };
    const std::string used = std::any_of(saved->tensors.begin(), saved->tensors.end(), is_moment) ? "adam" : "sgd";
    if (used != chosen_.optimizer) refuse_checkpoint("--optimizer " + used);
  }

  /// Micro-batches are cut from the global batch, so that batch-norm sees the same ones on any number of ranks.
  void step(const lockstep::batch_sampler::batch& batch, std::uint64_t steps_done, const loss_function& loss_of) {
    const auto size = static_cast<std::int64_t>(batch.global_size());
    const auto parts =
        static_cast<std::int64_t>(std::min<std::uint64_t>(chosen_.step.micro_batches, batch.global_size()));
    optimizer_->zero_grad();
    for (std::int64_t part = 0; part < parts; ++part) {
      const auto [begin, end] = share_of(world_, size * part / parts, size * (part + 1) / parts);
      std::vector<std::int64_t> indices(static_cast<std::size_t>(end - begin));
      for (std::size_t i = 0; i < indices.size(); ++i)
        indices[i] = static_cast<std::int64_t>(batch.global(static_cast<std::size_t>(begin) + i));
      at::Tensor loss;
      {
        const lockstep::libtorch::autocast precision(device_, type_);
        loss = loss_of(at::tensor(indices).to(device_, /*non_blocking=*/true));
      }
      if (part + 1 < parts) distributed_.accumulate(loss, lockstep::mean_over(indices.size()));
      if (part + 1 == parts) last_step_ = distributed_.backward(loss, lockstep::mean_over(indices.size()));
      if (begin != end) loss_sum_ = loss_sum_ + loss.detach().to(at::kDouble) * (end - begin);
      trained_ += indices.size();
    }
    require_progress(steps_done + 1);
    if (chosen_.step.clip_norm > 0) distributed_.clip_norm(chosen_.step.clip_norm);
    optimizer_->step();
  }

  /// Asking would stall a GPU, so without a loss scaler the next save or epoch's end tells there.
  void require_progress(std::uint64_t step) {
    if (device_.is_cuda() && type_ != at::kHalf) return;
    overflows_ = last_step_->finite() ? 0 : overflows_ + 1;
    if (overflows_ == (type_ == at::kHalf ? most_skipped_steps : 1))
      throw diverged("the gradients of step " + std::to_string(step) + " are not finite");
  }

  figures evaluate(const std::function<figures()>& validate) {
    const at::NoGradGuard no_grad;
    for (const at::Tensor& parameter : weights().parameters()) {
      if (!parameter.isfinite().all().item<bool>()) throw diverged("the weights are not finite");
    }
    const lockstep::libtorch::autocast precision(device_, type_);
    model_.eval();
    figures line = validate();
    model_.train();
    return line;
  }

  const lockstep::communicator<Transport>& world_;
  at::Device device_;
  torch::nn::Module& model_;
  const torch_options& chosen_;
  at::ScalarType type_ = chosen_.step.precision == "fp16"   ? at::kHalf
                         : chosen_.step.precision == "bf16" ? at::kBFloat16
                                                            : at::kFloat;
  lockstep::loss_scaler scaler_;
  Parallel& distributed_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::optional<lockstep::step_result> last_step_;
  std::uint64_t overflows_ = 0;  ///< In a row.
  at::Tensor loss_sum_ = at::zeros({}, at::kDouble);
  std::uint64_t trained_ = 0;
};

}  // namespace trainer
