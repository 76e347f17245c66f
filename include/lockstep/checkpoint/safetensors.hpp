// Weights as one safetensors file, which PyTorch, JAX and NumPy open. Needs nlohmann/json.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/safetensors_format.hpp"

namespace lockstep {

/// Writes host tensors, atomically and durably: `path` holds its old contents or all of the new.
/// It blocks and does not communicate, so call it on one rank.
inline void save_safetensors(const std::string& path, const std::vector<named_view>& tensors,
                             const std::map<std::string, std::string>& metadata = {}) {
  detail::write_safetensors(path, tensors, metadata, {});
}

/// Fills host tensors from those of the same names, which must agree in dtype and size, and in shape where the view has
/// several dimensions. Other tensors in the file are passed over. A refused file changes no tensor.
/// It blocks and does not communicate.
inline void load_safetensors(const std::string& path, const std::vector<named_view>& tensors) {
  detail::read_safetensors(path, tensors, {});
}

/// Rank 0 writes its tensors, which may be on the GPU. Every rank must call it; all block, and all throw if it fails.
template <class Transport>
void save_safetensors(const communicator<Transport>& world, const std::string& path,
                      const std::vector<named_view>& tensors, const std::map<std::string, std::string>& metadata = {}) {
  const detail::file_team team(world);
  team.settle();
  team.all_do([&] {
    if (team.rank() == 0) detail::write_safetensors(path, tensors, metadata, team.gpu());
  });
}

/// Every rank reads the file into its tensors, which may be on the GPU. Every rank must call it; all block, and all
/// throw if any fails.
template <class Transport>
void load_safetensors(const communicator<Transport>& world, const std::string& path,
                      const std::vector<named_view>& tensors) {
  const detail::file_team team(world);
  team.settle();
  team.all_do([&] { detail::read_safetensors(path, tensors, team.gpu()); });
}

}  // namespace lockstep
