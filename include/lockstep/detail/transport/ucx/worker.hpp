// A rank's use of UCX: one worker for all of its groups, and an endpoint for each rank that it has sent to.
#pragma once

#include <ucp/api/ucp.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/transport/ucx/manners.hpp"
#include "lockstep/detail/transport/ucx/settings.hpp"

namespace lockstep::detail {

/// Thread-safe. It knows ranks by their numbers in the job. A request is null once it is done.
class ucx_worker {
 public:
  /// On every member, and blocks. The job keeps it until every rank has left, so that no connection closes under a
  /// transfer.
  LOCKSTEP_DETAIL_COLD static std::shared_ptr<ucx_worker> of(group& members) {
    job_runtime& job = members.job();
    // Rank 0 knows for the other ranks of its host.
    const std::string of_first = members.broadcast(operation::connect, {}, job.outward_address());
    const std::string& address = job.outward_address().empty() ? of_first : job.outward_address();
    std::string device;
    for (const device_address& each : device_addresses()) {
      // UCX knows neither an alias such as eth0:1 nor its address.
      if (each.address == address && each.device.find(':') == std::string::npos) device = each.device;
    }
    auto worker = job.shared<ucx_worker>("UCX", job, device);
    job.exit_hooks().keep(worker);
    return worker;
  }

  LOCKSTEP_DETAIL_COLD ucx_worker(job_runtime& job, const std::string& device) {
    send_ucx_complaints_to_stderr();
    ucp_config_t* read = nullptr;
    require(ucp_config_read(nullptr, nullptr, &read));
    const std::unique_ptr<ucp_config_t, release> settings(read);
    set_ucx_defaults(read, device);

    ucp_params_t wanted{};
    wanted.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
    wanted.features = UCP_FEATURE_TAG;
    wanted.estimated_num_eps = static_cast<std::size_t>(job.membership().size());
    ucp_context_h context = nullptr;
    require(ucp_init(&wanted, read, &context));
    context_.reset(context);

    ucp_worker_params_t mode{};
    mode.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS;
    mode.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    mode.flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK;
    ucp_worker_h worker = nullptr;
    require(ucp_worker_create(context, &mode, &worker));
    worker_.reset(worker);

    idle_polling_ = job.idle_polls().add([this] {
      const std::unique_lock lock(mutex_, std::try_to_lock);
      if (lock) progress();
    });
  }
  ucx_worker(const ucx_worker&) = delete;
  ucx_worker& operator=(const ucx_worker&) = delete;
  ~ucx_worker() { close(); }

  /// Ranks of one host send no tensors this way, so it leaves out UCX's own shared memory.
  LOCKSTEP_DETAIL_COLD std::string address() {
    const std::lock_guard lock(mutex_);
    require(worker_ ? UCS_OK : UCS_ERR_CANCELED);
    ucp_worker_attr_t facts{};
    facts.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
    facts.address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY;
    require(ucp_worker_query(worker_.get(), &facts));
    std::string bytes(reinterpret_cast<const char*>(facts.address), facts.address_length);
    ucp_worker_release_address(worker_.get(), facts.address);
    return bytes;
  }

  LOCKSTEP_DETAIL_COLD void learn(const std::vector<std::string>& addresses) {
    const std::lock_guard lock(mutex_);
    addresses_ = addresses;
  }

  /// These two give a request, null, or an error as a pointer.
  ucs_status_ptr_t send(const void* data, std::size_t bytes, int to, ucp_tag_t tag) {
    const std::lock_guard lock(mutex_);
    if (!worker_) return UCS_STATUS_PTR(UCS_ERR_CANCELED);
    ucp_ep_h& endpoint = endpoints_[to];
    if (endpoint == nullptr) {
      if (const ucs_status_t status = connect(to, endpoint); status != UCS_OK) return UCS_STATUS_PTR(status);
    }
    const ucp_request_param_t plain = host_bytes();
    return ucp_tag_send_nbx(endpoint, data, bytes, tag, &plain);
  }

  ucs_status_ptr_t receive(void* data, std::size_t bytes, ucp_tag_t tag) {
    const std::lock_guard lock(mutex_);
    if (!worker_) return UCS_STATUS_PTR(UCS_ERR_CANCELED);
    const ucp_request_param_t plain = host_bytes();
    return ucp_tag_recv_nbx(worker_.get(), data, bytes, tag, ~ucp_tag_t{0}, &plain);
  }

