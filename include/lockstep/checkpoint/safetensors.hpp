// Weights as one safetensors file, which PyTorch, JAX and NumPy open. Needs nlohmann/json.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/communicator.hpp"

namespace lockstep {
namespace detail {

void save_together(any_comm& comm, const std::string& path, const std::vector<named_view>& tensors,
                   const std::map<std::string, std::string>& metadata, call_site site);
void load_together(any_comm& comm, const std::string& path, const std::vector<named_view>& tensors, call_site site);

}  // namespace detail

/// Writes host tensors, atomically and durably: `path` holds its old contents or all of the new.
/// It blocks and does not communicate, so call it on one rank. Throws a data error if the file cannot be written.
void save_safetensors(const std::string& path, const std::vector<named_view>& tensors,
                      const std::map<std::string, std::string>& metadata = {});

/// Fills host tensors from those of the same names, which must agree in dtype and size, and in shape where the view has
/// several dimensions. Other tensors in the file are passed over. A file that is refused throws a data error, and
/// changes no tensor. It blocks and does not communicate.
void load_safetensors(const std::string& path, const std::vector<named_view>& tensors);

/// Rank 0 writes its tensors, which may be on the GPU. Every rank must call it; all block, and all throw if it fails.
template <class Transport>
void save_safetensors(const communicator<Transport>& world, const std::string& path,
                      const std::vector<named_view>& tensors, const std::map<std::string, std::string>& metadata = {},
                      detail::call_site site = detail::call_site::here()) {
  detail::save_together(*detail::access::state(world), path, tensors, metadata, site);
}

/// Every rank reads the file into its tensors, which may be on the GPU. Every rank must call it; all block, and all
/// throw if any fails.
template <class Transport>
void load_safetensors(const communicator<Transport>& world, const std::string& path,
                      const std::vector<named_view>& tensors, detail::call_site site = detail::call_site::here()) {
  detail::load_together(*detail::access::state(world), path, tensors, site);
}

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/safetensors.ipp"
#endif
