// UCX as the network between hosts. Groups share the rank's worker, and tell their messages apart by tag.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/detail/transport/network/network.hpp"
#include "lockstep/detail/transport/ucx/worker.hpp"

namespace lockstep::detail {

class ucx_network final : public network {
 public:
  ucx_network(const group& members, std::shared_ptr<ucx_worker> worker) noexcept
      : group_(members), worker_(std::move(worker)) {}

  std::string name() const override { return concat("UCX ", ucp_get_version_string()); }
  std::string address() const override { return worker_->address(); }
  void learn(const std::vector<std::string>& addresses) override { worker_->learn(addresses); }

  std::unique_ptr<network> split(const group& part) override { return std::make_unique<ucx_network>(part, worker_); }

  void post_send(transfer_batch batch, const void* data, std::size_t bytes, int to, message_tag tag) override {
    if (bytes != 0) add(batch, worker_->send(data, bytes, group_.job_rank(to).value(), tag_of(group_.rank(), tag)), to);
  }

  void post_receive(transfer_batch batch, void* data, std::size_t bytes, int from, message_tag tag) override {
    if (bytes != 0) add(batch, worker_->receive(data, bytes, tag_of(from, tag)), from);
  }

  bool test(transfer_batch batch) override {
    if (batch >= batches_.size() || batches_[batch].empty()) return true;
    worker_->poll();
    for (std::vector<pending>& own = batches_[batch]; !own.empty();) {
      const pending last = own.back();
      const ucs_status_t status = worker_->take_status(last.request);
      if (status == UCS_INPROGRESS) {
        // A receive never learns that its sender is lost.
        if (const auto [rank, cause] = worker_->first_break(); rank >= 0) fail(global_rank(rank), cause);
        return false;
      }
      own.pop_back();
      if (status != UCS_OK) fail(group_.job_rank(last.peer), status);
    }
    return true;
  }

 private:
  struct pending {
    void* request;
    int peer;
  };

  /// 44 bits of the group's id, 16 for the sender and 4 for the tag.
  ucp_tag_t tag_of(int sender, message_tag tag) const noexcept {
    static_assert(most_ranks <= 1 << 16 && message_tags <= 1 << 4);
    return mix(group_.log().identity().id) << 20U | static_cast<ucp_tag_t>(sender) << 4U | static_cast<ucp_tag_t>(tag);
  }

  void add(transfer_batch batch, ucs_status_ptr_t request, int peer) {
    if (request == nullptr) return;
    if (UCS_PTR_IS_ERR(request)) fail(group_.job_rank(peer), UCS_PTR_STATUS(request));
    if (batch >= batches_.size()) batches_.resize(batch + 1);
    batches_[batch].push_back({request, peer});
  }

  void end_turn(bool has_failed) noexcept override {
    bool has_given_up = false;
    for (std::size_t batch = 0; has_failed && batch < batches_.size(); ++batch) {
      has_given_up |= !batches_[batch].empty();
      for (const pending& each : std::exchange(batches_[batch], {})) worker_->give_up(each.request);
    }
    if (has_given_up) worker_->close();
  }

  [[noreturn]] LOCKSTEP_DETAIL_COLD void fail(global_rank peer, ucs_status_t status) const {
    raise_unless_diagnosed(
        group_.monitor(),
        error(error_kind::system,
              concat("cannot reach rank ", peer.value(), " through UCX: ", ucs_status_string(status),
                     "; UCX_NET_DEVICES must name the device that reaches the other hosts, or the network is down, or "
                     "a firewall blocks UCX_TCP_PORT_RANGE")));
  }

  const group& group_;
  std::shared_ptr<ucx_worker> worker_;
  std::vector<std::vector<pending>> batches_;
};

}  // namespace lockstep::detail
