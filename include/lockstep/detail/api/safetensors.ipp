// The bodies of checkpoint/safetensors.hpp.
#pragma once

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/safetensors_format.hpp"
#include "lockstep/detail/checkpoint/streamed_weights.hpp"
#include "lockstep/detail/checkpoint/weight_loader.hpp"

namespace lockstep {
namespace detail {

inline std::vector<weight_request> requests_for(const std::vector<named_view>& tensors) {
  std::vector<weight_request> requests;
  requests.reserve(tensors.size());
  for (const named_view& tensor : tensors) requests.push_back({tensor.name, tensor.view, {}});
  return requests;
}

inline std::vector<weight_request> requests_for(const std::vector<tensor_slice>& slices) {
  std::vector<weight_request> requests;
  requests.reserve(slices.size());
  for (const tensor_slice& slice : slices) {
    requests.push_back({slice.into.name, slice.into.view, axis_range{slice.axis, slice.begin, slice.end, slice.step}});
  }
  return requests;
}

inline std::vector<weight_request> requests_for(const shard_listing& listing) {
  std::vector<weight_request> requests;
  requests.reserve(listing.tensors.size());
  for (const listed_shard& each : listing.tensors) {
    const tensor_view own = each.own();
    const tensor_shape shape = tensor_form::of(each.value).shape;
    if (each.part.size == each.value.size()) {
      requests.push_back({each.name, laid_out(own, shape, strides_of(each.value)), {}});
    } else {
      requests.push_back({each.name, own, axis_range::of_elements(each.part.offset, each.part.size), shape});
    }
  }
  return requests;
}

inline void load_weights_alone(const std::string& path, std::vector<weight_request> requests) {
  for (const std::string& warning : weight_loader(path, std::move(requests), {}).load())
    print_notice("warning: " + warning);
}

inline void load_weights_together(any_comm& comm, const std::string& path, std::vector<weight_request> requests,
                                  call_site site) {
  const file_team team(comm, site);
  std::optional<weight_loader> loader;
  // No rank changes a tensor before all have accepted their files.
  team.all_do([&] { loader.emplace(path, std::move(requests), team.gpu()); });
  std::vector<std::string> warnings;
  // The ranks mostly have the same to say, so only the lowest that has anything says it.
  const auto first = team.first_answer([&] {
    warnings = loader->load();
    return std::string(warnings.empty() ? "" : "yes");
  });
  if (!first || first->member != team.rank()) return;
  for (const std::string& warning : warnings) {
    comm.monitor().warn(concat("warning: rank ", comm.group().job_rank().value(), ": ", warning));
  }
}

}  // namespace detail

LOCKSTEP_DETAIL_API void save_safetensors(const std::string& path, const std::vector<named_view>& tensors,
                                          const std::map<std::string, std::string>& metadata) {
  detail::write_safetensors(path, tensors, metadata, {});
}

LOCKSTEP_DETAIL_API void load_safetensors(const std::string& path, const std::vector<named_view>& tensors) {
  detail::load_weights_alone(path, detail::requests_for(tensors));
}

LOCKSTEP_DETAIL_API void load_safetensors_slices(const std::string& path, const std::vector<tensor_slice>& slices) {
  detail::load_weights_alone(path, detail::requests_for(slices));
}

LOCKSTEP_DETAIL_API safetensors_contents list_safetensors(const std::string& path) {
  safetensors_contents contents;
  detail::weight_files(path).list(contents.tensors, contents.metadata);
  return contents;
}

LOCKSTEP_DETAIL_API void detail::save_together(any_comm& comm, const std::string& path,
                                               const std::vector<named_view>& tensors, const file_metadata& metadata,
                                               call_site site) {
  const file_team team(comm, site);
  // A file is replaced whole, and groups that take turns, as for the best model so far, may mean to share it.
  team.claim(path, false);
  team.all_do([&] {
    if (team.rank() == 0) write_safetensors(path, tensors, metadata, team.gpu());
  });
}

LOCKSTEP_DETAIL_API void detail::load_together(any_comm& comm, const std::string& path,
                                               const std::vector<named_view>& tensors, call_site site) {
  load_weights_together(comm, path, requests_for(tensors), site);
}

LOCKSTEP_DETAIL_API void detail::load_together(any_comm& comm, const std::string& path,
                                               const std::vector<tensor_slice>& slices, call_site site) {
  load_weights_together(comm, path, requests_for(slices), site);
}

LOCKSTEP_DETAIL_API void detail::save_together(any_comm& comm, const byte_mover& mover, const std::string& path,
                                               const shard_lister& model, const file_metadata& metadata,
                                               call_site site) {
  const file_team team(comm, site);
  team.claim(path, false);
  streamed_weights(team, mover, model).save(path, metadata);
}

LOCKSTEP_DETAIL_API void detail::load_together(any_comm& comm, const std::string& path, const shard_lister& model,
                                               call_site site) {
  const shard_listing listing = model();
  load_weights_together(comm, path, requests_for(listing), site);
  if (listing.after_load) listing.after_load();
}

}  // namespace lockstep
