// The bodies of ucx/communicator.hpp.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/transport/hierarchy/transport.hpp"
#include "lockstep/detail/transport/ucx/network.hpp"

namespace lockstep::ucx {

LOCKSTEP_DETAIL_API communicator connect(job& member) {
  return detail::connect_job<transport>(member, [](detail::group& members) {
    const detail::membership& own = members.membership();
    const auto open_network = [&] {
      return std::make_unique<detail::ucx_network>(members, detail::ucx_worker::of(members));
    };
    // A wait for the network needs no core of its own.
    return detail::hierarchy_transport::connect(members, open_network, !own.single_host() || own.has_spare_core());
  });
}

}  // namespace lockstep::ucx
