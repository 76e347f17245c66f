#include "support/networks.hpp"

#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "lockstep/detail/transport/hierarchy/transport.hpp"
#include "support/memory_network.hpp"
#include "support/played_hosts.hpp"
#include "support/ranks.hpp"
#ifdef TEST_HAS_UCX
#include "lockstep/ucx/communicator.hpp"
#endif

namespace test {

namespace detail = lockstep::detail;

traffic on_played_hosts(int ranks, const std::string& hosts,
                        const std::function<void(lockstep::host::communicator&)>& body) {
  memory_network::cables shared;
  on_threads(ranks, [&](lockstep::job& job) {
    play_hosts(job, hosts);
    auto world = detail::connect_job<lockstep::host::transport>(job, [&](detail::group& members) {
      const auto open_network = [&] { return std::make_unique<memory_network>(members, shared); };
      return detail::hierarchy_transport::connect(members, open_network, true);
    });
    body(world);
  });
  return shared.bytes;
}

lockstep::host::communicator connect_through_ucx(lockstep::job& job, const std::string& hosts) {
  play_hosts(job, hosts);
#ifdef TEST_HAS_UCX
  const lockstep::ucx::communicator world = lockstep::ucx::connect(job);
  return detail::access::make<lockstep::host::communicator>(job, detail::access::state(world));
#else
  throw std::logic_error("these tests were built without UCX");
#endif
}

}  // namespace test
