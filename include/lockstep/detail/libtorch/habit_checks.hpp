// Names the habits from Python, or from one process, that would give each rank a model of its own.
#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/detail/libtorch/accumulation_hook.hpp"
#include "lockstep/detail/libtorch/gradient_watch.hpp"
#include "lockstep/detail/libtorch/graph_survey.hpp"
#include "lockstep/detail/libtorch/norm_conversion.hpp"

namespace lockstep::detail {

/// `steps` is always the number that the replica has finished, by whichever call.
template <class Transport>
class habit_checks {
 public:
  /// Borrows `world`.
  habit_checks(const torch_world<Transport>& world, torch::nn::Module& module, on_drift action)
      : world_(world),
        action_(world.size() == 1 ? on_drift::ignore : action),
        passes_(backward_passes::of(world.comm)),
        plain_exchanges_(passes_->plain_exchanges()),
        dense_(action_ != on_drift::ignore, [this](const std::string& name) { report_plain_backward(name); }),
        sparse_(action_ != on_drift::ignore, [this](const std::string& name) { report_plain_backward(name); }),
        outsiders_(action_ != on_drift::ignore, [this](const std::string& name) {
          world_.warn(
              name,
              " is trained, but the distributed_module does not synchronise it, as it was not a trained parameter of "
              "the module when that was made; unless you see to that yourself, register or unfreeze it, and make a new "
              "one");
        }) {
    for (const auto& item : module.named_parameters()) names_.emplace(item.value().unsafeGetTensorImpl(), item.key());
    for_each_batch_norm(module, [&](const std::string& name, auto& layer) {
      norms_.push_back({name, layer.weak_from_this(), &layer.running_mean});
    });
  }

  /// From a hook outside the module's own passes.
  void note_plain_gradient(const at::Tensor& parameter, bool is_sparse, std::uint64_t steps) {
    if (world_.size() == 1 || is_working_alone(world_.comm)) return;
    catch_up(steps);
    (is_sparse ? sparse_ : dense_).note(parameter, [&] { return name_of(parameter); });
    const std::lock_guard lock(mutex_);
    const std::uint64_t now = passes_->plain_exchanges();
    if (std::exchange(plain_exchanges_, now) != now) after_plain_exchange_ = parameter.grad();
  }

  /// After a step.
  void note_result(const std::vector<at::Tensor>& parameters) {
    for (const at::Tensor& each : parameters) {
      if (each.grad().defined())
        results_.push_back({&each, weak_tensor(each.grad().getIntrusivePtr()), each.grad()._version()});
    }
  }

  /// Before a pass that would weigh the last step's result again, if that is still there.
  void require_cleared(bool refuses) {
    if (!refuses && (has_named_result_ || action_ == on_drift::ignore)) return;
    // Zeroing through `data()` leaves no trace but the zeros. Once that is the habit, one gradient stands for all.
    if (zeroes_unseen_ && results_.size() > 1) results_.erase(results_.begin(), results_.end() - 1);
    for (const result& last : std::exchange(results_, {})) {
      const at::Tensor& gradient = last.parameter->grad();
      if (gradient.unsafeGetTensorImpl() != last.gradient._unsafe_get_target() || gradient._version() != last.version)
        continue;
      zeroes_unseen_ = !gradient.any().template item<bool>();
      if (zeroes_unseen_) continue;
      const std::string problem =
          name_of(*last.parameter) +
          " still has the last step's gradient, which this step would weigh wrongly; call the module's "
          "zero_grad() between steps, and within one step give all losses but the last to `accumulate`, or pass their "
          "sum";
      if (refuses) world_.refuse(problem);
      has_named_result_ = true;
      return world_.warn(problem);
    }
  }

  void before_pass(const at::Tensor& loss, const weight_data& own, std::uint64_t steps) {
    results_.clear();
    catch_up(steps);
    dense_.look();
    sparse_.look();
    dense_.forget();
    sparse_.forget();
    outsiders_.release_unowned();
    plain_exchanges_ = passes_->plain_exchanges();
    const at::Tensor plain = std::exchange(after_plain_exchange_, {});
    if (own.is_mean && plain.defined() && plain.use_count() > 1 && plain.any().item<bool>()) {
      world_.refuse(
          "a plain loss.backward() went through synchronised batch-norm or all_gather, which then take the loss for a "
          "sum, and this step's weight is a mean; call distributed.accumulate(loss, weight) in its place");
    }
    if (!loss.defined() && own.has_data && shares_layers()) {
      world_.refuse(
          "`backward` got an undefined loss, but the module has synchronised batch-norm, which needs every rank; run "
          "the model on a batch of no rows, and pass that loss");
    }
    if (action_ != on_drift::ignore && !has_named_norm_) look_for_stock_norm();
  }

