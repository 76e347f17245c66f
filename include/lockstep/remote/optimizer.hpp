// One call that steps the optimizers of parameters on any number of ranks.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/parameters.hpp"
#include "lockstep/remote/pass.hpp"
#include "lockstep/step.hpp"

namespace lockstep {

namespace remote {

/// The base of a remote object that has parameters and their optimizer. Both functions run on its owner as handlers do.
class trainable {
 public:
  virtual ~trainable() = default;

  /// Its parameters, with the tensors into which a step writes their gradients. Each step asks again.
  virtual parameters trained() = 0;

  /// Runs the optimizer on these parameters. No pass had a gradient for the others, and theirs are left as they were.
  virtual void update(const std::vector<slot>& used) = 0;

 private:
  friend struct detail::access;

  [[maybe_unused]] std::int64_t state_ = 0;  // when it was last updated
};

/// A pass, and the samples or tokens behind its gradients. At a weight of 0, the pass may be empty.
struct weighted_pass {
  remote::pass pass;
  lockstep::weight weight;
};

/// Every trainer must choose the same.
struct step_options {
  /// Above 0, the gradients are scaled by min(1, clip_norm / (norm + 1e-6)).
  double clip_norm = 0;
  /// The norm of the model's other gradients, such as a `data_parallel`'s. If it is not finite, nothing is updated.
  double other_norm = 0;
};

/// The same on every trainer.
struct step_outcome {
  /// The sum of every pass's weight. At 0, nothing was updated.
  double total_weight = 0;
  /// Every trainer said `end_of_data`.
  bool end_of_data = false;
  /// If not, no owner was updated.
  bool finite = true;
  /// Of all owners' gradients and `other_norm` together, before clipping.
  double norm = 0;
  /// What clipping scaled the gradients by. Scale the model's other gradients by it too.
  double clip_factor = 1;
};

}  // namespace remote

namespace detail::rpc {

class step_leader;

/// A handle to any kind of `trainable`.
struct trainable_handle {
  template <class T>
  trainable_handle(const remote::handle<T>& handle) noexcept : named(access::state(handle)) {
    static_assert(std::is_base_of_v<remote::trainable, T>, "an optimizer steps objects derived from remote::trainable");
  }

  any_handle named;
};

/// A braced list of those, or a vector of one kind.
struct trainable_list {
  trainable_list(std::initializer_list<trainable_handle> handles) {
    for (const trainable_handle& each : handles) all.push_back(each.named);
  }
  template <class T>
  trainable_list(const std::vector<remote::handle<T>>& handles) {
    for (const remote::handle<T>& each : handles) all.push_back(trainable_handle(each).named);
  }

  std::vector<any_handle> all;
};

/// `trainers` is null for a rank that steps alone.
std::shared_ptr<step_leader> make_step_leader(endpoint& service, any_comm* trainers,
                                              const std::vector<any_handle>& objects, call_site site);
remote::step_outcome step(step_leader& leader, const std::vector<remote::weighted_pass>& passes,
                          const remote::step_options& chosen, call_site site);

}  // namespace detail::rpc

namespace remote {

/// Steps `trainable` objects with the weighted mean of their passes' gradients, as `data_parallel` weighs ranks. It
/// keeps the objects alive. One thread uses it at a time.
class optimizer {
  using objects = detail::rpc::trainable_list;

 public:
  /// For a rank that steps alone. `stepped` is handles, as `{first, second}` or in a vector. Local.
  optimizer(const service& own, const objects& stepped, detail::call_site site = detail::call_site::here())
      : state_(detail::rpc::make_step_leader(*detail::access::state(own), nullptr, stepped.all, site)) {}

  /// For ranks that share each batch, and step together. Every rank of `trainers` must make one, with handles to the
  /// same objects; otherwise it fails the job. Blocks.
  template <class Transport>
  optimizer(const service& own, const communicator<Transport>& trainers, const objects& stepped,
            detail::call_site site = detail::call_site::here())
      : state_(detail::rpc::make_step_leader(*detail::access::state(own), detail::access::state(trainers).get(),
                                             stepped.all, site)) {}

  /// After backward. Every trainer must call it, one without samples too. It blocks until every object has been updated
  /// once, and ends the pass. If a call to an owner fails, every trainer throws that, and the job goes on; some objects
  /// may have been updated then, or after a timeout still be.
  step_outcome step(const pass& done, const weight& own, const step_options& chosen = {},
                    detail::call_site site = detail::call_site::here()) {
    return step({{done, own}}, chosen, site);
  }

  /// The same with a pass for each of this rank's micro-batches. Trainers may have different numbers, or none.
  step_outcome step(const std::vector<weighted_pass>& passes, const step_options& chosen = {},
                    detail::call_site site = detail::call_site::here()) {
    return detail::rpc::step(*state_, passes, chosen, site);
  }

 private:
  std::shared_ptr<detail::rpc::step_leader> state_;
};

}  // namespace remote
}  // namespace lockstep
