// Replays forward's uses of units from last to first, in step with autograd.
//
// Autograd numbers its nodes as forward makes them, and on one thread runs them from last to first. So the numbers at
// which a use began and ended say which nodes need the unit, whatever tensors went in and out. Every use is replayed,
// also one with no node behind this rank's loss, and so all ranks make the same calls.
#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

namespace lockstep::detail {

class unit_timeline {
 public:
  struct event {
    std::size_t unit = 0;
    bool is_end = false;
    std::uint64_t next_node = at::sequence_number::peek();
  };

  void note(std::size_t unit, bool is_end) { events_.push_back({unit, is_end}); }

  std::size_t size() const noexcept { return events_.size(); }
  void truncate(std::size_t size) { events_.resize(size); }

  /// Runs `backward`, which goes through `nodes`, and gives `undo` each event before the first node that is older.
  void replay(const std::vector<torch::autograd::Node*>& nodes, const std::function<void()>& backward,
              const std::function<void(const event&)>& undo) {
    std::vector<event> left = std::exchange(events_, {});
    const auto rewind = std::make_shared<rewinder>([&](std::uint64_t node) {
      for (; !left.empty() && left.back().next_node > node; left.pop_back()) undo(left.back());
    });
    for (torch::autograd::Node* node : nodes) {
      // Those that add to a parameter's gradient have the highest number, and run as soon as they can.
      if (node->sequence_nr() != std::numeric_limits<std::uint64_t>::max())
        node->add_pre_hook(std::make_unique<before_node>(rewind, node->sequence_nr()));
    }
    backward();
    for (; !left.empty(); left.pop_back()) undo(left.back());
  }

 private:
  using rewinder = std::function<void(std::uint64_t node)>;

  struct before_node final : torch::autograd::FunctionPreHook {
    before_node(std::weak_ptr<rewinder> of_pass, std::uint64_t number) : rewind(std::move(of_pass)), node(number) {}

    torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override {
      if (const auto alive = rewind.lock()) (*alive)(node);
      return gradients;
    }

    std::weak_ptr<rewinder> rewind;
    std::uint64_t node;
  };

  std::vector<event> events_;
};

}  // namespace lockstep::detail
