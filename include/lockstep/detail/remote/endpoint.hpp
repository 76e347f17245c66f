// What the public templates of remote calls ask of a rank's service, without any of their types.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <typeinfo>
#include <vector>

#include "lockstep/detail/base/call_site.hpp"
#include "lockstep/detail/remote/message.hpp"

namespace lockstep::remote {
class service;
class trainable;
}  // namespace lockstep::remote

namespace lockstep::detail::rpc {

class gradient_store;

/// Of the functions that the library registers.
inline constexpr const char* own_prefix = "lockstep:";
inline constexpr const char* fetch_prefix = "fetch of ";

/// A function as its caller and its callee know it.
struct function_id {
  std::string name;
  std::uint64_t name_hash = 0;
  std::uint64_t signature_hash = 0;
  std::string (*signature)() = nullptr;
  double timeout_seconds = 0;  ///< 0 for the service's.
};

/// An object on its owner.
struct owned_object {
  std::shared_ptr<void> value;
  const std::type_info* type = nullptr;
  remote::trainable* trainable = nullptr;
};

/// What a handle and its copies on one rank share. When it goes, the owner is told.
struct reference {
  reference() = default;
  reference(const reference&) = delete;
  reference& operator=(const reference&) = delete;
  inline ~reference();

  std::shared_ptr<endpoint> service;
  int owner = 0;
  std::uint64_t object = 0;
  std::uint64_t generation = 0;          ///< How often it was sent on since the object was made.
  std::atomic<std::uint64_t> copies{0};  ///< How often it was sent from here.
};

/// A call on its caller.
class pending_call {
 public:
  pending_call() = default;
  pending_call(const pending_call&) = delete;
  pending_call& operator=(const pending_call&) = delete;
  virtual ~pending_call() = default;

  virtual void read(message_reader& answer) = 0;

  function_id function;
  int callee = 0;
  double started = 0;
  double deadline = 0;
  std::uint64_t number = 0;
  std::uint8_t depth = 0;
  std::uint64_t charge = 0;
  bool is_deferred = false;
  bool is_abandoned = false;
  std::condition_variable* sleeper = nullptr;
  /// The two below may be read once this is set.
  std::atomic<bool> is_done{false};
  std::exception_ptr failure;
  message_rest rest;
};

/// Where an answer goes.
struct return_address {
  int caller = 0;
  std::uint64_t call = 0;
};

/// A call on its callee.
class incoming_call {
 public:
  incoming_call() = default;
  incoming_call(const incoming_call&) = delete;
  incoming_call& operator=(const incoming_call&) = delete;
  virtual ~incoming_call() = default;

  virtual void read(message_reader& arguments) = 0;
  /// It ends with `endpoint::answer`, or sets `is_deferred`, or throws.
  virtual void run(endpoint& service) = 0;

  const char* name = "";
  return_address from;
  bool is_deferred = false;
  message_rest rest;

  // The call's share of its caller's window, until that is given back.
  bool holds_credit = true;
  std::uint8_t depth = 0;
  std::uint64_t charge = 0;
};

struct registered_function {
  function_id id;
  std::function<std::unique_ptr<incoming_call>()> make_call;
};

/// Thread-safe. Ranks are indices in the service's group. Once it has shut down or the job has failed, what can throw
/// does, and the rest does nothing.
class endpoint : public std::enable_shared_from_this<endpoint> {
 public:
  endpoint() = default;
  endpoint(const endpoint&) = delete;
  endpoint& operator=(const endpoint&) = delete;
  virtual ~endpoint() = default;

  /// Handlers run from now on.
  virtual void start(remote::service& owner) = 0;
  /// On every rank. If that fails, or if the rank `gives_up`, it stops without the others.
  virtual void shut_down(call_site site, bool gives_up) = 0;

  /// Blocks while the callee has too many of this rank's calls.
  virtual void call(int callee, const std::shared_ptr<pending_call>& made, message_writer& arguments) = 0;
  virtual void wait(pending_call& made, double most_seconds) = 0;
  /// Nobody will look at its outcome.
  virtual void abandon(pending_call& made) noexcept = 0;

  /// `running` is the call, if this is the end of its handler.
  virtual void answer(return_address to, message_writer& result, incoming_call* running) = 0;
  virtual void answer_with_failure(return_address to, const std::exception_ptr& cause) noexcept = 0;

  /// One of the library's own, whose types only a handler knows. Adding it again does nothing.
  virtual void add_function(registered_function function) = 0;

  virtual any_handle share(owned_object object) = 0;
  /// Throws unless this rank is the owner.
  virtual owned_object find(const reference& handle) = 0;
  virtual void release(const reference& handle) noexcept = 0;

  virtual global_rank job_rank(int rank) const noexcept = 0;
  virtual void warn_once(const std::string& subject, const std::string& text) = 0;

  template <class... Pieces>
  [[noreturn]] LOCKSTEP_DETAIL_COLD void refuse(const Pieces&... pieces) const {
    throw error(error_kind::usage, job_rank(rank), concat(pieces...));
  }

  int rank = 0;
  int size = 0;
  message_rules rules;
  remote::service* facade = nullptr;
  std::shared_ptr<gradient_store> gradients;
};

inline reference::~reference() {
  if (service) service->release(*this);
}

}  // namespace lockstep::detail::rpc
