// UCX's settings: the user's variables, and for TCP better defaults than its own.
#pragma once

#include <ucp/api/ucp.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <string>

#include "lockstep/detail/base/text.hpp"

namespace lockstep::detail {

/// `device` is the one that is known to reach the other hosts, or empty.
LOCKSTEP_DETAIL_COLD inline void set_ucx_defaults(ucp_config_t* settings, const std::string& device) {
  if (::access("/dev/infiniband", F_OK) == 0) return;
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  ucp_get_version(&major, &minor, &release);
  const auto is_at_least = [&](unsigned wanted) { return major > 1 || minor >= wanted; };
  const char* const prefix = is_at_least(17) ? "TCP_" : "";
  const auto set_for_tcp = [&](const char* name, const char* value) {
    if (std::getenv(concat("UCX_TCP_", name).c_str()) == nullptr)
      ucp_config_modify(settings, concat(prefix, name).c_str(), value);
  };
  // The job's own deadline says how long a link may be down. UCX would give it 30 s.
  set_for_tcp("KEEPIDLE", "inf");
  // Behind a firewall that drops packets, a connect that blocks would outlast the job's failure.
  set_for_tcp("CONN_NB", "y");

  // By itself UCX also tries devices that lead nowhere, such as docker0, and fails on them.
  if (device.empty() || std::getenv("UCX_NET_DEVICES") != nullptr) return;
  ucp_config_modify(settings, "NET_DEVICES", device.c_str());
  if (is_at_least(16)) set_for_tcp("BRIDGE_ENABLE", "y");
}

}  // namespace lockstep::detail
