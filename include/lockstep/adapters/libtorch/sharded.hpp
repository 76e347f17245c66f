// Shards a torch::nn::Module's weights, gradients and optimizer state, as Python's fully_shard does. It includes the
// rest of the adapter; "lockstep/adapters/libtorch/checkpoint.hpp" saves and loads such a module.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/adapters/libtorch.hpp"
#include "lockstep/detail/libtorch/gradient_diversion.hpp"
#include "lockstep/detail/libtorch/loss_scaling.hpp"
#include "lockstep/detail/libtorch/shard_gradient_checks.hpp"
#include "lockstep/detail/libtorch/sharded_parameter.hpp"
#include "lockstep/detail/libtorch/starting_values.hpp"
#include "lockstep/detail/libtorch/unit_timeline.hpp"
#include "lockstep/sharded.hpp"

namespace lockstep {
namespace detail {
struct checkpoint_extension;
}  // namespace detail

namespace libtorch {

/// The sibling of `distributed_module` for a model that outgrows a device. Call `add_unit` for each block as it is
/// built, and `shard` for the whole model. From then on a parameter has its elements only inside its unit's `run`, and
/// libtorch throws an error that says so at any other use. The optimizer gets `parameters()` of this object.
///
/// Every rank must make each call, for the same units in the same order, unless its comment says that it is local. That
/// holds for evaluation, and for a rank without samples. On the host the calls block. On a GPU they are ordered on
/// libtorch's current stream. A call out of order throws a usage error. It shares the communicators and the module's
/// tensors, which do not get their memory back when it is destroyed.
template <class Transport>
class fully_sharded_module {
  using call_site = detail::call_site;

 public:
  /// Local. The parameters' dtype is the default `compute_type`, and if that is fp64 so is `type`.
  explicit fully_sharded_module(const communicator<Transport>& world, const sharding_options& options = {})
      : world_(world), options_(options) {}

  /// Shards over `sharers`, and holds the same shards along `replicas`, as `fully_sharded` does. Local.
  fully_sharded_module(const communicator<Transport>& sharers, const communicator<Transport>& replicas,
                       const sharding_options& options = {})
      : world_(sharers), replicas_(std::in_place, replicas), options_(options) {}

  fully_sharded_module(const fully_sharded_module&) = delete;
  fully_sharded_module& operator=(const fully_sharded_module&) = delete;

  /// Makes a unit of a submodule that has been initialised. Its parameters give up their memory at once, and each rank
  /// keeps a slice of rank 0's values. Units may be nested. Blocks.
  void add_unit(const torch::nn::Module& part, call_site site = call_site::here()) {
    if (model_) world_.refuse("`add_unit` came after `shard`; add every unit first");
    if (numbers_.count(&part) != 0) return;
    start_->take(part, site);
    numbers_.emplace(&part, units_.size());
    units_.push_back({part.name()});
  }

  /// Ends the set-up, and gives every rank its shards of rank 0's parameters, and its buffers, on the communicator's
  /// device. The parameters that are in no unit, or in several, form the unit of `module` itself. All parameters become
  /// contiguous and of the `compute_type`. Blocks.
  void shard(torch::nn::Module& module, call_site site = call_site::here()) {
    if (model_) world_.refuse("`shard` was called twice; give each model a fully_sharded_module of its own");
    const sharded_parameters list = describe(module);
    const at::ScalarType type = choose_types();
    model_ = replicas_ ? std::make_shared<model_type>(world_, *replicas_, list, options_, world_.at(site))
                       : std::make_shared<model_type>(world_, list, options_, world_.at(site));
    for (detail::sharded_parameter& each : parameters_) {
      model_->assign(each.place, start_->give(each.whole, site), world_.at(site));
      hollow_out(each, type);
    }
    start_.reset();
    cut_shards();
    for (auto& buffer : buffers_) {
      if (buffer.second.device() != world_.device) buffer.second.set_data(buffer.second.to(world_.device));
      world_.broadcast(buffer.second, global_rank(0), world_.at(site));
      if (replicas_) replicas_->broadcast(buffer.second, global_rank(0), world_.at(site));
    }
    find_first_ranks(site);
    checks_.emplace(replicas_ && world_.size() == 1 ? *replicas_ : world_, module, on_drift::warn);
  }

