// Reproducible sums. The global batch has a fixed number of leaves, and their gradients are added in
// one binary tree whichever ranks hold them: each rank adds up the subtrees that are wholly its own,
// and the owner of each range of elements adds up the rest. The transport only moves bytes.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/detail/engine/bucket_reduction.hpp"
#include "lockstep/detail/engine/gradient_sums.hpp"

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
template <class Device>
class leaf_tree final : public bucket_reduction {
 public:
  /// `leaves` is a power of two, and at least the world size.
  LOCKSTEP_DETAIL_COLD leaf_tree(device_comm<Device>& comm, const bucket_plan& plan, shard_map& shards,
                                 std::size_t leaves, step_numbers* numbers)
      : comm_(comm), plan_(plan), shards_(shards), leaves_(leaves), numbers_(numbers) {
    const auto ranks = static_cast<std::size_t>(comm.size());
    std::size_t depth = 0;
    std::size_t nodes = 0;
    subtrees_ = std::vector<std::vector<tree_node>>(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      for (auto leaf = leaf_begin(static_cast<int>(rank)); leaf < leaf_begin(static_cast<int>(rank) + 1); ++leaf) {
        if (static_cast<int>(rank) == comm.rank()) depth = std::max(depth, subtrees_[rank].size() + 1);
        push_node(subtrees_[rank], {leaf, 1}, [](std::size_t, std::size_t) {});
      }
      rounds_ = std::max(rounds_, subtrees_[rank].size());
      nodes += subtrees_[rank].size();
    }
    for (std::size_t level = 0; level < depth; ++level) sums_.emplace_back(comm.device(), plan);
    std::size_t part_bytes = 256;
    for (const bucket& each : plan) {
      part_bytes = std::max(part_bytes, shards.stride(each.count) * size_of(arithmetic_type(each.type)));
    }
    parts_ = comm.device().allocate(nodes * part_bytes);
  }

  /// This rank adds leaves [first_leaf, end_leaf).
  std::size_t first_leaf() const noexcept { return leaf_begin(comm_.rank()); }
  std::size_t end_leaf() const noexcept { return leaf_begin(comm_.rank() + 1); }

  std::size_t memory_bytes() const noexcept override { return parts_.size() + sums_.size() * sums_[0].memory_bytes(); }

  /// `*scale` turns the gradients into the leaf's sum. Where it is exactly 1 or 0, a right leaf is
  /// added straight to its sibling; otherwise the product must be rounded first, as on other world sizes.
  void add_leaf(std::size_t leaf, bool is_first, span<const slice> gradients, const double* scale,
                bool scale_is_exact) {
    if (is_first) stack_.clear();
    auto& device = comm_.device();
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

  slice_list own_term(std::size_t index, slice_list /*gradients*/) override {
    slices_.assign(1, sums_[0][index]);
    return slices_;
  }

  /// Finishes the tree for one bucket. The gradients were added leaf by leaf, so it only writes to them.
  void reduce(const call_context& context, std::size_t index, slice_list gradients) override {
    const slice whole = sums_[0][index];
    const partition owners = shards_.owners(whole.count);
    const slice own = owners.part_of(whole, comm_.rank());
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
    comm_.device().fill(own.data, 0, own.bytes());
    comm_.device().pack(only(held_[0]), own, &numbers_->scale, pack_mode::add);
    comm_.all_gather(context, own.data, whole, owners);
    comm_.device().unpack(whole, gradients, {nullptr, &numbers_->non_finite});
  }

 private:
  std::size_t leaf_begin(int rank) const noexcept {
    return share_begin(leaves_, static_cast<std::uint64_t>(rank), static_cast<std::uint64_t>(comm_.size()));
  }

  void add(const slice& to, const slice& from) { comm_.device().pack(only(from), to, nullptr, pack_mode::add); }

  /// In round k, every rank that has a k-th subtree deals it out to the owners.
  void collect_subtrees(const call_context& context, std::size_t index, partition owners) {
    const std::size_t length = owners.count(comm_.rank());
    slice next{parts_.data(), 0, sums_[0][index].type};
    received_.clear();
    for (std::size_t round = 0; round < rounds_; ++round) {
      received_offsets_.assign(1, 0);
      for (const std::vector<tree_node>& held : subtrees_) {
        received_.push_back(next.part(received_offsets_.back(), length));
        received_offsets_.push_back(received_offsets_.back() + (round < held.size() ? length : 0));
      }
      next.count = received_offsets_.back();
      const bool sends = round < subtrees_[static_cast<std::size_t>(comm_.rank())].size();
      comm_.all_to_all(context, sends ? sums_[round][index] : slice{nullptr, 0, next.type},
                       sends ? owners : all_at(0, comm_.size(), 0, empty_offsets_), next, partition(received_offsets_));
      next.data = next.at(next.count);
    }
  }

  device_comm<Device>& comm_;
  const bucket_plan& plan_;
  shard_map& shards_;
  std::size_t leaves_;
  step_numbers* numbers_;
  std::vector<std::vector<tree_node>> subtrees_;  // what each rank holds once it has added all its leaves
  std::size_t rounds_ = 0;
  std::vector<gradient_sums<Device>> sums_;  // one for each place on the stack
  typename Device::memory parts_;
  std::vector<tree_node> stack_;
  std::vector<slice> slices_;
  std::vector<slice> received_;
  std::vector<slice> held_;
  std::vector<std::size_t> received_offsets_;
  std::vector<std::size_t> empty_offsets_;
};

}  // namespace lockstep::detail
