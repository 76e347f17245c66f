// Makes a torch::nn::Module data-parallel.
#pragma once

#include <torch/nn/module.h>

#include <cmath>
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "lockstep/adapters/libtorch/tensor.hpp"
#include "lockstep/data_parallel.hpp"
#include "lockstep/detail/libtorch/gradient_sweep.hpp"
#include "lockstep/detail/libtorch/habit_checks.hpp"
#include "lockstep/detail/libtorch/loss_scaling.hpp"
#include "lockstep/detail/libtorch/ready_gradients.hpp"
#include "lockstep/detail/libtorch/shard_users.hpp"
#include "lockstep/detail/libtorch/sparse_table.hpp"
#include "lockstep/loss_scaler.hpp"

namespace lockstep {
namespace detail {

inline bool is_out_of_memory(const std::exception& failure) {
  // libtorch's allocator for the CPU has no exception of its own.
  return dynamic_cast<const c10::OutOfMemoryError*>(&failure) != nullptr ||
         dynamic_cast<const std::bad_alloc*>(&failure) != nullptr ||
         std::string_view(failure.what()).find("DefaultCPUAllocator: ") != std::string_view::npos;
}

}  // namespace detail

namespace libtorch {

/// What DistributedDataParallel is to Python. It does not wrap forward: call the module itself, then `backward` here.
/// It shares the module's tensors. After freezing, adding or replacing a parameter, make a new one.
///
/// Every rank must make each call unless its comment says that it is local. On the host the calls block. On a GPU they
/// are ordered on libtorch's current stream, whatever the communicator's is. A gradient that is applied without having
/// been synchronised is named, as the options' `replica_check` says.
template <class Transport>
class distributed_module {
  using call_site = detail::call_site;

 public:
  /// Gives every rank rank 0's parameters and buffers. Blocks.
  distributed_module(const communicator<Transport>& world, torch::nn::Module& module,
                     data_parallel_options options = {}, call_site site = call_site::here())
      : world_(world),
        options_(std::move(options)),
        sweep_(world.job().can_survive() ? module.parameters() : std::vector<at::Tensor>()),
        checks_(world_, module, options_.replica_check),
        list_(enlist(module, site)),
        replica_(world, list_, options_, world_.at(site)) {}

  distributed_module(const distributed_module&) = delete;
  distributed_module& operator=(const distributed_module&) = delete;

  ~distributed_module() {
    if (std::uncaught_exceptions() > exceptions_at_start_) return;
    try {
      if (has_accumulated_)
        world_.warn("a distributed_module was destroyed after `accumulate`, with no `backward` to finish that step");
      checks_.conclude(steps());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job has the cause
    }
  }

  /// Runs `loss.backward()` while finished gradients travel, and leaves the mean over the global batch in each
  /// `grad()`. Earlier calls of `backward()` on a loss add to the gradients without communicating, and `own` counts
  /// them too. A rank without samples gives a weight of 0, and a loss that may be undefined.
  step_result backward(const at::Tensor& loss, const weight& own, call_site site = call_site::here()) {
    const weight scaled = scaling_.scaled(own);
    // Asking whether a step was dropped would make the host wait for a GPU.
    const bool may_ask = world_.device.is_cpu() || drops_ || scaling_.is_on();
    if (!may_ask && detail::adapter_access::is_dropping(replica_))
      world_.refuse(
          "on GPUs, `drop_step` needs distributed.drop_steps_when_out_of_memory() on every rank before training");
    prepare(loss, own, /*is_last=*/true, site);
    replica_.begin(scaled, world_.at(site));
    differentiate(loss, {scaled, site}, /*overlaps=*/true);
    const bool has_samples = std::exchange(has_samples_, false) || !detail::access::state(own).is_known_zero();
    has_accumulated_ = false;
    if (std::exchange(has_given_up_, false)) make_missing_gradients();
    const step_result step = replica_.finish(world_.at(site));

    if (may_ask && step.dropped()) return skipped(step);
    for (auto& table : tables_) table.reduce(scaled, site);
    if (scaling_.is_on() && !update_scale(step)) return skipped(step);
    if (!has_samples && !step.empty()) clear_unused(step);
    shard_users_->after_backward();
    checks_.note_result(dense_);
    return step;
  }