  /// Returns `forward()`, during which the parameters of `part`, a unit or the whole module, are whole and may be read.
  /// Unless gradients are off, the next `backward` or `accumulate` gathers them again where it needs them. Calls may be
  /// nested, and a unit may run any number of times.
  template <class Forward>
  decltype(auto) run(const torch::nn::Module& part, Forward&& forward, call_site site = call_site::here()) {
    use bracket(*this, part, site);
    if constexpr (std::is_void_v<std::invoke_result_t<Forward>>) {
      std::forward<Forward>(forward)();
      bracket.end();
    } else {
      auto result = std::forward<Forward>(forward)();
      bracket.end();
      return result;
    }
  }

  /// Differentiates the loss of the calls of `run` since the last `backward` or `accumulate`, and leaves this rank's
  /// part of the mean over the global batch in the `grad()` of `parameters()`. That is undefined for a parameter which
  /// no rank used. A rank without samples gives a weight of 0, and a loss that may be undefined. If autograd throws,
  /// the job fails.
  step_result backward(const at::Tensor& loss, const weight& own, call_site site = call_site::here()) {
    differentiate(loss, own, site);
    const step_result step = model_->finish(world_.at(site));
    ++steps_;
    has_accumulated_ = false;
    is_applied_ = !scaling_.is_on() || scaling_.update(world_, step.finite(), steps_);
    for (detail::sharded_parameter& each : parameters_) {
      if (each.is_frozen) continue;
      // Asking the step would make the host wait for a GPU.
      const bool is_used = std::exchange(each.is_used_here, false) || !step.unused(each.place);
      each.whole.mutable_grad() = each.no_gradient.tensor();
      if (!is_used || !is_applied_) continue;
      each.shard.mutable_grad() = each.shard_gradient;
      result_checks_.note(each.name, each.shard);
    }
    result_checks_.after_step(steps_);
    return step;
  }

  /// The same for each micro-batch but the last; each gives its own weight. The sums are sharded too.
  void accumulate(const at::Tensor& loss, const weight& own, call_site site = call_site::here()) {
    differentiate(loss, own, site);
    model_->accumulate(world_.at(site));
    has_accumulated_ = true;
  }

  /// In place of `clip_grad_norm_`, after `backward`. Returns the norm before clipping, for which it waits for a GPU.
  /// After a step that was skipped, that is 0.
  double clip_norm(double limit, call_site site = call_site::here()) {
    if (steps_ == 0 || has_accumulated_)
      world_.refuse("`clip_norm` works on a step's gradients; call it after `backward`");
    if (!is_applied_) return 0;
    model_->clip_norm(limit, world_.at(site));
    result_checks_.after_step(steps_);
    return model_->norm(world_.at(site));
  }

  /// As `distributed_module`'s. The shards stay in fp32, so the `compute_type` may be fp16. Blocks.
  void use_loss_scaler(loss_scaler& scaler, call_site site = call_site::here()) {
    scaling_.use(world_, scaler, site);
    if (replicas_) scaling_.use(*replicas_, scaler, site);
  }

  /// For an optimizer that treats each element by itself: this rank's shard of each of the module's parameters, a tied
  /// one once. Each is [n, 1, ...], with as many dimensions as its parameter; n is 0 where this rank has none of it or
  /// it is frozen. Local.
  std::vector<at::Tensor> parameters() const { return named_parameters().values(); }

  torch::OrderedDict<std::string, at::Tensor> named_parameters() const {
    require_sharded();
    torch::OrderedDict<std::string, at::Tensor> shards;
    for (const detail::sharded_parameter& each : parameters_) shards.insert(each.name, each.shard);
    return shards;
  }

