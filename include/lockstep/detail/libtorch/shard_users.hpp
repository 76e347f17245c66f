// The sharded optimizers of one module. Either side may be destroyed first.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>
#include <unordered_set>
#include <utility>
#include <vector>

namespace lockstep::detail {

class shard_user {
 public:
  virtual void after_backward() = 0;
  virtual void list_trained(std::unordered_set<const void*>& parameters) const = 0;

 protected:
  ~shard_user() = default;
};

/// The module owns it.
class shard_users {
 public:
  bool empty() const noexcept { return users_.empty(); }

  void add(shard_user& user) {
    users_.push_back(&user);
    has_changed_ = true;
  }

  void remove(const shard_user& user) noexcept {
    users_.erase(std::find(users_.begin(), users_.end(), &user));
    has_changed_ = true;
  }

  /// Whether one has come or gone since this was last asked.
  bool take_change() noexcept { return std::exchange(has_changed_, false); }

  /// One of these that none of them trains, or null.
  const at::Tensor* find_untrained(const std::vector<at::Tensor>& parameters) const {
    std::unordered_set<const void*> trained;
    for (const shard_user* user : users_) user->list_trained(trained);
    for (const at::Tensor& parameter : parameters) {
      if (parameter.requires_grad() && trained.count(parameter.unsafeGetTensorImpl()) == 0) return &parameter;
    }
    return nullptr;
  }

  void after_backward() const {
    for (shard_user* user : users_) user->after_backward();
  }

 private:
  std::vector<shard_user*> users_;
  bool has_changed_ = false;
};

}  // namespace lockstep::detail