  /// For each micro-batch but the last, which goes to `backward`; each gives its own weight. The gradients move to sums
  /// in fp32 or wider, so `grad()` is left empty. Local, unless the loss comes through synchronised layers.
  void accumulate(const at::Tensor& loss, const weight& own, call_site site = call_site::here()) {
    const weight scaled = scaling_.scaled(own);
    prepare(loss, own, /*is_last=*/false, site);
    differentiate(loss, {scaled, site}, /*overlaps=*/false);
    has_accumulated_ = true;
    has_samples_ = has_samples_ || !detail::access::state(own).is_known_zero();
    if (has_given_up_) return;
    replica_.accumulate(scaled, world_.at(site));
    for (auto& table : tables_) table.accumulate(detail::access::state(scaled));
    for (const at::Tensor& parameter : dense_) {
      at::Tensor& gradient = parameter.mutable_grad();
      // A part of the program's flat buffer stays there.
      if (gradient.defined()) gradient.is_view() ? void(gradient.zero_()) : gradient.reset();
    }
  }

  /// In place of `clip_grad_norm_`, after `backward`, and right with a sharded optimizer and sparse gradients too.
  /// Returns the norm before clipping, for which it waits for a GPU. After a step that was skipped, that is 0.
  double clip_norm(double limit, call_site site = call_site::here()) {
    if (steps() == 0 || has_accumulated_)
      world_.refuse("`clip_norm` works on a step's gradients; call it after `backward`");
    double sparse_squares = 0;
    for (const auto& table : tables_) sparse_squares += table.sum_of_squares();
    if (sparse_squares == 0 || !(limit > 0)) {
      replica_.clip_norm(limit, world_.at(site));
      return replica_.norm(world_.at(site));
    }
    const double dense = replica_.norm(world_.at(site));
    const double norm = std::sqrt(dense * dense + sparse_squares);
    const double factor = limit / (norm + 1e-6);
    if (factor > 0 && factor < 1) {
      replica_.clip_norm(factor * (dense + 1e-6), world_.at(site));
      for (const auto& table : tables_) table.scale(factor);
    }
    return norm;
  }

  /// From now on `backward` does all that Python's GradScaler does: it scales the loss, unscales the gradients and
  /// updates `scaler`, which is borrowed. After an overflow every gradient is undefined, so the optimizer changes
  /// nothing. Each step then waits for a GPU. Blocks. Throws a usage error if a parameter is itself fp16.
  void use_loss_scaler(loss_scaler& scaler, call_site site = call_site::here()) {
    for (const at::Tensor& parameter : dense_) {
      if (parameter.scalar_type() == at::kHalf)
        world_.refuse(
            "unscaled gradients would vanish in fp16; keep the parameters in fp32, and compute under autocast");
    }
    scaling_.use(world_, scaler, site);
  }

  /// From now on, if backward runs out of memory on any rank, all drop that step and go on: its result is `dropped`,
  /// and every gradient is undefined, so the optimizer changes nothing. Each step then waits for a GPU. Blocks.
  void drop_steps_when_out_of_memory(call_site site = call_site::here()) {
    world_.require_same("dropping steps when out of memory", true, site);
    drops_ = true;
  }

  /// Between steps, after every rank has given the same dense parameters other sizes and equal values with `set_data`.
  /// Nothing is copied from rank 0, and every gradient becomes undefined. The optimizer's state is the caller's to
  /// resize. Blocks. Throws a usage error with a sharded optimizer, and fails the job if the ranks differ.
  void resize(call_site site = call_site::here()) {
    set_aside_.clear();
    for (const at::Tensor& parameter : dense_) {
      parameter.mutable_grad().reset();
      // A loss that is still alive keeps a node that expects the old size.
      torch::autograd::impl::materialize_autograd_meta(parameter)->grad_accumulator_.reset();
    }
    replica_.resize(list_, world_.at(site));
  }

