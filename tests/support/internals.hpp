// The few parts behind a job and a communicator that tests look at.
#pragma once

#include <memory>
#include <string>

#include "lockstep/communicator.hpp"

// After the declarations.
#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/device/host/device.hpp"

namespace test {

inline lockstep::detail::monitor& monitor_of(const lockstep::job& job) {
  return lockstep::detail::access::state(job)->monitor();
}

template <class Transport>
lockstep::detail::call_log& log_of(const lockstep::communicator<Transport>& world) {
  return lockstep::detail::access::state(world)->group().log();
}

/// Exchanges text between all of a job's ranks, outside every transport.
class side_channel {
 public:
  explicit side_channel(const lockstep::job& job)
      : group_(lockstep::detail::group::of_job(*lockstep::detail::access::state(job))) {}

  std::string broadcast(const std::string& text = {}) const {
    return group_->broadcast(lockstep::detail::operation::exchange, {}, text);
  }
  std::vector<std::string> all_gather(const std::string& text = {}) const {
    const auto join = [](const std::vector<std::string>& parts) {
      lockstep::detail::wire_writer out;
      for (const std::string& part : parts) out.put_text(part);
      return std::string(out.bytes());
    };
    const std::string joined = group_->decide(lockstep::detail::operation::exchange, {}, text, join);
    std::vector<std::string> parts;
    for (lockstep::detail::wire_reader in(joined); !in.done();) parts.emplace_back(in.get_text());
    return parts;
  }
  lockstep::detail::group& group() const noexcept { return *group_; }

 private:
  std::unique_ptr<lockstep::detail::group> group_;
};

}  // namespace test
