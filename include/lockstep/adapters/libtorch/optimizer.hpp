// libtorch's own Adam, AdamW and SGD with their state shared out among the ranks, as Python's ZeroRedundancyOptimizer.
#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <unordered_set>
#include <utility>
#include <vector>

#include "lockstep/adapters/libtorch/module.hpp"
#include "lockstep/detail/libtorch/parameter_pieces.hpp"
#include "lockstep/report.hpp"

namespace lockstep::libtorch {

/// `Optimizer` is one of those three, or a class derived from one whose update treats each element by itself.
///
/// It is an `Optimizer`, with the usual groups, schedulers and `zero_grad`, but each rank keeps the state of one Wth of
/// the elements and updates only those. It borrows the `distributed_module`, after whose `backward` a rank has only
/// that part of the gradients: clip with the module's `clip_norm`, and save with `add_training_state`.
template <class Optimizer>
class sharded_optimizer final : public Optimizer, public detail::parameter_pieces, detail::shard_user {
  static constexpr bool is_sgd = std::is_base_of_v<torch::optim::SGD, Optimizer>;
  static constexpr bool is_adam = std::is_base_of_v<torch::optim::Adam, Optimizer>;
  static_assert(is_sgd || is_adam || std::is_base_of_v<torch::optim::AdamW, Optimizer>,
                "sharded_optimizer takes torch::optim::Adam, AdamW or SGD");
  using options_type =
      std::conditional_t<is_sgd, torch::optim::SGDOptions,
                         std::conditional_t<is_adam, torch::optim::AdamOptions, torch::optim::AdamWOptions>>;

 public:
  /// `trained` is what the stock optimizer takes: tensors, or groups of them. While it lives, the module is sharded,
  /// and all its trained parameters must be in such optimizers. Every rank must call it, between steps, and it blocks.
  template <class Transport, class Trained = std::vector<torch::optim::OptimizerParamGroup>>
  sharded_optimizer(distributed_module<Transport>& distributed, const Trained& trained, const options_type& chosen = {},
                    detail::call_site site = detail::call_site::here())
      : Optimizer(trained, chosen), rank_(distributed.world_.job().rank()), peers_(distributed.shard_users_) {
    distributed.set_sharding(true, site);
    cut(distributed.dense_, distributed.replica_.shards());
    update_ = [this, &distributed, site] {
      const auto& world = distributed.world_;
      // Each rank updates other elements, so the weights would agree even if the rates did not.
      ++steps_;
      if (steps_ <= 2 || steps_ % 16 == 0)
        world.require_same("the learning rate of the sharded optimizer", rates(), site);
      {
        const timed_section<Transport> timed(world, activity::optimizer, world.at(site));
        const pieces_in_groups stepped(*this);
        Optimizer::step();
      }
      distributed.replica_.gather_weights(world.at(site));
    };
    distributed.shard_users_->add(*this);
  }

  ~sharded_optimizer() override {
    if (const auto peers = peers_.lock()) peers->remove(*this);
  }

  sharded_optimizer(const sharded_optimizer&) = delete;
  sharded_optimizer& operator=(const sharded_optimizer&) = delete;

  /// Updates this rank's part, and gives every rank all the weights. Every rank must call it; on the host it blocks.
  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    if (peers_.expired()) {
      throw error(
          error_kind::usage, rank_,
          "the distributed_module of this sharded_optimizer is gone; make a new optimizer with the new module, and "
          "carry its state over in a checkpoint");
    }
    at::Tensor loss;
    if (closure) {
      const at::AutoGradMode with_gradients(true);
      loss = closure();
    }
    if (has_tripped()) {
      throw error(error_kind::usage, rank_,
                  "the gradients were scaled by their norm, as by clip_grad_norm_, but with a sharded optimizer a rank "
                  "has only a part of them; call distributed.clip_norm(limit) in its place");
    }
    update_();
    return loss;
  }

  /// These two throw a usage error, since a rank has only its part.
  void save(torch::serialize::OutputArchive& /*archive*/) const override { refuse_archive(); }
  void load(torch::serialize::InputArchive& /*archive*/) override { refuse_archive(); }

 private:
  class pieces_in_groups {
   public:
    explicit pieces_in_groups(sharded_optimizer& owner) : owner_(owner) {
      for (auto& group : owner_.param_groups()) others_.push_back(owner_.with_gradients(group.params()));
      swap();
    }
    pieces_in_groups(const pieces_in_groups&) = delete;
    pieces_in_groups& operator=(const pieces_in_groups&) = delete;
    ~pieces_in_groups() {
      swap();
      owner_.release_gradients();
    }

   private:
    void swap() noexcept {
      for (std::size_t i = 0; i < others_.size(); ++i) owner_.param_groups()[i].params().swap(others_[i]);
    }

    sharded_optimizer& owner_;
    std::vector<std::vector<at::Tensor>> others_;
  };

  void after_backward() override { lay_tripwire(); }

  void list_trained(std::unordered_set<const void*>& parameters) const override {
    for (const auto& group : this->param_groups()) {
      for (const at::Tensor& parameter : group.params()) parameters.insert(parameter.unsafeGetTensorImpl());
    }
  }

  std::string rates() const {
    std::string text;
    for (const auto& group : this->param_groups())
      text += detail::concat(text.empty() ? "" : ", ", group.options().get_lr());
    return text;
  }

  [[noreturn]] void refuse_archive() const {
    throw error(error_kind::usage, rank_,
                "torch::save and torch::load would take only this rank's part of a sharded optimizer; use "
                "lockstep::libtorch::add_training_state");
  }

  global_rank rank_;
  std::weak_ptr<detail::shard_users> peers_;
  std::function<void()> update_;
  std::uint64_t steps_ = 0;
};

}  // namespace lockstep::libtorch
