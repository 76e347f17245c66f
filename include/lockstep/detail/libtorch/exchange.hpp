// Nodes of autograd's graph whose backward is a collective, and how they learn what this rank's loss weighs.
//
// A step gives the sum over the ranks of `to_sum()` x gradient, divided by the total weight. So what one rank's loss
// contributes to another rank's tensors is multiplied by the first one's `to_sum()`, and divided by the other's.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "lockstep/detail/base/adapter_services.hpp"
#include "lockstep/detail/base/call_site.hpp"
#include "lockstep/step.hpp"

namespace lockstep::detail {

struct backward_pass {
  weight own;
  call_site site;
};

/// While it lives and `is_on`, autograd leaves its threads for GPUs idle, and takes the nodes from last to first.
class one_thread_autograd {
 public:
  explicit one_thread_autograd(bool is_on = true) {
    if (is_on) c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  }
  one_thread_autograd(const one_thread_autograd&) = delete;
  one_thread_autograd& operator=(const one_thread_autograd&) = delete;
  ~one_thread_autograd() { c10::AutogradState::get_tls_state().set_multithreading_enabled(had_threads_); }

 private:
  bool had_threads_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

/// A rank has one, since one module's loss may go through another's layers, as a generator's does.
class backward_passes {
 public:
  static std::shared_ptr<backward_passes> of(const any_comm& comm) {
    return std::static_pointer_cast<backward_passes>(
        shared_in_rank(comm, "libtorch's backward passes", std::make_shared<backward_passes>()));
  }

  /// The pass that this thread is in. A plain `loss.backward()` differentiates the sum of the ranks' losses.
  backward_pass current(call_site of_forward) {
    const std::lock_guard lock(mutex_);
    const auto found = running_.find(std::this_thread::get_id());
    if (found != running_.end()) return found->second;
    ++plain_exchanges_;
    return {sum_over(1), of_forward};
  }

  std::uint64_t plain_exchanges() const noexcept { return plain_exchanges_; }

  class scope {
   public:
    scope(backward_passes& passes, const backward_pass& pass, bool on_this_thread)
        : passes_(passes), threads_(on_this_thread) {
      const std::lock_guard lock(passes_.mutex_);
      passes_.running_.insert_or_assign(std::this_thread::get_id(), pass);
    }
    scope(const scope&) = delete;
    scope& operator=(const scope&) = delete;
    ~scope() {
      const std::lock_guard lock(passes_.mutex_);
      passes_.running_.erase(std::this_thread::get_id());
    }

   private:
    backward_passes& passes_;
    one_thread_autograd threads_;
  };

 private:
  std::mutex mutex_;
  std::map<std::thread::id, backward_pass> running_;
  std::atomic<std::uint64_t> plain_exchanges_{0};
};

/// One use of a layer that ranks share. It has an input, and may have a scale and a shift.
class exchange : public torch::CustomClassHolder {
 public:
  using context = torch::autograd::AutogradContext;

  virtual at::Tensor forward(context& saved, const at::Tensor& input, const at::Tensor& scale,
                             const at::Tensor& shift) = 0;
  /// Gives the gradients of those three.
  virtual std::array<at::Tensor, 3> backward(context& saved, const at::Tensor& gradient) = 0;
  /// Takes part in backward's collective with zeros, for a rank that has given up the step.
  virtual void stand_in() = 0;

  /// Whether the collective has been made in the pass under way.
  bool is_done = false;
};

struct exchange_function : torch::autograd::Function<exchange_function> {
  using optional_tensor = const std::optional<at::Tensor>&;

  static at::Tensor forward(exchange::context* saved, const c10::intrusive_ptr<exchange>& use, const at::Tensor& input,
                            optional_tensor scale, optional_tensor shift) {
    saved->saved_data["exchange"] = c10::IValue::make_capsule(use);
    return use->forward(*saved, input, scale.value_or(at::Tensor()), shift.value_or(at::Tensor()));
  }

  static torch::autograd::variable_list backward(exchange::context* saved, torch::autograd::variable_list gradients) {
    if (at::GradMode::is_enabled()) {
      throw error(error_kind::usage,
                  "synchronised batch-norm and all_gather cannot be differentiated twice; leave create_graph off, or "
                  "use a normalisation that keeps to one sample, such as GroupNorm");
    }
    auto [input, scale, shift] = held_by(*saved).backward(*saved, gradients[0]);
    return {at::Tensor(), std::move(input), std::move(scale), std::move(shift)};
  }

  static exchange& held_by(const exchange::context& saved) {
    return static_cast<exchange&>(*saved.saved_data.at("exchange").toCapsule());
  }
};

/// The type in which statistics and sums of such a tensor are kept.
inline at::ScalarType wide_type_of(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace lockstep::detail