  /// For `synchronize_buffers`, `report` and the rest. It has neither frozen parameters nor sparse ones.
  /// Its calls use the communicator's stream unless they are given another.
  data_parallel<Transport>& replica() noexcept { return replica_; }

 private:
  template <class Optimizer>
  friend class sharded_optimizer;

  std::uint64_t steps() const noexcept { return detail::adapter_access::finished_steps(replica_); }

  parameters enlist(torch::nn::Module& module, call_site site) {
    const std::unordered_set<const void*> sparse = detail::sparse_weights_of(module);
    std::unordered_set<const void*> are_parameters;
    for (const at::Tensor& parameter : module.parameters()) are_parameters.insert(parameter.unsafeGetTensorImpl());
    parameters list;
    // Autograd adds up the uses of a tied weight before its hook runs.
    for (auto& [name, tensor] : detail::tensors_of(module)) {
      if (are_parameters.count(tensor.unsafeGetTensorImpl()) == 0) {
        list.add_buffer(name, [buffer = tensor] { return buffer; });
      } else if (tensor.requires_grad() && sparse.count(tensor.unsafeGetTensorImpl()) == 0) {
        add_dense(list, name, tensor);
      } else {
        world_.broadcast(tensor, global_rank(0), world_.at(site));
        if (tensor.requires_grad()) add_sparse(name, tensor);
      }
    }
    return list;
  }

  void add_dense(parameters& list, const std::string& name, const at::Tensor& parameter) {
    const slot place = list.add(name, [parameter] { return parameter; }, parameter.mutable_grad());
    if (place.index() != dense_.size()) {
      // A second tensor over a parameter's memory. The replica checks that they have one gradient too, which then waits
      // for `finish`.
      hooks_.emplace_back(parameter, name, [](const at::Tensor& /*accumulated*/) {});
      return;
    }
    dense_.push_back(parameter);
    ready_.add(parameter);
    hooks_.emplace_back(parameter, name, [this, place](const at::Tensor& accumulated) {
      at::Tensor& gradient = accumulated.mutable_grad();
      if (gradient.defined() && gradient.is_sparse()) gradient = gradient.to_dense();
      // Autograd runs each hook on the stream that accumulated this gradient, which need not be the caller's.
      if (!ready_.note(replica_, place, world_.at({}))) checks_.note_plain_gradient(accumulated, false, steps());
    });
  }

  void add_sparse(const std::string& name, const at::Tensor& weights) {
    tables_.emplace_back(world_, name, weights);
    if (torch::autograd::impl::post_acc_grad_hooks(weights)) return;
    hooks_.emplace_back(weights, name, [this](const at::Tensor& accumulated) {
      if (!ready_.is_in_pass()) checks_.note_plain_gradient(accumulated, true, steps());
    });
  }

  void set_sharding(bool is_on, call_site site) {
    if (is_on == is_sharded_) return;
    data_parallel_options changed = options_;
    changed.shard_optimizer = is_on;
    replica_.rebind(list_, std::move(changed), world_.at(site));
    is_sharded_ = is_on;
  }

  /// Any other optimizer would apply the parts of the gradients that are other ranks'.
  void follow_shard_users(call_site site) {
    if (shard_users_->empty()) return set_sharding(options_.shard_optimizer, site);
    if (const at::Tensor* const left = shard_users_->find_untrained(dense_)) {
      world_.refuse(checks_.name_of(*left),
                    " is in no sharded_optimizer, but sharding is for the whole module; give it to one, or freeze it");
    }
  }

  void prepare(const at::Tensor& loss, const weight& own, bool is_last, call_site site) {
    if (shard_users_->take_change()) follow_shard_users(site);
    const detail::weight_data& given = detail::access::state(own);
    // Only a plain mean leaves the last step's result as it is, so that the new gradients are added to it.
    const bool is_new_mode = scaling_.is_on() || !shard_users_->empty() || !is_last;
    const bool is_plain_mean = given.is_mean && given.loss_scale == 1 && !given.keeps_sum && !is_sharded_;
    if (is_new_mode || !is_plain_mean) checks_.require_cleared(/*refuses=*/is_new_mode);
    checks_.before_pass(loss, given, steps());
    for (const auto& [parameter, view] : std::exchange(set_aside_, {})) {
      if (!parameter.grad().defined()) parameter.mutable_grad() = view;
    }
  }

