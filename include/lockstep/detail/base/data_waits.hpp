// How a loader, which knows nothing of jobs or devices, tells the step report that it kept the rank waiting.
#pragma once

#include <memory>

namespace lockstep::detail {

class data_wait;

class data_wait_listener {
 public:
  virtual void begin(const data_wait& wait) noexcept = 0;
  virtual void end(const data_wait& wait) noexcept = 0;

 protected:
  ~data_wait_listener() = default;
};

/// Counts its own lifetime as waiting for data. The listener may be null.
class data_wait {
 public:
  explicit data_wait(data_wait_listener* listener) noexcept : listener_(listener) {
    if (listener_ != nullptr) listener_->begin(*this);
  }
  data_wait(const data_wait&) = delete;
  data_wait& operator=(const data_wait&) = delete;
  ~data_wait() {
    if (listener_ != nullptr) listener_->end(*this);
  }

 private:
  data_wait_listener* listener_;
};

/// `lockstep::job` has an overload, which argument-dependent lookup finds. Other types have no listener.
template <class Job>
std::shared_ptr<data_wait_listener> data_wait_listener_of(const Job& /*job*/) noexcept {
  return nullptr;
}

}  // namespace lockstep::detail
