// The bodies of checkpoint/safetensors.hpp.
#pragma once

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/safetensors_format.hpp"

namespace lockstep {

LOCKSTEP_DETAIL_API void save_safetensors(const std::string& path, const std::vector<named_view>& tensors,
                                          const std::map<std::string, std::string>& metadata) {
  detail::write_safetensors(path, tensors, metadata, {});
}

LOCKSTEP_DETAIL_API void load_safetensors(const std::string& path, const std::vector<named_view>& tensors) {
  detail::read_safetensors(path, tensors, {});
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
  const file_team team(comm, site);
  team.all_do([&] { read_safetensors(path, tensors, team.gpu()); });
}

}  // namespace lockstep