  void differentiate(const at::Tensor& loss, const detail::backward_pass& pass, bool overlaps) {
    graph_.look_behind(loss);
    // A function of the program's may hide exchanges in a backward of its own.
    const detail::backward_passes::scope weighed(*passes_, pass, graph_.has_exchanges() || graph_.has_function());
    if (has_given_up_) return graph_.give_up();
    ready_.begin(graph_, overlaps);
    try {
      if (loss.defined()) scaling_.scaled(loss).backward();
    } catch (const std::exception& failure) {
      ready_.end();
      if (!detail::is_out_of_memory(failure)) throw;
      if (drops_ || graph_.has_exchanges()) graph_.give_up();
      if (!drops_) throw;
      return give_up(pass.site);
    } catch (...) {
      ready_.end();
      throw;
    }
    ready_.end();
    checks_.after_pass(graph_);
  }

  void give_up(call_site site) {
    has_given_up_ = true;
    replica_.drop_step();
    ++drops_here_;
    if ((drops_here_ & (drops_here_ - 1)) != 0) return;
    world_.warn("backward ran out of memory at ", site.file, ":", site.line, ", so all ranks drop step ", steps() + 1,
                " (", drops_here_, " so far for this rank); if that goes on, use smaller micro-batches");
  }

  /// From libtorch's pool, where the graph's memory has just gone. The replica would ask the system for more.
  void make_missing_gradients() const {
    for (const at::Tensor& parameter : dense_) {
      if (!parameter.grad().defined()) parameter.mutable_grad() = at::zeros_like(parameter);
    }
  }

  bool update_scale(const step_result& step) {
    bool is_finite = step.finite();
    for (const auto& table : tables_) is_finite = is_finite && detail::is_finite(table.sum_of_squares());
    return scaling_.update(world_, is_finite, steps());
  }

  step_result skipped(const step_result& step) {
    for (const at::Tensor& parameter : dense_) {
      const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
      if (gradient.defined() && gradient.is_view()) set_aside_.emplace_back(parameter, gradient.zero_());
    }
    for (auto& table : tables_) table.discard();
    return step;
  }

  /// Autograd gives a batch of no rows gradients of zero. An optimizer would decay those weights on this rank alone.
  void clear_unused(const step_result& step) const {
    for (std::size_t index = 0; index < dense_.size(); ++index) {
      if (step.unused(slot(index))) dense_[index].mutable_grad().reset();
    }
  }

  detail::torch_world<Transport> world_;
  data_parallel_options options_;
  detail::gradient_sweep sweep_;  // It acts once the replica has let go of the gradients.
  std::shared_ptr<detail::backward_passes> passes_ = detail::backward_passes::of(world_.comm);
  detail::habit_checks<Transport> checks_;
  detail::graph_survey graph_;
  detail::ready_gradients<Transport> ready_;
  std::vector<at::Tensor> dense_;  // by slot
  std::vector<detail::accumulation_hook> hooks_;
  std::vector<detail::sparse_table<Transport>> tables_;
  parameters list_;
  data_parallel<Transport> replica_;

  detail::loss_scaling scaling_;
  bool drops_ = false;
  std::shared_ptr<detail::shard_users> shard_users_ = std::make_shared<detail::shard_users>();
  bool is_sharded_ = options_.shard_optimizer;
  std::uint64_t drops_here_ = 0;
  /// Parameters whose gradients are parts of the program's flat buffer, from a skipped step until the next.
  std::vector<std::pair<at::Tensor, at::Tensor>> set_aside_;
  int exceptions_at_start_ = std::uncaught_exceptions();

  // The step under way.
  bool has_accumulated_ = false;
  bool has_samples_ = false;
  bool has_given_up_ = false;
};

}  // namespace libtorch
}  // namespace lockstep
