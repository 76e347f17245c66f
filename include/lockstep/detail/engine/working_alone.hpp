// Says that a thread is redoing a whole batch by itself, so that layers must not ask the other ranks.
#pragma once

#include <atomic>
#include <memory>

#include "lockstep/detail/group/any_comm.hpp"

namespace lockstep::detail {

/// A rank has one, for all of its groups.
class working_alone {
 public:
  static std::shared_ptr<working_alone> of(const any_comm& comm) {
    return comm.group().job().shared<working_alone>("working alone");
  }

  bool is_this_thread() const noexcept { return thread_.load(std::memory_order_relaxed) == this_thread_id(); }

  bool is_any_thread() const noexcept { return thread_.load(std::memory_order_relaxed) != 0; }

  class scope {
   public:
    explicit scope(const any_comm& comm) : state_(of(comm)) { state_->thread_ = this_thread_id(); }
    scope(const scope&) = delete;
    scope& operator=(const scope&) = delete;
    ~scope() { state_->thread_ = 0; }

   private:
    std::shared_ptr<working_alone> state_;
  };

 private:
  std::atomic<int> thread_{0};
};

}  // namespace lockstep::detail
