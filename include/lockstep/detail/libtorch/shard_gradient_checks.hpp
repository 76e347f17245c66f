// Names two habits that go wrong with gradients in shards: leaving out zero_grad, and clip_grad_norm_.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/libtorch/streams.hpp"

namespace lockstep::detail {

template <class Transport>
class shard_gradient_checks {
 public:
  /// Borrows `world`.
  explicit shard_gradient_checks(const torch_world<Transport>& world)
      : world_(world), is_watching_(world.size() > 1 && world.rank() == 0) {}

  /// This shard has got a step's gradient. The name is borrowed.
  void note(const std::string& name, const at::Tensor& shard) {
    if (shard.numel() != 0) results_.push_back({&name, shard, shard.grad(), shard.grad()._version()});
  }

  /// Whenever the library has written the gradients. clip_grad_norm_ leaves no trace but the values, and reading those
  /// waits for a GPU, so ever fewer steps are looked at.
  void after_step(std::uint64_t steps) { sum_ = is_watching_ && (steps & (steps - 1)) == 0 ? sum() : 0; }

  void before_pass() {
    const double before = std::exchange(sum_, 0);
    const double now = before > 0 && is_finite(before) ? sum() : 0;
    // Looking at values waits for a GPU, so of the gradients that were written to, one stands for all.
    const auto left = std::find_if(results_.begin(), results_.end(), [&](const result& each) {
      return each.shard.grad().defined() && (each.gradient._version() == each.version || &each == results_.data()) &&
             each.gradient.any().template item<bool>();
    });
    const std::string* const name = left != results_.end() ? left->name : nullptr;
    results_.clear();
    if (name != nullptr) {
      world_.refuse(
          "the shard of '", *name,
          "' still has the last step's gradient, which this step would replace; call its "
          "optimizer's zero_grad() between steps, or freeze it before `shard`, and within one step give all losses but "
          "the last to `accumulate`");
    }
    if (now == 0 || now == before) return;
    is_watching_ = false;
    world_.warn(
        "the shards' gradients were changed in place, which is right only element by element; clip_grad_norm_ would "
        "see this rank's part alone, so call sharded.clip_norm(limit) in its place");
  }

 private:
  struct result {
    const std::string* name;
    at::Tensor shard;
    at::Tensor gradient;
    std::int64_t version;
  };

  /// One gradient stands for all.
  double sum() const { return results_.empty() ? 0 : results_.back().gradient.norm(1).template item<double>(); }

  const torch_world<Transport>& world_;
  bool is_watching_;
  std::vector<result> results_;
  double sum_ = 0;
};

}  // namespace lockstep::detail
