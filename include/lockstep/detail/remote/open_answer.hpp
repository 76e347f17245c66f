// A call that its handler has not answered yet. It gets exactly one answer.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <stdexcept>
#include <utility>

#include "lockstep/detail/remote/endpoint.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe.
class open_answer {
 public:
  open_answer(std::shared_ptr<endpoint> service, return_address to) noexcept : service_(std::move(service)), to_(to) {}
  open_answer(const open_answer&) = delete;
  open_answer& operator=(const open_answer&) = delete;
  ~open_answer() {
    if (!is_answered_) fail(std::logic_error("its handler dropped the remote::reply without an answer"));
  }

  template <class Write>
  void send(const Write& write) {
    if (is_answered_.exchange(true)) service_->refuse("a remote::reply was answered twice");
    try {
      message_writer out(service_->rules);
      write(out);
      service_->answer(to_, out, nullptr);
    } catch (...) {
      service_->answer_with_failure(to_, std::current_exception());
      throw;
    }
  }

  /// These return whether that was the answer.
  bool fail(const std::exception_ptr& cause) noexcept {
    if (is_answered_.exchange(true)) return false;
    service_->answer_with_failure(to_, cause ? cause : std::make_exception_ptr(std::logic_error("no cause was given")));
    return true;
  }
  bool fail(const std::exception& cause) noexcept {
    const auto* const ours = dynamic_cast<const error*>(&cause);
    return fail(ours != nullptr ? std::make_exception_ptr(*ours)
                                : std::make_exception_ptr(std::runtime_error(cause.what())));
  }

 private:
  const std::shared_ptr<endpoint> service_;
  const return_address to_;
  std::atomic<bool> is_answered_{false};
};

}  // namespace lockstep::detail::rpc