  /// As `fully_sharded`'s: call it before you change `parameters()` after a `run` that no `backward` has followed.
  void discard_prefetched(call_site site = call_site::here()) {
    require_sharded();
    model_->discard_prefetched(world_.at(site));
  }

  /// Where the steps have spent their time, and what to change. Between steps. Blocks.
  step_report report(call_site site = call_site::here()) {
    require_sharded();
    return model_->report(site);
  }

 private:
  friend struct detail::checkpoint_extension;
  friend struct detail::shard_access;

  using model_type = fully_sharded<Transport>;

  /// One call of `run`. If that throws, the unit is let go and the use forgotten.
  class use {
   public:
    use(fully_sharded_module& owner, const torch::nn::Module& part, call_site site)
        : owner_(owner), unit_(owner.number_of(part)), site_(site), events_(owner.timeline_.size()) {
      const detail::module_unit& used = owner_.units_[unit_];
      is_open_ = !used.is_held && !used.parameters.empty();
      if (!is_open_) return;
      owner_.require_unchanged(unit_);
      owner_.model_->gather(unit(unit_), owner_.world_.at(site_));
      owner_.lend(unit_);
      if (is_recorded_) owner_.timeline_.note(unit_, /*is_end=*/false);
    }
    use(const use&) = delete;
    use& operator=(const use&) = delete;

    ~use() {
      if (!is_open_) return;
      try {
        owner_.timeline_.truncate(events_);
        release();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job has the cause
      }
    }

    void end() {
      if (!std::exchange(is_open_, false)) return;
      if (is_recorded_) owner_.timeline_.note(unit_, /*is_end=*/true);
      release();
      owner_.require_unwritten(unit_);
    }

   private:
    void release() {
      owner_.take_back(unit_);
      at::autocast::clear_cache();  // it would collect a cast of every unit
      owner_.model_->release(unit(unit_), owner_.world_.at(site_));
    }

    fully_sharded_module& owner_;
    std::size_t unit_;
    call_site site_;
    std::size_t events_;
    detail::one_thread_autograd on_this_thread_;  // for a gradient penalty, whose nodes must be numbered with the rest
    bool is_recorded_ = at::GradMode::is_enabled();
    bool is_open_ = false;
  };

  void require_sharded() const {
    if (!model_) world_.refuse("this fully_sharded_module has no model yet; call `shard(model)` after `add_unit`");
  }

  /// For weight files: the shards, and the buffers, of which the first rank's count.
  detail::shard_lister lister() const {
    require_sharded();
    const int copy_of = world_.rank() == 0 ? first_replica_ : first_sharer_;
    return [shards = detail::shard_access::lister(*model_), buffers = buffers_, copy_of] {
      detail::shard_listing listing = shards();
      for (auto [name, buffer] : buffers) {
        const tensor_view whole = detail::view_of(buffer);
        const tensor_view flat = whole.subview(0, whole.size());
        listing.tensors.push_back({{slot(), 0, whole.size()}, name, whole, [flat] { return flat; }, copy_of});
      }
      return listing;
    };
  }

  sharded_parameters describe(const torch::nn::Module& module) {
    if (!numbers_.emplace(&module, 0).second)
      world_.refuse("the whole model is a unit by itself; give `add_unit` only its parts");
    detail::unit_finder finder{numbers_, units_};
    finder.visit(module, "", 0);
    sharded_parameters list;
    for (const detail::module_unit& each : units_) {
      if (!each.is_found)
        world_.refuse("a ", each.name, " that `add_unit` got is no part of the model; register it before `shard`");
      list.add_unit(each.name);
    }
    for (auto& [name, tensor] : detail::tensors_of(module)) {
      const auto owner = finder.owners.find(tensor.unsafeGetTensorImpl());
      if (owner == finder.owners.end()) {
        buffers_.emplace_back(name, tensor);
        continue;
      }
      start_->require_shardable(name, tensor);
      const bool is_frozen = !tensor.requires_grad();
      const slot place = is_frozen ? list.add_frozen(unit(owner->second), name, tensor.sizes())
                                   : list.add(unit(owner->second), name, tensor.sizes());
      units_[owner->second].parameters.push_back(parameters_.size());
      parameters_.push_back({name, tensor, place, owner->second, is_frozen});
    }
    if (parameters_.empty()) world_.refuse("the model has no parameters to shard; register them before `shard`");
    return list;
  }

