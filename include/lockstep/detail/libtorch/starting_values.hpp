// Keeps a model's starting values, a slice on each rank, from when a unit is built until the shards exist.
#pragma once

#include <torch/nn/module.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/adapters/libtorch/tensor.hpp"
#include "lockstep/detail/libtorch/hollow_tensor.hpp"
#include "lockstep/detail/libtorch/streams.hpp"

namespace lockstep::detail {

template <class Transport>
class starting_values {
 public:
  /// Borrows `world`.
  explicit starting_values(const torch_world<Transport>& world) : world_(world) {}

  /// Frees the memory of the module's parameters, and keeps this rank's slice of rank 0's values.
  void take(const torch::nn::Module& module, call_site site) {
    for (const auto& item : module.named_parameters()) {
      const at::Tensor& parameter = item.value();
      if (slices_.count(parameter.unsafeGetTensorImpl()) != 0) continue;
      require_shardable(item.key(), parameter);
      at::Tensor whole = flat(parameter);
      world_.broadcast(whole, global_rank(0), world_.at(site));
      const int rank = world_.rank().value();
      const at::Tensor own = whole.slice(0, start_of(rank, whole.numel()), start_of(rank + 1, whole.numel()));
      const hollow_tensor hollow(
          parameter.sizes(), parameter.scalar_type(), world_.device,
          concat("parameter '", item.key(),
                 "' gave up its memory in `add_unit`; initialise and convert a unit before that, "
                 "and use it after `shard`"));
      slices_.emplace(parameter.unsafeGetTensorImpl(), slice{parameter, own.clone(), hollow});
      parameter.mutable_grad().reset();
      parameter.set_data(hollow.tensor());
    }
  }

  void require_shardable(const std::string& name, const at::Tensor& parameter) {
    if (const auto taken = slices_.find(parameter.unsafeGetTensorImpl()); taken != slices_.end()) {
      if (taken->second.hollow.is_behind(parameter)) return;
      world_.refuse("parameter '", name,
                    "' was given other values after `add_unit`, which has taken the old ones; set them "
                    "before that, or load a weight file after `shard`");
    }
    if (!parameter.is_floating_point() || parameter.layout() != at::kStrided)
      world_.refuse("parameter '", name, "' is a ", parameter.toString(), ", which is not sharded; make it a buffer");
    if (parameter.numel() == 0) return;
    const place start{parameter.storage().unsafeGetStorageImpl(), parameter.storage_offset()};
    if (!places_.emplace(start, parameter.storage().getWeakStorageImpl()).second) {
      world_.refuse("parameter '", name,
                    "' is a second tensor over another's memory, and sharding would untie them; register the same "
                    "tensor in both places");
    }
  }

  /// Rank 0's values, of use only on rank 0: flat, and on the device. Once for each parameter.
  at::Tensor give(const at::Tensor& parameter, call_site site) {
    const auto kept = slices_.extract(parameter.unsafeGetTensorImpl());
    if (kept.empty()) return flat(parameter);
    const std::int64_t size = parameter.numel();
    std::vector<std::size_t> counts(static_cast<std::size_t>(world_.size()));
    for (int rank = 0; rank < world_.size(); ++rank) {
      counts[static_cast<std::size_t>(rank)] =
          static_cast<std::size_t>(start_of(rank + 1, size) - start_of(rank, size));
    }
    at::Tensor whole = at::empty({world_.rank() == 0 ? size : 0}, kept.mapped().own.options());
    world_.gather(kept.mapped().own, whole, counts, global_rank(0), world_.at(site));
    return whole;
  }

 private:
  struct slice {
    at::Tensor parameter;  // so that no other gets its address
    at::Tensor own;
    hollow_tensor hollow;
  };

  using place = std::pair<const void*, std::int64_t>;

  std::int64_t start_of(int rank, std::int64_t size) const { return size * rank / world_.size(); }
  at::Tensor flat(const at::Tensor& parameter) const {
    return parameter.detach().to(world_.device).contiguous().view(-1);
  }

  const torch_world<Transport>& world_;
  std::unordered_map<const void*, slice> slices_;
  std::map<place, c10::weak_intrusive_ptr<c10::StorageImpl>> places_;
};

}  // namespace lockstep::detail