  void after_pass(const graph_survey& graph) {
    if (action_ == on_drift::ignore) return;
    for (const at::Tensor* leaf : graph.leaves()) {
      if (!accumulation_hook::is_on(*leaf)) outsiders_.note(*leaf, [&] { return name_of(*leaf); });
    }
  }

  std::string name_of(const at::Tensor& tensor) const {
    const auto found = names_.find(tensor.unsafeGetTensorImpl());
    return found != names_.end() ? concat("parameter '", found->second, "'")
                                 : c10::str("a tensor of shape ", tensor.sizes());
  }

  /// As the module goes.
  void conclude(std::uint64_t steps) {
    catch_up(steps);
    outsiders_.release_unowned();
    for (gradient_watch* each : {&dense_, &sparse_, &outsiders_}) each->look();
  }

 private:
  struct norm {
    std::string name;
    std::weak_ptr<torch::nn::Module> layer;
    const at::Tensor* running_mean;
  };

  using weak_tensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct result {
    const at::Tensor* parameter;
    weak_tensor gradient;  // so that no later gradient gets its address
    std::int64_t version;
  };

  /// Whether the module has a layer that will communicate in forward and backward.
  bool shares_layers() const {
    for (const norm& each : norms_) {
      if (is_training(each) && norm_mark::on(*each.running_mean) != nullptr) return world_.size() > 1;
    }
    return false;
  }

  static bool is_training(const norm& each) {
    const auto layer = each.layer.lock();
    return layer && layer->is_training();
  }

  /// A step that the program made on the replica itself has synchronised the dense gradients.
  void catch_up(std::uint64_t steps) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(steps_, steps) == steps) return;
    dense_.forget();
    if (!std::exchange(after_plain_exchange_, {}).defined() || std::exchange(has_named_exchange_, true)) return;
    world_.warn(
        "a plain loss.backward() went through synchronised batch-norm or all_gather, which is right only if the step's "
        "weight is sum_over; call distributed.backward(loss, weight) in its place");
  }

  void look_for_stock_norm() {
    for (const norm& each : norms_) {
      if (!is_training(each) || norm_mark::on(*each.running_mean) != nullptr) continue;
      has_named_norm_ = true;
      if (world_.rank() != 0) return;
      return world_.warn("batch-norm '", each.name,
                         "' takes its statistics over each rank's own samples, so the result depends on the number of "
                         "ranks; call lockstep::libtorch::convert_sync_batch_norm(world, module)");
    }
  }

  void report_plain_backward(const std::string& name) const {
    const char* const problem =
        " was updated with this rank's gradient alone, so unless that is the same on all, the ranks now train separate "
        "models; call "
        "distributed.backward(loss, weight) in place of the last loss.backward() before each optimizer.step()";
    if (action_ != on_drift::fail) return world_.warn(name, problem);
    const error mistake(error_kind::mismatch, world_.job().rank(), name + problem);
    world_.job().fail(mistake);
    throw error(mistake);
  }

  const torch_world<Transport>& world_;
  on_drift action_;
  std::shared_ptr<backward_passes> passes_;
  std::unordered_map<const void*, std::string> names_;
  std::vector<norm> norms_;

  std::mutex mutex_;
  std::uint64_t steps_ = 0;
  std::uint64_t plain_exchanges_;
  at::Tensor after_plain_exchange_;  // a gradient from such a pass, which the program may since have cleared
  bool has_named_exchange_ = false;
  bool has_named_norm_ = false;
  std::vector<result> results_;
  bool zeroes_unseen_ = false;
  bool has_named_result_ = false;
  gradient_watch dense_;
  gradient_watch sparse_;
  gradient_watch outsiders_;
};

}  // namespace lockstep::detail