  at::ScalarType choose_types() {
    const detail::sharded_parameter& first = parameters_.front();
    if (first.whole.scalar_type() == at::kDouble) options_.type = dtype::f64;
    if (!options_.compute_type) {
      for (const detail::sharded_parameter& each : parameters_) {
        if (each.whole.scalar_type() == first.whole.scalar_type()) continue;
        world_.refuse("parameters '", first.name, "' and '", each.name,
                      "' differ in dtype, and all are gathered in one; name it in sharding_options::compute_type");
      }
      options_.compute_type = detail::dtype_from_torch(first.whole.scalar_type());
    }
    return detail::torch_type_of(*options_.compute_type);
  }

  void hollow_out(detail::sharded_parameter& each, at::ScalarType type) {
    const std::string subject = "parameter '" + each.name + "' ";
    each.memory = {each.whole.sizes(), type, world_.device, subject + "is sharded; " + advice_for(each)};
    each.whole.mutable_grad().reset();
    each.whole.set_data(each.memory.tensor());
    if (each.is_frozen) return;
    each.no_gradient = {each.whole.sizes(), type, world_.device,
                        subject +
                            "has its gradient in shards; give the optimizer sharded.parameters(), and call "
                            "sharded.backward and sharded.clip_norm in place of libtorch's own"};
    trained_.emplace(each.whole.unsafeGetTensorImpl(), &each);
    hooks_.emplace_back(each.whole, each.name, [this, &each](const at::Tensor& whole) {
      if (whole.grad().defined()) add_gradient(each, std::exchange(whole.mutable_grad(), {}));
    });
  }

  std::string advice_for(const detail::sharded_parameter& each) const {
    return detail::concat(
        "read it, and views of it, only inside sharded.run of ",
        each.unit == 0 ? units_[0].name : "unit '" + units_[each.unit].name + "'",
        ". Give each loss to sharded.backward or sharded.accumulate before the next forward; give the optimizer "
        "sharded.parameters(), which is also the way to change it; give `sharded` itself to save_safetensors, "
        "load_safetensors and add_training_state; and set its dtype with compute_type");
  }

  void find_first_ranks(call_site site) {
    const int own = world_.job().rank().value();
    first_sharer_ = world_.broadcast_value(own, global_rank(0), world_.at(site));
    const int first = replicas_ ? replicas_->broadcast_value(own, global_rank(0), world_.at(site)) : own;
    first_replica_ = first == own ? detail::no_rank : first;
  }

  void cut_shards() {
    const at::TensorOptions options = at::device(world_.device).dtype(detail::torch_type_of(options_.type));
    for (detail::sharded_parameter& each : parameters_) {
      each.shard = at::empty({0}, options);
      each.shard_gradient = at::empty({0}, options);
    }
    for (const lockstep::shard& own : model_->shards()) {
      if (own.size == 0) continue;
      // The optimizer may outlive this object.
      const auto part_of = [&](const tensor_view& flat) {
        return at::from_blob(
            static_cast<char*>(flat.data()) + own.state_offset * options.dtype().itemsize(),
            {static_cast<std::int64_t>(own.size)}, [kept = model_](void* /*memory*/) {}, options);
      };
      detail::sharded_parameter& each = parameters_[own.parameter.index()];
      each.shard = part_of(model_->own_values());
      each.shard_gradient = part_of(model_->own_gradients());
      each.offset = static_cast<std::int64_t>(own.offset);
    }
    for (detail::sharded_parameter& each : parameters_) {
      // Programs choose weight decay by the number of dimensions.
      std::vector<std::int64_t> shape(static_cast<std::size_t>(std::max<std::int64_t>(each.whole.dim(), 1)), 1);
      shape[0] = each.shard.numel();
      each.shard.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
      each.shard_gradient.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
      each.shard.set_requires_grad(!each.is_frozen);
      by_shard_.emplace(each.shard.unsafeGetTensorImpl(), &each);
    }
  }

