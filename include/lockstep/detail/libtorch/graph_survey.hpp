// What lies behind a loss in autograd's graph. It is looked at before each backward.
#pragma once

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <typeinfo>
#include <utility>
#include <vector>

#include "lockstep/detail/libtorch/exchange.hpp"

namespace lockstep::detail {

/// What it gives is valid while the loss lives.
class graph_survey {
 public:
  void look_behind(const at::Tensor& loss) {
    nodes_.clear();
    seen_.clear();
    leaves_.clear();
    exchanges_.clear();
    has_function_ = has_new_function_ = false;
    if (loss.defined()) add(loss.grad_fn().get());
    for (std::size_t next = 0; next < nodes_.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows
      classify(*nodes_[next]);
      for (const torch::autograd::Edge& edge : nodes_[next]->next_edges()) add(edge.function.get());
    }
    std::sort(exchanges_.rbegin(), exchanges_.rend());
  }

  const std::vector<torch::autograd::Node*>& nodes() const noexcept { return nodes_; }

  /// The tensors whose gradients backward adds to, unless a function runs a backward of its own.
  const std::vector<const at::Tensor*>& leaves() const noexcept { return leaves_; }

  /// Whether it has one of the program's own functions, and whether no earlier graph had that kind.
  bool has_function() const noexcept { return has_function_; }
  bool has_new_function() const noexcept { return has_new_function_; }

  bool has_exchanges() const noexcept { return !exchanges_.empty(); }
  bool are_exchanges_done() const noexcept { return exchanges_.empty() || exchanges_.back().second->is_done; }

  /// Frees what the graph has saved, and makes the collectives that backward still owes the other ranks.
  void give_up() const {
    for (torch::autograd::Node* node : nodes_) node->release_variables();
    for (const auto& each : exchanges_) {
      if (!each.second->is_done) each.second->stand_in();
    }
  }

 private:
  void add(torch::autograd::Node* node) {
    if (node != nullptr && seen_.insert(node).second) nodes_.push_back(node);
  }

  void classify(const torch::autograd::Node& node) {
    using exchange_node = torch::autograd::CppNode<exchange_function>;
    const std::type_info& type = typeid(node);
    if (type == typeid(torch::autograd::AccumulateGrad)) {
      leaves_.push_back(&static_cast<const torch::autograd::AccumulateGrad&>(node).variable);
    } else if (type == typeid(exchange_node)) {
      exchange& use = exchange_function::held_by(static_cast<const exchange_node&>(node).ctx_);
      use.is_done = false;
      exchanges_.emplace_back(node.sequence_nr(), &use);
    } else {
      const auto [known, is_new] = is_function_.emplace(&type, false);
      const auto has = [&](const char* part) { return std::strstr(type.name(), part) != nullptr; };
      if (is_new) known->second = has("CppNode") || !has("torch");
      has_function_ |= known->second;
      has_new_function_ |= known->second && is_new;
    }
  }

  std::vector<torch::autograd::Node*> nodes_;
  ska::flat_hash_set<const void*> seen_;
  ska::flat_hash_map<const std::type_info*, bool> is_function_;
  std::vector<const at::Tensor*> leaves_;
  std::vector<std::pair<std::uint64_t, exchange*>> exchanges_;  // in the order of backward
  bool has_function_ = false;
  bool has_new_function_ = false;
};

}  // namespace lockstep::detail
