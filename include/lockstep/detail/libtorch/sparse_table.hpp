// The weight of a sparse embedding: only the rows that a step touched travel, after backward.
#pragma once

#include <torch/nn/modules/embedding.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "lockstep/adapters/libtorch/tensor.hpp"
#include "lockstep/detail/libtorch/streams.hpp"
#include "lockstep/sparse.hpp"

namespace lockstep::detail {

/// The weights of sparse embeddings that nothing else is tied to. A tied one gets a dense gradient.
inline std::unordered_set<const void*> sparse_weights_of(torch::nn::Module& module) {
  std::unordered_map<const void*, int> names;
  for (const at::Tensor& parameter : module.parameters()) ++names[parameter.unsafeGetTensorImpl()];
  std::unordered_set<const void*> weights;
  const auto consider = [&](const auto* embedding) {
    if (embedding == nullptr || !embedding->options.sparse()) return;
    const void* identity = embedding->weight.unsafeGetTensorImpl();
    if (names[identity] == 1) weights.insert(identity);
  };
  module.apply([&](torch::nn::Module& part) {
    consider(part.as<torch::nn::EmbeddingImpl>());
    consider(part.as<torch::nn::EmbeddingBagImpl>());
  });
  return weights;
}

template <class Transport>
class sparse_table {
 public:
  /// Borrows `world`.
  sparse_table(const torch_world<Transport>& world, const std::string& name, at::Tensor weights)
      : world_(&world),
        weights_(std::move(weights)),
        reducer_(world, name, static_cast<std::uint64_t>(weights_.size(0)), static_cast<std::size_t>(weights_.size(1)),
                 dtype_from_torch(weights_.scalar_type())) {}

  at::Tensor& gradient() const { return weights_.mutable_grad(); }

  /// Sets a micro-batch's rows aside, as a sum.
  void accumulate(const weight_data& own) {
    if (own.on_device != nullptr && world_->device.is_cuda())
      world_->refuse("`accumulate` cannot weigh a sparse gradient by a number on the GPU; pass the count itself");
    const auto [indices, values] = own_rows();
    const bool counts = own.read() != 0;
    indices_.push_back(counts ? indices : indices.narrow(0, 0, 0));
    values_.push_back(counts ? values * (own.to_sum() / own.loss_scale) : values.narrow(0, 0, 0));
    accumulated_ += own.read();
    gradient().reset();
  }

  void discard() {
    indices_.clear();
    values_.clear();
    accumulated_ = 0;
    gradient().reset();
  }

  void reduce(weight own, call_site site) {
    const at::NoGradGuard no_grad;
    const bool has_earlier = !indices_.empty();
    if (has_earlier) {
      const weight_data last = access::state(own);
      accumulate(last);
      own = last.keeps_sum ? sum_over(accumulated_).keep_sum() : sum_over(accumulated_);
    }
    auto [indices, values] = has_earlier ? std::pair(at::cat(indices_), at::cat(values_)) : own_rows();
    const sparse_rows rows = reducer_.reduce(indices, values, own, world_->at(site));
    discard();
    if (rows.count == 0) return;
    const auto count = static_cast<std::int64_t>(rows.count);
    indices = at::from_blob(rows.indices.data(), {1, count}, indices.options()).clone();
    values = at::from_blob(rows.values.data(), {count, weights_.size(1)}, torch_options_of(rows.values))
                 .to(weights_.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    gradient() = at::_sparse_coo_tensor_unsafe(indices, values, weights_.sizes(), values.options().layout(at::kSparse),
                                               /*is_coalesced=*/true);
  }

  /// After `reduce`. It waits for a GPU.
  double sum_of_squares() const {
    return gradient().defined() ? gradient()._values().to(at::kDouble).square().sum().template item<double>() : 0;
  }

  void scale(double factor) const {
    if (gradient().defined()) gradient()._values().mul_(factor);
  }

 private:
  std::pair<at::Tensor, at::Tensor> own_rows() const {
    if (!gradient().defined())
      return {at::empty({0}, weights_.options().dtype(at::kLong)),
              at::empty({0, weights_.size(1)}, weights_.options())};
    const at::Tensor rows = gradient().is_sparse() ? gradient() : gradient().to_sparse(1);
    return {rows._indices().reshape({-1}).contiguous(), rows._values().contiguous()};
  }

  const torch_world<Transport>* world_;
  at::Tensor weights_;
  sparse_reducer<Transport> reducer_;
  std::vector<at::Tensor> indices_;
  std::vector<at::Tensor> values_;
  double accumulated_ = 0;
};

}  // namespace lockstep::detail