  std::size_t number_of(const torch::nn::Module& part) const {
    require_sharded();
    const auto found = numbers_.find(&part);
    if (found == numbers_.end())
      world_.refuse("`run` got a ", part.name(), " that is no unit; give it the whole model, or what `add_unit` got");
    if (is_in_pass_ && !units_[found->second].is_held)
      world_.refuse("`run` was called during backward; put the function that recomputes a unit inside its `run`");
    return found->second;
  }

  void require_unchanged(std::size_t used) const {
    for (const std::size_t index : units_[used].parameters) {
      const detail::sharded_parameter& each = parameters_[index];
      const bool has_changed_role =
          each.shard.requires_grad() == each.is_frozen || (each.is_frozen && each.whole.requires_grad());
      if (each.memory.is_behind(each.whole) && !has_changed_role) continue;
      world_.refuse("parameter '", each.name,
                    "' was frozen, unfrozen or given other memory after `shard`; build the model anew, and carry its "
                    "weights over in a weight file");
    }
  }

  void require_unwritten(std::size_t used) const {
    for (const std::size_t index : units_[used].parameters) {
      const detail::sharded_parameter& each = parameters_[index];
      if (each.whole._version() == each.version) continue;
      world_.refuse("parameter '", each.name,
                    "' was written inside `run`, where it is a copy, as an Embedding with max_norm does; change "
                    "sharded.parameters() between steps");
    }
  }

  void lend(std::size_t used) {
    units_[used].is_held = true;
    for (const std::size_t index : units_[used].parameters) {
      detail::sharded_parameter& each = parameters_[index];
      each.memory.lend(model_->value(each.place).data());
      each.version = each.whole._version();
    }
  }

  void take_back(std::size_t used) {
    units_[used].is_held = false;
    for (const std::size_t index : units_[used].parameters) parameters_[index].memory.take_back();
  }

  /// The program's own hooks on a parameter must see the sum of its terms.
  bool divert(const at::Tensor& leaf, const at::Tensor& term) {
    const auto found = trained_.find(leaf.unsafeGetTensorImpl());
    if (found == trained_.end() || !detail::accumulation_hook::is_alone_on(leaf)) return false;
    add_gradient(*found->second, term);
    return true;
  }

  void add_gradient(detail::sharded_parameter& each, const at::Tensor& gradient) {
    if (!is_in_pass_ || !units_[each.unit].is_held)
      world_.refuse("parameter '", each.name, "' got a gradient that cannot reach its shards; ", advice_for(each));
    if (!has_samples_) return;
    each.is_used_here = each.is_used_here || is_weight_known_;
    void* const sums = model_->gradient(each.place).data();
    if (gradient.numel() != 0) at::from_blob(sums, each.whole.sizes(), each.whole.options()).add_(gradient);
  }

