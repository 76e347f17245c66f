// The pieces of each parameter that this rank updates, as tensors that a stock optimizer can step.
#pragma once

#include <ATen/ATen.h>

#include <cstdint>
#include <limits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/step.hpp"

namespace lockstep::detail {

struct parameter_piece {
  at::Tensor tensor;  ///< The optimizer's state belongs to this very object.
  std::int64_t offset = 0;
};

class parameter_pieces {
 public:
  /// Null for a parameter that every rank updates whole.
  const std::vector<parameter_piece>* pieces_of(const at::Tensor& parameter) const {
    const auto found = pieces_.find(parameter.unsafeGetTensorImpl());
    return found == pieces_.end() ? nullptr : &found->second;
  }

 protected:
  ~parameter_pieces() = default;

  /// A parameter of which this rank has nothing gets an empty piece, so that every rank counts its steps.
  void cut(const std::vector<at::Tensor>& by_slot, const std::vector<shard>& shards) {
    for (const shard& own : shards) {
      const at::Tensor& parameter = by_slot[own.parameter.index()];
      const auto offset = static_cast<std::int64_t>(own.offset);
      pieces_[parameter.unsafeGetTensorImpl()].push_back(
          {part_of(parameter, offset, static_cast<std::int64_t>(own.size)), offset});
    }
    for (const at::Tensor& parameter : by_slot) {
      std::vector<parameter_piece>& pieces = pieces_[parameter.unsafeGetTensorImpl()];
      if (pieces.empty()) pieces.push_back({part_of(parameter, 0, 0), 0});
      bool owns_first = false;
      for (const parameter_piece& piece : pieces) owns_first |= piece.offset == 0 && piece.tensor.numel() != 0;
      if (!owns_first && parameter.numel() != 0) partly_foreign_.push_back(parameter);
    }
  }

  /// In place of each parameter, its pieces, with their parts of its gradient.
  std::vector<at::Tensor> with_gradients(const std::vector<at::Tensor>& parameters) const {
    std::vector<at::Tensor> stepped;
    for (const at::Tensor& parameter : parameters) {
      const std::vector<parameter_piece>* const pieces = pieces_of(parameter);
      if (pieces == nullptr) stepped.push_back(parameter);
      if (pieces == nullptr || !parameter.grad().defined()) continue;
      for (const auto& [piece, offset] : *pieces) {
        piece.set_data(part_of(parameter, offset, piece.numel()));  // `load` and `to` move a parameter
        piece.mutable_grad() = part_of(parameter.grad(), offset, piece.numel());
        stepped.push_back(piece);
      }
    }
    return stepped;
  }

  void release_gradients() const {
    for (const auto& each : pieces_) {
      for (const parameter_piece& piece : each.second) piece.tensor.mutable_grad().reset();
    }
  }

  /// Puts infinity into an element of a gradient that is another rank's, and so of no use here. Whatever scales the
  /// gradients by their norm then turns it into NaN. Once is enough to show a habit.
  void lay_tripwire() {
    for (const at::Tensor& parameter : std::exchange(partly_foreign_, {})) {
      if (!parameter.grad().defined()) continue;
      tripwire_ = part_of(parameter.grad(), 0, 1).fill_(std::numeric_limits<double>::infinity());
      return;
    }
  }

  bool has_tripped() {
    const at::Tensor wire = std::exchange(tripwire_, {});
    const bool is_tripped = wire.defined() && wire.isnan().item<bool>();
    if (wire.defined()) wire.zero_();
    return is_tripped;
  }

 private:
  /// In the order of memory, as shards count.
  static at::Tensor part_of(const at::Tensor& whole, std::int64_t offset, std::int64_t size) {
    return whole.detach().as_strided({size}, {1}, whole.storage_offset() + offset).detach();
  }

  std::unordered_map<const void*, std::vector<parameter_piece>> pieces_;
  std::vector<at::Tensor> partly_foreign_;
  at::Tensor tripwire_;
};

}  // namespace lockstep::detail
