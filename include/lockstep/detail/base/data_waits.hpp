// How a loader, which knows nothing of jobs or devices, tells the step report that it kept the rank waiting.
#pragma once

#include <cstdint>

namespace lockstep::detail {

/// Names a span of time that has begun. The default one names none, as when the step is not being timed.
struct open_span {
  std::uint64_t step = 0;
  std::uint32_t index = 0;
};

class span_listener {
 public:
  virtual open_span open_data_wait() noexcept = 0;
  virtual void close_data_wait(open_span span) noexcept = 0;

 protected:
  ~span_listener() = default;
};

/// Counts its own lifetime as waiting for data. The listener may be null.
class data_wait {
 public:
  explicit data_wait(span_listener* listener) noexcept
      : listener_(listener), span_(listener != nullptr ? listener->open_data_wait() : open_span{}) {}
  data_wait(const data_wait&) = delete;
  data_wait& operator=(const data_wait&) = delete;
  ~data_wait() {
    if (span_.step != 0) listener_->close_data_wait(span_);
  }

 private:
  span_listener* listener_;
  open_span span_;
};

/// `lockstep::job` has an overload, which argument-dependent lookup finds. Other types have no listener.
template <class Job>
span_listener* span_listener_of(const Job& /*job*/) noexcept {
  return nullptr;
}

}  // namespace lockstep::detail
