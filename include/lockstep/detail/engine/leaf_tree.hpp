// Reproducible sums. The global batch has a fixed number of leaves, and their gradients are added in
// one binary tree whichever ranks hold them: each rank adds up the subtrees that are wholly its own,
// and the owner of each range of elements adds up the rest. The transport only moves bytes.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/detail/engine/gradient_sums.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

/// The subtree over leaves [first, first + leaves).
struct tree_node {
  std::size_t first;
  std::size_t leaves;

  bool is_left_sibling_of(const tree_node& right) const noexcept {
    return leaves == right.leaves && first % (2 * leaves) == 0 && first + leaves == right.first;
  }
};

/// Pushes a node on a stack of finished subtrees, calling `add(left, right)` with the stack places of
/// each pair of siblings that this completes.
template <class Add>
void push_node(std::vector<tree_node>& stack, tree_node node, const Add& add) {
  for (; !stack.empty() && stack.back().is_left_sibling_of(node); stack.pop_back()) {
    add(stack.size() - 1, stack.size());
    node = {stack.back().first, 2 * node.leaves};
  }
  stack.push_back(node);
}

/// `add_leaf` and `reduce` run inside a task.
template <class Transport>
class leaf_tree {
 public:
  /// `leaves` is a power of two, and at least the world size.
  leaf_tree(channel<Transport>& link, const bucket_plan& plan, std::size_t leaves) : link_(link), plan_(plan) {
    const auto ranks = static_cast<std::size_t>(link.size());
    std::size_t depth = 0;
    std::size_t nodes = 0;
    subtrees_.resize(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (auto leaf = share_begin(leaves, rank, ranks); leaf < share_begin(leaves, rank + 1, ranks); ++leaf) {
        if (static_cast<int>(rank) == link.rank()) depth = std::max(depth, subtrees_[rank].size() + 1);
        push_node(subtrees_[rank], {leaf, 1}, [](std::size_t, std::size_t) {});
      }
      rounds_ = std::max(rounds_, subtrees_[rank].size());
      nodes += subtrees_[rank].size();
    }
    for (std::size_t level = 0; level < depth; ++level) sums_.emplace_back(link.device(), plan);
    std::size_t part_bytes = 256;
    for (const bucket& each : plan) {
      part_bytes = std::max(part_bytes, shard_stride(each.count, link.size()) * size_of(arithmetic_type(each.type)));
    }
    parts_ = link.device().allocate(nodes * part_bytes);
  }

  std::size_t memory_bytes() const noexcept { return parts_.size() + sums_.size() * sums_[0].memory_bytes(); }

  /// `*scale` turns the gradients into the leaf's sum. Where it is exactly 1 or 0, a right leaf is
  /// added straight to its sibling; otherwise the product must be rounded first, as on other world sizes.
  void add_leaf(std::size_t leaf, bool is_first, span<const slice> gradients, const double* scale,
                bool scale_is_exact) {
    if (is_first) stack_.clear();
    auto& device = link_.device();
    const tree_node node{leaf, 1};
    const bool joins_sibling = scale_is_exact && !stack_.empty() && stack_.back().is_left_sibling_of(node);
    const std::size_t place = stack_.size();
    for (std::size_t index = 0; index < plan_.size(); ++index) {
      slices_of(plan_[index], gradients, slices_);
      device.pack(slices_, sums_[joins_sibling ? place - 1 : place][index], scale,
                  joins_sibling ? pack_mode::add : pack_mode::assign);
    }
    push_node(stack_, node, [&](std::size_t left, std::size_t right) {
      if (joins_sibling && right == place) return;
      for (std::size_t index = 0; index < plan_.size(); ++index) add(sums_[left][index], sums_[right][index]);
    });
  }

  /// Finishes the tree for one bucket. Returns `*scale` times its root, the same on every rank.
  slice reduce(const call_context& context, std::size_t index, const double* scale) {
    const slice whole = sums_[0][index];
    const partition owners =
        strided(shard_stride(whole.count, link_.size()), link_.size(), whole.count, owner_offsets_);
    const slice own = owners.part_of(whole, link_.rank());
    collect_subtrees(context, index, owners);

    stack_.clear();
    held_.clear();
    for (std::size_t rank = 0; rank < subtrees_.size(); ++rank) {
      for (std::size_t round = 0; round < subtrees_[rank].size(); ++round) {
        held_.resize(stack_.size());
        held_.push_back(received_[round * subtrees_.size() + rank]);
        push_node(stack_, subtrees_[rank][round],
                  [&](std::size_t left, std::size_t right) { add(held_[left], held_[right]); });
      }
    }
    // Adding to zeros turns -0 into +0: its sign would depend on which empty leaves were passed over.
    link_.device().fill(own.data, 0, own.bytes());
    link_.device().pack(only(held_[0]), own, scale, pack_mode::add);
    link_.all_gather(context, own.data, whole, owners);
    return whole;
  }

 private:
  void add(const slice& to, const slice& from) { link_.device().pack(only(from), to, nullptr, pack_mode::add); }

  /// In round k, every rank that has a k-th subtree deals it out to the owners.
  void collect_subtrees(const call_context& context, std::size_t index, partition owners) {
    const std::size_t length = owners.count(link_.rank());
    slice next{parts_.data(), 0, sums_[0][index].type};
    received_.clear();
    for (std::size_t round = 0; round < rounds_; ++round) {
      received_offsets_.assign(1, 0);
      for (const std::vector<tree_node>& held : subtrees_) {
        received_.push_back(next.part(received_offsets_.back(), length));
        received_offsets_.push_back(received_offsets_.back() + (round < held.size() ? length : 0));
      }
      next.count = received_offsets_.back();
      const bool sends = round < subtrees_[static_cast<std::size_t>(link_.rank())].size();
      link_.all_to_all(context, sends ? sums_[round][index] : slice{nullptr, 0, next.type},
                       sends ? owners : all_at(0, link_.size(), 0, empty_offsets_), next, partition(received_offsets_));
      next.data = next.at(next.count);
    }
  }

  channel<Transport>& link_;
  const bucket_plan& plan_;
  std::vector<std::vector<tree_node>> subtrees_;  // what each rank holds once it has added all its leaves
  std::size_t rounds_ = 0;
  std::vector<gradient_sums<typename Transport::device_type>> sums_;  // one for each place on the stack
  typename Transport::device_type::memory parts_;
  std::vector<tree_node> stack_;
  std::vector<slice> slices_;
  std::vector<slice> received_;
  std::vector<slice> held_;
  std::vector<std::size_t> owner_offsets_;
  std::vector<std::size_t> received_offsets_;
  std::vector<std::size_t> empty_offsets_;
};

}  // namespace lockstep::detail
