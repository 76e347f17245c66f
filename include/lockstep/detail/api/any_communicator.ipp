// The bodies of communicator.hpp that are the same for every transport.
#pragma once

#include "lockstep/detail/base/adapter_services.hpp"
#include "lockstep/detail/engine/working_alone.hpp"
#include "lockstep/detail/group/same_value.hpp"

namespace lockstep::detail {

LOCKSTEP_DETAIL_API const std::shared_ptr<sampler_record>& samplers_of(const any_comm& comm) noexcept {
  return comm.samplers();
}

LOCKSTEP_DETAIL_API void require_same(any_comm& comm, std::string_view what, const tensor_view& value,
                                      std::string_view shown, call_site site) {
  constexpr std::size_t most_shown = 200;
  const auto turn = comm.take_turn(site);
  comm.arguments().require_usable("require_same", value, false);
  comm.check(site);
  if (comm.size() == 1) return;
  const std::string words =
      shown.empty() ? counted(value.size(), "element") : concat("'", shown.substr(0, most_shown), "'");
  require_same_text(comm.group(), what, concat(words, " (digest ", digest_of(comm, value), ")"), site);
}

LOCKSTEP_DETAIL_API int gpu_of(const any_comm& comm) noexcept { return comm.gpu(); }

LOCKSTEP_DETAIL_API void warn(const any_comm& comm, std::string_view text) { comm.warn(text); }

LOCKSTEP_DETAIL_API bool is_working_alone(const any_comm& comm) { return working_alone::of(comm)->is_any_thread(); }

LOCKSTEP_DETAIL_API std::shared_ptr<void> shared_in_rank(const any_comm& comm, const char* name,
                                                         std::shared_ptr<void> fresh) {
  const auto owner = comm.group().job().shared<std::shared_ptr<void>>(name, std::move(fresh));
  return {owner, owner->get()};
}

}  // namespace lockstep::detail
