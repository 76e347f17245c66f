// Weights as safetensors files, which PyTorch, JAX and NumPy open. Needs nlohmann/json.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "lockstep/checkpoint/stored_tensor.hpp"
#include "lockstep/communicator.hpp"
#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/detail/checkpoint/byte_mover.hpp"

namespace lockstep {

struct safetensors_contents {
  std::vector<stored_tensor> tensors;  ///< Sorted by name.
  std::map<std::string, std::string> metadata;
};

/// Indices `begin`, `begin + step` and so on, below `end`, along one axis of the stored tensor that `into` names.
/// Write it as `{{"w", tensor}, axis, begin, end}`.
struct tensor_slice {
  named_view into;
  std::size_t axis = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint64_t step = 1;
};

namespace detail {

void save_together(any_comm& comm, const std::string& path, const std::vector<named_view>& tensors,
                   const std::map<std::string, std::string>& metadata, call_site site);
void load_together(any_comm& comm, const std::string& path, const std::vector<named_view>& tensors, call_site site);
void load_together(any_comm& comm, const std::string& path, const std::vector<tensor_slice>& slices, call_site site);
void save_together(any_comm& comm, const byte_mover& mover, const std::string& path, const shard_lister& model,
                   const std::map<std::string, std::string>& metadata, call_site site);
void load_together(any_comm& comm, const std::string& path, const shard_lister& model, call_site site);

}  // namespace detail

/// Writes host tensors, atomically and durably: `path` holds its old contents or all of the new.
/// It blocks and does not communicate, so call it on one rank. Throws a data error if the file cannot be written.
void save_safetensors(const std::string& path, const std::vector<named_view>& tensors,
                      const std::map<std::string, std::string>& metadata = {});

// Wherever weights are read, `path` is a safetensors file, the index of a model in several files, or the folder of
// either.

/// What the weights hold, also in dtypes that lockstep lacks. It reads only headers, blocks and does not communicate.
/// Throws a data error if a file is missing or not whole.
safetensors_contents list_safetensors(const std::string& path);

/// Fills host tensors from those of the same names, which must agree in size, and in shape where the view has several
/// dimensions. Floats convert to each other unless a value overflows, and booleans to any dtype; other dtypes must
/// agree. Other tensors in the file are passed over. A file that is refused throws a data error, and changes no tensor.
/// It blocks and does not communicate.
void load_safetensors(const std::string& path, const std::vector<named_view>& tensors);

/// The same for a slice of each tensor, without reading the rest. Each view has its slice's shape, or is flat.
void load_safetensors_slices(const std::string& path, const std::vector<tensor_slice>& slices);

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

/// The same for slices, which may differ between the ranks.
template <class Transport>
void load_safetensors_slices(const communicator<Transport>& world, const std::string& path,
                             const std::vector<tensor_slice>& slices,
                             detail::call_site site = detail::call_site::here()) {
  detail::load_together(*detail::access::state(world), path, slices, site);
}

/// Writes one file with all of a `fully_sharded` or a `pipeline`, between steps. The parts stream through rank 0, so no
/// rank holds the model. `world` has all sharers, or all stages of a pipeline, and any of their replicas. Every rank of
/// it must call this; all block, and all throw if it fails.
template <class Transport, class Model, class = detail::if_dealt_model<Model>>
void save_safetensors(const communicator<Transport>& world, const std::string& path, const Model& model,
                      const std::map<std::string, std::string>& metadata = {},
                      detail::call_site site = detail::call_site::here()) {
  detail::save_together(*detail::access::state(world), detail::mover_of(world), path,
                        detail::shard_access::lister(model), metadata, site);
}

/// Each rank reads its own part of such a model, and no more. Every rank of the model must call it, between steps; all
/// block, and all of `world` throw if any fails.
template <class Transport, class Model, class = detail::if_dealt_model<Model>>
void load_safetensors(const communicator<Transport>& world, const std::string& path, Model& model,
                      detail::call_site site = detail::call_site::here()) {
  detail::load_together(*detail::access::state(world), path, detail::shard_access::lister(model), site);
}

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/safetensors.ipp"
#endif
