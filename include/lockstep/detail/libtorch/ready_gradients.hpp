// Decides when a gradient that autograd has added to is final and may travel. What it keeps back goes with `finish`.
#pragma once

#include <cstddef>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/data_parallel.hpp"
#include "lockstep/detail/libtorch/graph_survey.hpp"

namespace lockstep::detail {

/// A function that runs a backward of its own, as reentrant checkpointing does, may add to a gradient any number of
/// times. So the first pass through each kind of function only watches, and what it adds to is kept back from then on.
///
/// Buckets also wait for the graph's last exchange. Ranks may finish their gradients in different orders, and would
/// otherwise put the two kinds of collective in different orders too.
template <class Transport>
class ready_gradients {
  using options = call_options<typename Transport::stream_type>;

 public:
  /// In the order of the slots.
  void add(const at::Tensor& parameter) {
    slots_.emplace(parameter.unsafeGetTensorImpl(), parameters_.size());
    parameters_.emplace_back();
  }

  /// Borrows `graph` until `end`.
  void begin(const graph_survey& graph, bool overlaps) {
    const std::lock_guard lock(mutex_);
    graph_ = &graph;
    overlaps_ = overlaps && !graph.has_new_function();
    waiting_.clear();
    for (tracked& each : parameters_) each.is_expected = each.has_gone = false;
    for (const at::Tensor* leaf : graph.leaves()) {
      if (const auto found = slots_.find(leaf->unsafeGetTensorImpl()); found != slots_.end())
        parameters_[found->second].is_expected = true;
    }
  }

  void end() {
    const std::lock_guard lock(mutex_);
    graph_ = nullptr;
  }

  bool is_in_pass() {
    const std::lock_guard lock(mutex_);
    return graph_ != nullptr;
  }

  /// From a hook, on any thread. Returns false outside a pass.
  bool note(data_parallel<Transport>& replica, slot place, const options& call) {
    const std::lock_guard lock(mutex_);
    if (graph_ == nullptr) return false;
    tracked& parameter = parameters_[place.index()];
    parameter.is_recomputed |= !std::exchange(parameter.is_expected, false) && graph_->has_function();
    if (parameter.has_gone) replica.ready(place, call);  // which refuses it by name
    if (overlaps_) waiting_.emplace_back(place, call);
    if (!graph_->are_exchanges_done()) return true;
    for (const auto& [waiting, on] : waiting_) {
      tracked& each = parameters_[waiting.index()];
      each.has_gone = !each.is_recomputed;
      if (each.has_gone) replica.ready(waiting, on);
    }
    waiting_.clear();
    return true;
  }

 private:
  struct tracked {
    bool is_expected = false;  // as a leaf of the graph, and it has not come yet
    bool is_recomputed = false;
    bool has_gone = false;
  };

  std::mutex mutex_;
  std::unordered_map<const void*, std::size_t> slots_;
  std::vector<tracked> parameters_;
  std::vector<std::pair<slot, options>> waiting_;
  const graph_survey* graph_ = nullptr;
  bool overlaps_ = false;
};

}  // namespace lockstep::detail
