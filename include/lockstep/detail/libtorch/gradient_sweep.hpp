// Keeps the gradients of a failed job's last step from the next job, where a module outlives the body.
#pragma once

#include <ATen/ATen.h>

#include <exception>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Clears the gradients if an exception destroys it. A loop that zeroes them after its step would add to them.
class gradient_sweep {
 public:
  explicit gradient_sweep(std::vector<at::Tensor> parameters) noexcept : parameters_(std::move(parameters)) {}
  gradient_sweep(const gradient_sweep&) = delete;
  gradient_sweep& operator=(const gradient_sweep&) = delete;

  ~gradient_sweep() {
    if (std::uncaught_exceptions() <= exceptions_at_start_) return;
    try {
      for (const at::Tensor& parameter : parameters_) {
        at::Tensor& gradient = parameter.mutable_grad();
        // A part of the program's flat buffer stays there.
        if (gradient.defined()) gradient.is_view() ? void(gradient.zero_()) : gradient.reset();
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a GPU that has faulted joins no further job
    }
  }

 private:
  std::vector<at::Tensor> parameters_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace lockstep::detail
