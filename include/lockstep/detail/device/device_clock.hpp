// Lends a device's events to a group's step timer.
#pragma once

#include <cstddef>
#include <exception>
#include <vector>

#include "lockstep/detail/trace/step_timer.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

/// A device's error costs a timing here, and is reported by the work that it spoils.
template <class Device>
class device_clock final : public event_clock {
 public:
  device_clock(Device& device, step_timer& timer) noexcept : device_(device), timer_(timer) {}
  device_clock(const device_clock&) = delete;
  device_clock& operator=(const device_clock&) = delete;
  ~device_clock() { timer_.detach(); }

  /// Makes the events, and starts the timer. Call it once.
  void start() {
    constexpr std::size_t steps = on_host ? 1 : 6;
    constexpr std::size_t spans = step_record::timeline_capacity / 2;
    while (events_.size() < step_timer::events_for(steps, spans)) events_.push_back(device_.make_event());
    timer_.attach(*this, steps, spans);
  }

  bool record(std::size_t event, const void* stream) noexcept override {
    try {
      typename Device::stream_type where{};
      if constexpr (!on_host)
        where = stream != nullptr ? *static_cast<const decltype(where)*>(stream) : device_.queue();
      if (device_.capturing(where)) return false;
      device_.record(events_[event], where);
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  bool read(std::size_t from, std::size_t to, float& seconds) noexcept override {
    try {
      if (!device_.reached(events_[to]) || !device_.reached(events_[from])) return false;
      seconds = static_cast<float>(device_.seconds_between(events_[from], events_[to]));
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

 private:
  static constexpr bool on_host = Device::kind == memory_kind::host;

  Device& device_;
  step_timer& timer_;
  std::vector<typename Device::event> events_;
};

}  // namespace lockstep::detail
