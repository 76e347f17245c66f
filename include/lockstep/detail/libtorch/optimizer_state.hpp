// Lends a checkpoint the state of libtorch's stock optimizers, which they make at each parameter's first step.
#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/state.hpp"
#include "lockstep/detail/libtorch/parameter_pieces.hpp"

namespace lockstep::detail {

/// What an optimizer keeps for each parameter of a group.
struct state_recipe {
  using any_state = torch::optim::OptimizerParamState;

  struct field {
    const char* name;
    at::Tensor& (*of)(any_state&);
  };

  std::vector<field> fields;
  std::unique_ptr<any_state> (*make)() = nullptr;
  std::int64_t& (*steps_of)(any_state&) = nullptr;  ///< Null if it counts none.

  /// Nothing for an optimizer that is not one of these.
  static std::optional<state_recipe> of(const torch::optim::OptimizerOptions& options) {
    namespace optim = torch::optim;
    if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options))
      return of_adam<optim::AdamParamState>(adam->amsgrad());
    if (const auto* adam = dynamic_cast<const optim::AdamWOptions*>(&options))
      return of_adam<optim::AdamWParamState>(adam->amsgrad());
    if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options)) {
      using state = optim::SGDParamState;
      return start<state>().with<state, &state::momentum_buffer>("momentum_buffer", sgd->momentum() != 0);
    }
    if (const auto* rmsprop = dynamic_cast<const optim::RMSpropOptions*>(&options)) {
      using state = optim::RMSpropParamState;
      return start<state>()
          .with<state, &state::square_avg>("square_avg")
          .with<state, &state::momentum_buffer>("momentum_buffer", rmsprop->momentum() > 0)
          .with<state, &state::grad_avg>("grad_avg", rmsprop->centered());
    }
    if (dynamic_cast<const optim::AdagradOptions*>(&options) == nullptr) return std::nullopt;
    return start<optim::AdagradParamState>().with<optim::AdagradParamState, &optim::AdagradParamState::sum>("sum");
  }

 private:
  template <class State>
  static state_recipe start() {
    state_recipe recipe;
    recipe.make = []() -> std::unique_ptr<any_state> { return std::make_unique<State>(); };
    if constexpr (!std::is_same_v<State, torch::optim::SGDParamState>)
      recipe.steps_of = [](any_state& state) -> std::int64_t& { return static_cast<State&>(state).step(); };
    return recipe;
  }

  template <class State, at::Tensor& (State::*Member)() noexcept>
  state_recipe with(const char* name, bool is_kept = true) && {
    if (is_kept)
      fields.push_back({name, [](any_state& state) -> at::Tensor& { return (static_cast<State&>(state).*Member)(); }});
    return std::move(*this);
  }

  template <class State>
  static state_recipe of_adam(bool amsgrad) {
    return start<State>()
        .template with<State, &State::exp_avg>("exp_avg")
        .template with<State, &State::exp_avg_sq>("exp_avg_sq")
        .template with<State, &State::max_exp_avg_sq>("max_exp_avg_sq", amsgrad);
  }
};

/// State that does not exist is lent as zeros, with a step count of -1, and is removed again.
class optimizer_broker final : public state_broker {
 public:
  struct tracked {
    state_recipe recipe;
    std::vector<parameter_piece> pieces;
    std::int64_t steps = -1;
    bool is_frozen = false;  ///< Its state is lent as empty tensors instead, unless it has been trained.
  };

  /// Borrows the optimizer.
  explicit optimizer_broker(torch::optim::Optimizer& optimizer) : optimizer_(optimizer) {}

  /// The result stays where it is.
  tracked& track(state_recipe recipe, std::vector<parameter_piece> pieces) {
    return parameters_.emplace_back(tracked{std::move(recipe), std::move(pieces)});
  }

  /// Only while it is lent.
  at::Tensor& tensor(const at::Tensor& piece, const state_recipe::field& field) const {
    return field.of(*optimizer_.state().at(piece.unsafeGetTensorImpl()));
  }

  /// Of each group.
  std::vector<double> rates;

  void lend() override {
    rates.clear();
    for (const auto& group : optimizer_.param_groups()) rates.push_back(group.options().get_lr());
    for (tracked& each : parameters_) {
      for (const parameter_piece& piece : each.pieces) {
        auto& state = optimizer_.state()[piece.tensor.unsafeGetTensorImpl()];
        each.steps = !state ? -1 : each.recipe.steps_of != nullptr ? each.recipe.steps_of(*state) : 0;
        if (!state) state = each.recipe.make();
        for (const state_recipe::field& field : each.recipe.fields) {
          at::Tensor& kept = field.of(*state);
          if (!kept.defined() && !each.is_frozen) kept = at::zeros_like(piece.tensor);
          if (kept.defined() && kept.is_sparse()) kept = kept.to_dense();
        }
      }
    }
  }

  void take_back(bool was_loaded) override {
    for (std::size_t group = 0; was_loaded && group < rates.size(); ++group)
      optimizer_.param_groups()[group].options().set_lr(rates[group]);
    for (const tracked& each : parameters_) {
      for (const parameter_piece& piece : each.pieces) {
        void* const key = piece.tensor.unsafeGetTensorImpl();
        if (each.steps < 0) {
          optimizer_.state().erase(key);
        } else if (each.recipe.steps_of != nullptr) {
          each.recipe.steps_of(*optimizer_.state().at(key)) = each.steps;
        }
      }
    }
  }

 private:
  torch::optim::Optimizer& optimizer_;
  std::deque<tracked> parameters_;
};

/// Lends the state of a device's default generator.
class generator_broker final : public state_broker {
 public:
  explicit generator_broker(at::Device device) : generator_(at::globalContext().defaultGenerator(device)) {}

  std::string bytes;

  void lend() override {
    const std::lock_guard lock(generator_.mutex());
    const at::Tensor state = generator_.get_state();
    bytes.assign(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  }

  void take_back(bool was_loaded) override {
    if (!was_loaded) return;
    const std::lock_guard lock(generator_.mutex());
    generator_.set_state(at::from_blob(bytes.data(), {static_cast<std::int64_t>(bytes.size())}, at::kByte));
  }

 private:
  at::Generator generator_;
};

}  // namespace lockstep::detail