  void poll() {
    const std::lock_guard lock(mutex_);
    progress();
  }

  /// Frees the request unless it is still in progress.
  ucs_status_t take_status(void* request) {
    const std::lock_guard lock(mutex_);
    if (!worker_) return UCS_ERR_CANCELED;
    const ucs_status_t status = ucp_request_check_status(request);
    if (status != UCS_INPROGRESS) ucp_request_free(request);
    return status;
  }

  /// After a failure. Unless the worker is closed next, the network may still touch the request's memory.
  LOCKSTEP_DETAIL_COLD void give_up(void* request) noexcept {
    const std::lock_guard lock(mutex_);
    if (!worker_) return;
    if (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_request_cancel(worker_.get(), request);
    ucp_request_free(request);
  }

  /// Ends every connection, with no answer from the peers.
  LOCKSTEP_DETAIL_COLD void close() noexcept {
    const std::lock_guard lock(mutex_);
    if (!worker_) return;
    ucx_is_closing = true;
    ucp_request_param_t at_once{};
    at_once.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    at_once.flags = UCP_EP_CLOSE_FLAG_FORCE;
    for (const auto& [rank, endpoint] : std::exchange(endpoints_, {})) {
      void* const request = endpoint == nullptr ? nullptr : ucp_ep_close_nbx(endpoint, &at_once);
      if (!UCS_PTR_IS_PTR(request)) continue;
      const double give_up = monotonic_seconds() + 1;
      while (ucp_request_check_status(request) == UCS_INPROGRESS && monotonic_seconds() < give_up)
        ucp_worker_progress(worker_.get());
      ucp_request_free(request);
    }
    // Only this ends the connections that the peers have opened.
    worker_.reset();
    ucx_is_closing = false;
  }

  /// The first rank whose connection broke, or -1, and why.
  std::pair<int, ucs_status_t> first_break() const {
    const std::lock_guard lock(mutex_);
    return first_break_;
  }

 private:
  struct release {
    void operator()(ucp_config_t* settings) const noexcept { ucp_config_release(settings); }
    void operator()(ucp_context_h context) const noexcept { ucp_cleanup(context); }
    void operator()(ucp_worker_h worker) const noexcept { ucp_worker_destroy(worker); }
  };

  static void require(ucs_status_t status) {
    if (status != UCS_OK)
      throw error(error_kind::system,
                  concat("cannot start UCX: ", ucs_status_string(status),
                         "; UCX_NET_DEVICES must name a device that is up, and UCX_TLS a transport that it has"));
  }

  /// Saying so spares UCX a search for GPU memory.
  static ucp_request_param_t host_bytes() noexcept {
    ucp_request_param_t plain{};
    plain.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    plain.memory_type = UCS_MEMORY_TYPE_HOST;
    return plain;
  }

  void progress() noexcept {
    while (worker_ && ucp_worker_progress(worker_.get()) != 0) {
    }
  }

  /// Without a handler, UCX may abort the process when a peer dies.
  LOCKSTEP_DETAIL_COLD ucs_status_t connect(int to, ucp_ep_h& endpoint) {
    ucp_ep_params_t peer{};
    peer.field_mask =
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    peer.address = reinterpret_cast<const ucp_address_t*>(addresses_.at(static_cast<std::size_t>(to)).data());
    peer.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    peer.err_handler = {note_break, this};
    return ucp_ep_create(worker_.get(), &peer, &endpoint);
  }

  /// UCX calls it with the mutex held.
  static void note_break(void* self, ucp_ep_h broken, ucs_status_t status) noexcept {
    auto& own = *static_cast<ucx_worker*>(self);
    for (const auto& [rank, endpoint] : own.endpoints_) {
      if (endpoint == broken && own.first_break_.first < 0) own.first_break_ = {rank, status};
    }
  }

  mutable std::mutex mutex_;
  std::unique_ptr<ucp_context, release> context_;
  std::unique_ptr<ucp_worker, release> worker_;  // null once closed
  std::vector<std::string> addresses_;
  std::map<int, ucp_ep_h> endpoints_;
  std::pair<int, ucs_status_t> first_break_{-1, UCS_OK};
  subscription idle_polling_;
};

}  // namespace lockstep::detail
