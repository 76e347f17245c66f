// The bodies of remote.hpp.
#pragma once

#include "lockstep/detail/remote/engine.hpp"
#include "lockstep/detail/remote/step_leader.hpp"

namespace lockstep::detail::rpc {

LOCKSTEP_DETAIL_API std::shared_ptr<endpoint> open_endpoint(any_comm& ranks, std::shared_ptr<any_comm> gpu,
                                                            remote::registry functions,
                                                            const remote::service_options& chosen, call_site site) {
  constexpr std::size_t least_limit = 2 * fault::longest_text;
  if (!(chosen.timeout_seconds >= 0) || chosen.concurrent_handlers < 1 || chosen.largest_message_bytes < least_limit) {
    ranks.refuse(
        "service_options needs a timeout_seconds of 0 or more, at least 1 for concurrent_handlers, and at least ",
        least_limit, " for largest_message_bytes");
  }
  for (const registered_function& each : access::state(functions)) {
    if (each.id.name.rfind(own_prefix, 0) == 0)
      ranks.refuse("the name '", each.id.name, "' begins as the library's own do; choose another");
  }
  const auto store = std::make_shared<gradient_store>();
  functions.add(reduce_function(), [store](remote::context& call, const std::vector<any_handle>& stepped,
                                           const std::vector<step_term>& terms) {
    return store->reduce(*access::state(call.service()), stepped, terms);
  });
  functions.add(update_method(), [](const reduced_step& step, remote::context& call, double factor) {
    gradient_store::update(*access::state(call.service()), step, factor);
  });

  const auto turn = ranks.take_turn(site);
  ranks.check(site);
  auto made = std::make_shared<engine>(ranks, std::move(gpu), std::move(access::state(functions)), chosen, site);
  made->gradients = store;
  return made;
}

LOCKSTEP_DETAIL_API std::shared_ptr<pass_state> begin_pass(endpoint& service) {
  const pass_id id{static_cast<std::uint64_t>(service.rank), service.gradients->number_pass()};
  return std::make_shared<pass_state>(service.shared_from_this(), id, true);
}

LOCKSTEP_DETAIL_API std::shared_ptr<pass_state> join_pass(endpoint& service, pass_id id) {
  return std::make_shared<pass_state>(service.shared_from_this(), id, false);
}

LOCKSTEP_DETAIL_API void note_dropped_gradients(endpoint& service) noexcept {
  if (service.gradients->count_dropped_pass())
    service.warn_once(
        "dropped passes",
        "keeps dropping passes that hold gradients, and has never stepped one; call remote::optimizer::step");
}

LOCKSTEP_DETAIL_API void add_gradient(pass_state& pass, const tensor_view& value, const tensor_view& gradient) {
  pass.service->gradients->add(pass, value, gradient);
}

LOCKSTEP_DETAIL_API std::shared_ptr<step_leader> make_step_leader(endpoint& service, any_comm* trainers,
                                                                  const std::vector<any_handle>& objects,
                                                                  call_site site) {
  return std::make_shared<step_leader>(service, trainers, objects, site);
}

LOCKSTEP_DETAIL_API remote::step_outcome step(step_leader& leader, const std::vector<remote::weighted_pass>& passes,
                                              const remote::step_options& chosen, call_site site) {
  return leader.step(passes, chosen, site);
}

}  // namespace lockstep::detail::rpc
