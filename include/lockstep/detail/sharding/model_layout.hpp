// Where each parameter of a fully sharded model lies: whole in its unit's buffer, and in part in this rank's shards.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/base/described_model.hpp"
#include "lockstep/detail/engine/shard_map.hpp"
#include "lockstep/detail/group/any_comm.hpp"

namespace lockstep::detail {

/// Elements of a buffer.
struct element_run {
  std::size_t start = 0;
  std::size_t count = 0;
};

/// A unit's trained parameters, or its frozen ones. Each rank owns an equal part of it, padding included.
struct unit_block {
  element_run in_buffer;
  element_run in_shards;              ///< What this rank owns, without the padding,
  std::vector<element_run> own_runs;  ///< and the same in the buffer.
};

struct unit_layout {
  /// The trained block comes first, and a buffer of gradients has only that.
  std::array<unit_block, 2> blocks;

  const unit_block& trained() const noexcept { return blocks[0]; }
  std::size_t count() const noexcept { return blocks[1].in_buffer.start + blocks[1].in_buffer.count; }
};

struct parameter_layout {
  std::size_t start = 0;  ///< In its unit's buffer.
  std::size_t count = 0;
  shard own;  ///< Its `state_offset` is in the shards, where frozen parameters follow all trained ones.
};

class model_layout {
 public:
  /// Local. Throws a usage error for a description that makes no sense.
  LOCKSTEP_DETAIL_COLD model_layout(described_model model, const any_comm& comm)
      : model_(std::move(model)), units_(model_.units.size()), parameters_(model_.parameters.size()) {
    require_valid(comm);
    for (const bool is_frozen : {false, true}) {
      place_in_buffers(is_frozen, shard_map(comm.rank(), comm.size()));
      place_in_shards(is_frozen, static_cast<std::size_t>(comm.rank()), static_cast<std::size_t>(comm.size()));
      if (!is_frozen) trained_count_ = own_count_;
    }
  }

  const described_model& described() const noexcept { return model_; }
  const std::vector<unit_layout>& units() const noexcept { return units_; }
  const std::vector<parameter_layout>& parameters() const noexcept { return parameters_; }
  /// This rank's parts of the trained parameters.
  const std::vector<shard>& shards() const noexcept { return shards_; }
  /// The elements that this rank owns: of trained parameters, and of all.
  std::size_t trained_count() const noexcept { return trained_count_; }
  std::size_t own_count() const noexcept { return own_count_; }

  /// A parameter's shape over `data`.
  tensor_view shaped(std::size_t parameter, void* data, dtype type, memory_kind memory) const {
    return tensor_view(data, parameters_[parameter].count, type, memory).with_shape(model_.parameters[parameter].shape);
  }

  /// Lines like those of `describe_model`.
  LOCKSTEP_DETAIL_COLD std::string describe(dtype type) const {
    std::string lines;
    for (const std::string& name : model_.units) lines += concat("unit '", name, "'", '\0');
    lines += concat("no more than ", counted(units_.size(), "unit"), '\0');
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      const described_parameter& each = model_.parameters[index];
      lines += concat(each.is_frozen ? "frozen " : "", "parameter '", each.name, "' as ",
                      detail::describe(shaped(index, nullptr, type, memory_kind::host)), " in unit '",
                      model_.units[each.unit], "'", '\0');
    }
    return lines + concat("no more than ", counted(parameters_.size(), "parameter"), '\0');
  }

 private:
  /// In elements. Matrix products are fastest on operands that start on 128 bytes.
  static constexpr std::size_t alignment = 64;
  static constexpr std::size_t most_elements = std::size_t{1} << 40U;
  static constexpr std::size_t most_units = std::size_t{1} << 16U;

  LOCKSTEP_DETAIL_COLD void require_valid(const any_comm& comm) {
    if (units_.size() > most_units) comm.refuse("a model has ", units_.size(), " units; use at most ", most_units);
    std::set<std::string> names;
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      const described_parameter& each = model_.parameters[index];
      const auto refuse = [&](const char* why) { comm.refuse("parameter '", each.name, "' ", why); };
      if (each.unit >= units_.size()) refuse("is in a unit that this list lacks; use a unit from its `add_unit`");
      if (!names.insert(each.name).second) {
        refuse(
            "was added twice; give each parameter its own name, and for a tied weight add it once and gather its "
            "unit wherever it is used");
      }
      if (each.shape.size() > tensor_view::max_dimensions) refuse("has more than 8 dimensions; merge some");
      std::size_t& count = parameters_[index].count = 1;
      for (const std::int64_t extent : each.shape) {
        if (extent < 0 || (count != 0 && static_cast<std::size_t>(extent) > most_elements / count))
          refuse("has a negative extent, or more than 2^40 elements; check its shape");
        count *= static_cast<std::size_t>(extent);
      }
    }
  }

  LOCKSTEP_DETAIL_COLD void place_in_buffers(bool is_frozen, const shard_map& owners) {
    for (unit_layout& unit : units_) {
      if (is_frozen) unit.blocks[1].in_buffer.start = round_up(unit.trained().in_buffer.count, alignment);
    }
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      if (model_.parameters[index].is_frozen != is_frozen) continue;
      element_run& block = units_[model_.parameters[index].unit].blocks[is_frozen ? 1 : 0].in_buffer;
      block.count = round_up(block.count, alignment);
      parameters_[index].start = block.start + block.count;
      block.count += parameters_[index].count;
    }
    for (unit_layout& unit : units_) {
      std::size_t& count = unit.blocks[is_frozen ? 1 : 0].in_buffer.count;
      count = owners.padded_count(count);
    }
  }

  LOCKSTEP_DETAIL_COLD void place_in_shards(bool is_frozen, std::size_t rank, std::size_t ranks) {
    std::vector<std::vector<std::size_t>> members(units_.size());
    for (std::size_t index = 0; index < parameters_.size(); ++index) {
      if (model_.parameters[index].is_frozen == is_frozen) members[model_.parameters[index].unit].push_back(index);
    }
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      unit_block& block = units_[unit].blocks[is_frozen ? 1 : 0];
      const std::size_t share = block.in_buffer.count / ranks;
      const std::size_t begin = block.in_buffer.start + rank * share;
      block.in_shards.start = own_count_;
      for (const std::size_t index : members[unit]) {
        parameter_layout& each = parameters_[index];
        const std::size_t first = std::max(begin, each.start);
        const std::size_t end = std::min(begin + share, each.start + each.count);
        each.own = {slot(index), first < end ? first - each.start : 0, first < end ? end - first : 0, own_count_};
        if (first >= end) continue;
        block.own_runs.push_back({first, end - first});
        if (!is_frozen) shards_.push_back(each.own);
        own_count_ += each.own.size;
      }
      block.in_shards.count = own_count_ - block.in_shards.start;
    }
  }

  described_model model_;
  std::vector<unit_layout> units_;
  std::vector<parameter_layout> parameters_;
  std::vector<shard> shards_;
  std::size_t trained_count_ = 0;
  std::size_t own_count_ = 0;
};

}  // namespace lockstep::detail
