// A module's parameter under full sharding, and which unit it belongs to.
#pragma once

#include <torch/nn/module.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "lockstep/detail/libtorch/hollow_tensor.hpp"
#include "lockstep/parameters.hpp"

namespace lockstep::detail {

struct sharded_parameter {
  std::string name;
  at::Tensor whole;  ///< The module's own.
  slot place;
  std::size_t unit = 0;
  bool is_frozen = false;

  hollow_tensor memory{};       ///< Of `whole`.
  hollow_tensor no_gradient{};  ///< Its `grad()` between steps, or an optimizer would pass `whole` over in silence.
  std::int64_t version = 0;     ///< Of `whole`, when its unit was gathered.

  at::Tensor shard{};  ///< What the optimizer updates. It is empty if this rank has none of it, or it is frozen.
  at::Tensor shard_gradient{};
  std::int64_t offset = 0;
  bool is_used_here = false;  ///< By this rank's samples, in the step under way.
};

struct module_unit {
  std::string name;
  std::vector<std::size_t> parameters{};
  bool is_found = false;  ///< In the module that was sharded.
  bool is_held = false;
};

/// Gives each parameter the innermost unit that has it, or unit 0 if several do.
struct unit_finder {
  const std::unordered_map<const torch::nn::Module*, std::size_t>& numbers;
  std::vector<module_unit>& units;
  std::unordered_map<const void*, std::size_t> owners{};

  void visit(const torch::nn::Module& module, const std::string& name, std::size_t unit) {  // NOLINT(misc-no-recursion)
    if (const auto found = numbers.find(&module); found != numbers.end()) {
      unit = found->second;
      if (!units[unit].is_found && !name.empty()) units[unit].name = name;
      units[unit].is_found = true;
    }
    for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
      std::size_t& owner = owners.emplace(parameter.unsafeGetTensorImpl(), unit).first->second;
      if (owner != unit) owner = 0;
    }
    for (const auto& child : module.named_children())
      visit(*child.value(), name.empty() ? child.key() : name + "." + child.key(), unit);
  }
};

}  // namespace lockstep::detail
