// This rank's shards of the weights and gradients, and the collectives between them and whole units.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

#include "lockstep/detail/engine/bucket_exchange.hpp"
#include "lockstep/detail/engine/step_totals.hpp"
#include "lockstep/detail/sharding/model_layout.hpp"

namespace lockstep::detail {

struct shard_types {
  dtype kept;      ///< In the shards.
  dtype computed;  ///< In the units' buffers.
  dtype wire;
};

template <class Device>
class shard_store {
 public:
  using stream_type = typename Device::stream_type;

  /// It borrows the groups and the layout. `replicas` may be null.
  LOCKSTEP_DETAIL_COLD shard_store(device_comm<Device>& comm, device_comm<Device>* replicas, const model_layout& layout,
                                   shard_types types, stream_type stream)
      : comm_(comm),
        replicas_(replicas),
        device_(comm.device()),
        types_(types),
        owners_(comm.rank(), comm.size()),
        exchange_(comm, owners_),
        value_memory_(allocate(layout.own_count())),
        gradient_memory_(allocate(layout.trained_count())),
        values_{value_memory_.data(), layout.own_count(), types.kept},
        gradients_{gradient_memory_.data(), layout.trained_count(), types.kept} {
    std::size_t largest = 0;
    for (const unit_layout& unit : layout.units()) largest = std::max(largest, unit.trained().in_buffer.count);
    if (types.computed != types.kept && comm.size() > 1) widened_ = allocate(largest);
    if (types.wire != types.kept && comm.size() > 1) exchange_.prepare(largest, types.wire);
    if (replicas != nullptr) {
      replica_owners_.emplace(replicas->rank(), replicas->size());
      replica_exchange_.emplace(*replicas, *replica_owners_);
    }
    runs_.reserve(layout.parameters().size());
    device_.enqueue(stream, [&] {
      device_.fill(values_.data, 0, values_.bytes());
      device_.fill(gradients_.data, 0, gradients_.bytes());
    });
  }

  const shard_types& types() const noexcept { return types_; }
  /// Those of trained parameters come first.
  const slice& values() const noexcept { return values_; }
  const slice& gradients() const noexcept { return gradients_; }

  std::size_t memory_bytes() const noexcept {
    return value_memory_.size() + gradient_memory_.size() + widened_.size() + exchange_.memory_bytes() +
           (replica_exchange_ ? replica_exchange_->memory_bytes() : 0);
  }

  /// Inside a task. Fills `buffer` with the unit's whole weights.
  void gather(const call_context& context, const unit_layout& unit, void* buffer) {
    const slice whole{buffer, unit.count(), types_.computed};
    for (const unit_block& block : unit.blocks) {
      if (block.in_shards.count != 0) device_.unpack(part_of(values_, block.in_shards), own_runs(block, whole), {});
      if (block.in_buffer.count != 0 && comm_.size() > 1)
        exchange_.gather_shards(context, only(part_of(whole, block.in_buffer)));
    }
  }

  /// Inside a task. Sums `fold_scale` times each rank's `buffer` into the shards, and clears the buffer.
  void reduce(const call_context& context, const unit_block& block, void* buffer, step_numbers* numbers,
              pack_mode mode) {
    const slice written{buffer, block.in_buffer.count, types_.computed};
    slice sums = written;
    if (comm_.size() > 1) {
      if (written.type != types_.kept) {
        sums = {widened_.data(), written.count, types_.kept};
        device_.pack(only(written), sums, nullptr, pack_mode::assign);
      }
      exchange_.reduce_shard(context, only(sums), types_.wire, &numbers->fold_scale, &numbers->non_finite);
    }
    if (block.in_shards.count != 0) {
      device_.pack(own_runs(block, sums), part_of(gradients_, block.in_shards),
                   comm_.size() == 1 ? &numbers->fold_scale : nullptr, mode);
    }
    device_.fill(buffer, 0, written.bytes());
  }

  /// Inside a task, for a unit that no pass of the step has reduced.
  void clear_gradients(const unit_block& block) {
    const slice own = part_of(gradients_, block.in_shards);
    device_.fill(own.data, 0, own.bytes());
  }

  /// Outside a task. Adds up the replicas' sums, multiplies them by the step's `scale`, and looks for an overflow.
  void take_mean(step_numbers* numbers, stream_type stream, call_site site) {
    if (gradients_.count == 0) return;
    if (replicas_ == nullptr)
      return device_.enqueue(stream, [&] { device_.scale(only(gradients_), &numbers->scale, &numbers->non_finite); });
    replicas_->device().enqueue(stream, [&] {
      for (std::size_t index = 0; index * piece_count < gradients_.count; ++index) {
        replica_exchange_->all_reduce({purpose::bucket, site, index}, only(piece_of(gradients_, index)), types_.wire,
                                      &numbers->scale, &numbers->non_finite);
      }
    });
  }