  void differentiate(const at::Tensor& loss, const weight& own, call_site site) {
    require_sharded();
    if (std::any_of(units_.begin(), units_.end(), [](const auto& each) { return each.is_held; }))
      world_.refuse("`backward` or `accumulate` was called inside `run`; return the loss from that first");
    result_checks_.before_pass();
    checks_->before_pass(loss, detail::access::state(own), steps_);
    for (const detail::sharded_parameter& each : parameters_) {
      each.whole.mutable_grad().reset();
      each.shard.mutable_grad().reset();
    }
    const weight scaled = scaling_.scaled(own);
    has_samples_ = !detail::access::state(own).is_known_zero();
    is_weight_known_ = detail::access::state(own).on_device == nullptr;
    graph_.look_behind(loss);
    require_no_shard_behind();
    model_->begin(scaled, world_.at(site));
    is_in_pass_ = true;
    try {
      const detail::backward_passes::scope weighed(*passes_, {scaled, site}, /*on_this_thread=*/true);
      const detail::gradient_diversion diverted(
          graph_.nodes(), [this](const at::Tensor& leaf, const at::Tensor& term) { return divert(leaf, term); });
      timeline_.replay(
          graph_.nodes(),
          [&] {
            if (loss.defined()) scaling_.scaled(loss).backward();
          },
          [&](const detail::unit_timeline::event& undone) { undo(undone, site); });
    } catch (const std::exception& failure) {
      abandon_pass(failure);
      throw;
    }
    is_in_pass_ = false;
    checks_->after_pass(graph_);
  }

  void require_no_shard_behind() const {
    for (const at::Tensor* const leaf : graph_.leaves()) {
      const auto found = by_shard_.find(leaf->unsafeGetTensorImpl());
      if (found == by_shard_.end()) continue;
      world_.refuse(
          "the loss is computed from this rank's shard of '", found->second->name,
          "', whose gradient would be lost; compute that term from the module's parameter inside `run`, or use "
          "the optimizer's weight decay");
    }
  }

  void undo(const detail::unit_timeline::event& undone, call_site site) {
    if (undone.is_end) {
      model_->gather_for_backward(unit(undone.unit), world_.at(site));
      lend(undone.unit);
    } else {
      take_back(undone.unit);
      model_->reduce(unit(undone.unit), world_.at(site));
    }
  }

  /// The other ranks are waiting for this one's gradients.
  void abandon_pass(const std::exception& failure) {
    is_in_pass_ = false;
    for (std::size_t each = 0; each < units_.size(); ++each) take_back(each);
    const auto* const ours = dynamic_cast<const error*>(&failure);
    const auto* const theirs = dynamic_cast<const c10::Error*>(&failure);
    const char* const cause = theirs != nullptr ? theirs->what_without_backtrace() : failure.what();
    world_.job().fail(ours != nullptr
                          ? *ours
                          : error(error_kind::usage, world_.job().rank(), detail::concat("backward threw: ", cause)));
  }

  detail::torch_world<Transport> world_;
  std::optional<detail::torch_world<Transport>> replicas_;
  sharding_options options_;
  std::optional<detail::starting_values<Transport>> start_{world_};
  std::unordered_map<const torch::nn::Module*, std::size_t> numbers_;
  std::vector<detail::module_unit> units_{{"the whole model"}};

  std::shared_ptr<model_type> model_;
  std::vector<detail::sharded_parameter> parameters_;  // by slot
  std::vector<std::pair<std::string, at::Tensor>> buffers_;
  std::unordered_map<const void*, detail::sharded_parameter*> trained_;
  std::unordered_map<const void*, const detail::sharded_parameter*> by_shard_;
  int first_sharer_ = 0;                 ///< In the job.
  int first_replica_ = detail::no_rank;  ///< Unless that is this rank.
  std::vector<detail::accumulation_hook> hooks_;
  std::optional<detail::habit_checks<Transport>> checks_;
  std::shared_ptr<detail::backward_passes> passes_ = detail::backward_passes::of(world_.comm);
  detail::shard_gradient_checks<Transport> result_checks_{world_};
  detail::graph_survey graph_;
  detail::unit_timeline timeline_;
  detail::loss_scaling scaling_;

  std::uint64_t steps_ = 0;
  bool has_accumulated_ = false;
  bool is_applied_ = false;  ///< The last step, unless the loss scaler skipped it.
  bool is_in_pass_ = false;
  bool has_samples_ = false;
  bool is_weight_known_ = false;  ///< To the host.
};

}  // namespace libtorch

template <class Transport>
inline constexpr bool detail::is_dealt_model<libtorch::fully_sharded_module<Transport>> = true;

}  // namespace lockstep
