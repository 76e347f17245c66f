// A rank's end of remote calls: it serves its registry, and calls the other ranks.
#pragma once

#include <cstddef>
#include <exception>
#include <memory>
#include <type_traits>
#include <utility>

#include "lockstep/communicator.hpp"
#include "lockstep/remote/registry.hpp"

namespace lockstep {

namespace remote {

struct service_options {
  /// How long a call may take, from its start to its answer. 0 means the job's timeout and a tenth more, or at least
  /// a second more, so that the job names a stopped rank first.
  double timeout_seconds = 0;
  /// How many handlers run at once on this rank. With 1, another runs only while one waits in a remote call.
  int concurrent_handlers = 1;
  /// The most that one call's arguments, or its result, may come to. Every rank must choose the same.
  std::size_t largest_message_bytes = std::size_t{1} << 30U;
};

}  // namespace remote

namespace detail {

class host_device;

namespace rpc {

/// `gpu` is a communicator that nothing else uses, or null.
std::shared_ptr<endpoint> open_endpoint(any_comm& ranks, std::shared_ptr<any_comm> gpu, remote::registry functions,
                                        const remote::service_options& chosen, call_site site);

/// A group of one has a queue of its own, and starts no NCCL.
template <class Transport>
std::shared_ptr<any_comm> own_gpu_of(const communicator<Transport>& ranks, call_site site) {
  if constexpr (std::is_same_v<typename Transport::device_type, host_device>) return nullptr;
  const communicator<Transport> alone = ranks.split(ranks.rank().value(), 0, site);
  return access::state(alone);
}

}  // namespace rpc
}  // namespace detail

namespace remote {

/// Serves calls on threads of its own, beside whatever the program does, collectives included. A rank is an index in
/// the communicator that it was made from. All but the constructors and `shutdown` are thread-safe, and need no other
/// rank's program to take part.
///
/// Handlers start in the order in which each caller made its calls, and each at most once. While a handler waits in a
/// remote call, others run. After `shutdown`, or once the job has failed, every call throws.
class service {
 public:
  /// Every rank of `ranks` must make one, and it blocks until all have. It fails the job if two ranks register one name
  /// with different signatures. It keeps nothing of the communicator but its stream: tensors on a GPU are copied in
  /// that stream's order, through pinned memory.
  template <class Transport>
  service(const communicator<Transport>& ranks, registry functions, const service_options& chosen = {},
          detail::call_site site = detail::call_site::here())
      : service(*detail::access::state(ranks), detail::rpc::own_gpu_of(ranks, site), std::move(functions), chosen,
                site) {}

  /// For GPUs on several hosts, since NCCL carries no calls. `ranks` is from `ucx::connect` or `mpi::connect`. Every
  /// rank of `gpus` must pass it.
  template <class Transport, class GpuTransport>
  service(const communicator<Transport>& ranks, const communicator<GpuTransport>& gpus, registry functions,
          const service_options& chosen = {}, detail::call_site site = detail::call_site::here())
      : service(*detail::access::state(ranks), detail::rpc::own_gpu_of(gpus, site), std::move(functions), chosen,
                site) {}

  service(const service&) = delete;
  service& operator=(const service&) = delete;

  /// Calls `shutdown`, and fails the job instead of throwing. If an exception is passing, it fails the job and waits
  /// only for this rank's running handlers.
  ~service() {
    try {
      state_->shut_down(made_at_, std::uncaught_exceptions() > exceptions_at_start_);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the job has failed, and says why
    }
  }

  global_rank rank() const noexcept { return global_rank(state_->rank); }
  int size() const noexcept { return state_->size; }

  /// Runs the function on `callee`, which may be this rank, and blocks for its result. Throws as `future::get` does.
  /// After a timeout the handler may still run.
  template <class Result, class... Parameters>
  Result call(global_rank callee, const function<Result(Parameters...)>& called,
              detail::rpc::argument<Parameters>... arguments) const {
    return call_async(callee, called, arguments...).get();
  }

  /// Returns once the arguments have been read. It blocks while the callee is too far behind with this rank's calls. If
  /// that lasts until the deadline, it throws a `timeout` error and sends nothing.
  template <class Result, class... Parameters>
  future<Result> call_async(global_rank callee, const function<Result(Parameters...)>& called,
                            detail::rpc::argument<Parameters>... arguments) const {
    return detail::rpc::call_async<Result>(state_, callee.value(), detail::access::state(called), arguments...);
  }

  /// A handle to an object of this rank's. Sharing one object again gives an equal handle. Local.
  template <class T>
  handle<T> share(std::shared_ptr<T> object) const {
    return detail::rpc::share(*state_, std::move(object));
  }

  /// Every rank must call it, but not in a handler. It goes on serving until all have, however long that takes, and
  /// until no call is left in flight. So a rank that only serves calls it at once. A second call does nothing.
  void shutdown(detail::call_site site = detail::call_site::here()) { state_->shut_down(site, false); }

 private:
  friend struct detail::access;

  service(detail::any_comm& ranks, std::shared_ptr<detail::any_comm> gpu, registry functions,
          const service_options& chosen, detail::call_site site)
      : state_(detail::rpc::open_endpoint(ranks, std::move(gpu), std::move(functions), chosen, site)), made_at_(site) {
    state_->start(*this);
  }

  std::shared_ptr<detail::rpc::endpoint> state_;
  detail::call_site made_at_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

template <class Object, class... Parameters>
void registry::add_constructor(const function<handle<Object>(Parameters...)>& called) {
  add(called, [](context& call, detail::plain_t<Parameters>... arguments) {
    if constexpr (std::is_constructible_v<Object, decltype(arguments)...>) {
      return call.service().share(std::make_shared<Object>(std::move(arguments)...));
    } else {
      return call.service().share(std::make_shared<Object>(Object{std::move(arguments)...}));
    }
  });
}

}  // namespace remote
}  // namespace lockstep