  /// Outside a task, and it blocks. Only the first rank of the first replica reads `whole`.
  LOCKSTEP_DETAIL_COLD void assign(const parameter_layout& parameter, const tensor_view& whole, stream_type stream,
                                   call_site site) {
    const shard& own = parameter.own;
    const call_context context{purpose::set_up, site, own.parameter.index()};
    const slice mine = values_.part(own.state_offset, own.size);
    if (replicas_ == nullptr || replicas_->rank() == 0) {
      const std::size_t room = std::min(parameter.count, piece_count);
      const typename Device::memory converted = allocate(room);
      const auto uploaded =
          device_.allocate(comm_.rank() == 0 ? std::max<std::size_t>(room * size_of(whole.type()), 1) : 1);
      device_.enqueue(stream, [&] {
        for (std::size_t start = 0; start < parameter.count; start += piece_count) {
          const slice piece{converted.data(), std::min(piece_count, parameter.count - start), types_.kept};
          if (comm_.rank() == 0) convert(whole.subview(start, piece.count), uploaded.data(), piece);
          comm_.broadcast(context, piece, 0);
          const std::size_t first = std::max(start, own.offset);
          const std::size_t end = std::min(start + piece.count, own.offset + own.size);
          if (first < end)
            device_.copy(mine.at(first - own.offset), piece.at(first - start), (end - first) * size_of(piece.type));
        }
      });
      device_.wait();
    }
    if (replicas_ == nullptr || mine.count == 0) return;
    replicas_->device().enqueue(stream, [&] { replicas_->broadcast(context, mine, 0); });
    replicas_->device().wait();
  }

  /// Outside a task, on every member, and it blocks. The sum of the squares of each parameter's whole value.
  LOCKSTEP_DETAIL_COLD std::vector<double> squares_of(const std::vector<parameter_layout>& parameters,
                                                      stream_type stream, call_site site) {
    std::vector<double> squares(parameters.size());
    if (squares.empty()) return squares;
    const typename Device::memory memory = device_.allocate(squares.size() * sizeof(double));
    const slice sums{memory.data(), squares.size(), dtype::f64};
    device_.enqueue(stream, [&] {
      for (std::size_t index = 0; index < squares.size(); ++index) {
        const shard& own = parameters[index].own;
        device_.sum_of_squares(only(values_.part(own.state_offset, own.size)), static_cast<double*>(sums.data) + index);
      }
      comm_.all_reduce({purpose::step_begin, site}, sums, reduce_op::sum);
      device_.load(squares.data(), sums.data, sums.bytes());
    });
    return squares;
  }

 private:
  /// What has no unit to bound it goes in pieces of this many elements.
  static constexpr std::size_t piece_count = std::size_t{1} << 22U;

  static slice part_of(const slice& whole, element_run run) noexcept { return whole.part(run.start, run.count); }
  static slice piece_of(const slice& whole, std::size_t index) noexcept {
    return whole.part(index * piece_count, std::min(piece_count, whole.count - index * piece_count));
  }

  typename Device::memory allocate(std::size_t count) const {
    return device_.allocate(std::max<std::size_t>(count, 1) * size_of(types_.kept));
  }

  slice_list own_runs(const unit_block& block, const slice& buffer) {
    runs_.clear();
    for (const element_run& run : block.own_runs) runs_.push_back(part_of(buffer, run));
    return runs_;
  }

  void convert(const tensor_view& from, void* on_device, const slice& to) {
    slice source = slice_of(from);
    if (from.memory() != Device::kind) {
      device_.store(on_device, from.data(), from.size_bytes());
      source.data = on_device;
    }
    device_.pack(only(source), to, nullptr, pack_mode::assign);
  }

  device_comm<Device>& comm_;
  device_comm<Device>* replicas_;
  Device& device_;
  shard_types types_;
  shard_map owners_;
  bucket_exchange<Device> exchange_;
  std::optional<shard_map> replica_owners_;
  std::optional<bucket_exchange<Device>> replica_exchange_;
  typename Device::memory value_memory_;
  typename Device::memory gradient_memory_;
  typename Device::memory widened_;  ///< A unit's gradients as `kept`, in which they are summed.
  slice values_;
  slice gradients_;
  std::vector<slice> runs_;  // the tasks' scratch
};

}  // namespace lockstep::detail
