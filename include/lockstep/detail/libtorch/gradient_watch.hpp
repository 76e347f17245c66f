// Notices a gradient that is applied without having been synchronised: its tensor changes before any step has taken it.
// A gradient that is only added to, or thrown away as a discriminator's is, changes nothing.
#pragma once

#include <ATen/ATen.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/detail/base/text.hpp"

namespace lockstep::detail {

/// Thread-safe. Looking costs a read of the tensor, and waits for a GPU. libtorch's own count of a tensor's changes
/// would be free, but SGD goes round it.
class gradient_watch {
 public:
  /// `report` gets the name of the first tensor that is found changed, and then the watch ends.
  gradient_watch(bool is_on, std::function<void(const std::string&)> report)
      : is_on_(is_on), report_(std::move(report)) {}

  /// This tensor has got a gradient of this rank alone. `name()` is called at most once.
  template <class Name>
  void note(const at::Tensor& tensor, const Name& name) {
    const std::lock_guard lock(mutex_);
    if (!is_on_) return;
    watched& entry = watched_[tensor.unsafeGetTensorImpl()];
    if (entry.notes++ == 0) entry.name = name();
    if (entry.checksum.defined()) {
      if ((entry.notes & (entry.notes - 1)) == 0) look_at({&entry});
      return;
    }
    entry.tensor = tensor;
    entry.rows =
        tensor.grad().defined() && tensor.grad().is_sparse() ? tensor.grad()._indices()[0].clone() : at::Tensor();
    entry.checksum = checksum_of(entry);
  }

  void look() {
    const std::lock_guard lock(mutex_);
    std::vector<const watched*> all;
    for (const auto& each : watched_) {
      if (each.second.checksum.defined()) all.push_back(&each.second);
    }
    look_at(all);
  }

  /// The gradients so far have been synchronised.
  void forget() {
    const std::lock_guard lock(mutex_);
    for (auto& each : watched_) each.second.checksum.reset();
  }

  /// Lets go of tensors that had one gradient and are no longer the program's, such as a batch's inputs.
  void release_unowned() {
    const std::lock_guard lock(mutex_);
    for (auto each = watched_.begin(); each != watched_.end();) {
      each = each->second.tensor.use_count() == 1 && each->second.notes == 1 ? watched_.erase(each) : std::next(each);
    }
  }

 private:
  struct watched {
    at::Tensor tensor;
    std::string name;
    at::Tensor rows;  // of a sparse gradient
    at::Tensor checksum;
    std::uint64_t notes = 0;
  };

  /// Of the bits, so that no change is lost in rounding.
  static at::Tensor checksum_of(const watched& entry) {
    at::Tensor values =
        entry.rows.defined() ? entry.tensor.detach().index_select(0, entry.rows) : entry.tensor.detach();
    if (values.layout() != at::kStrided) values = values.to_dense();
    if (values.is_complex()) values = at::view_as_real(values);
    const auto bytes = values.element_size();
    const at::ScalarType bits = bytes == 8 ? at::kLong : bytes == 4 ? at::kInt : bytes == 2 ? at::kShort : at::kChar;
    return values.view(bits).sum(bits).to(at::kLong);
  }

  void look_at(const std::vector<const watched*>& entries) {
    if (!is_on_ || entries.empty()) return;
    std::vector<at::Tensor> changes;
    changes.reserve(entries.size());
    for (const watched* entry : entries) {
      const at::Tensor now = checksum_of(*entry).to(entry->checksum.device());
      changes.push_back((now != entry->checksum).to(entries[0]->checksum.device()));
    }
    const at::Tensor changed = at::stack(changes).cpu().nonzero();
    is_on_ = changed.numel() == 0;
    if (!is_on_) report_(entries[static_cast<std::size_t>(changed[0].item<std::int64_t>())]->name);
  }

  std::mutex mutex_;
  bool is_on_;
  std::function<void(const std::string&)> report_;
  std::unordered_map<const void*, watched> watched_;
};

}  // namespace lockstep::detail
