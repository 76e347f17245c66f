// The step timer and its record, on a clock that the test moves.
#include <doctest/doctest.h>

#include <thread>
#include <vector>

#include "lockstep/detail/trace/step_timer.hpp"

namespace timer_tests {

using namespace lockstep::detail;

class staged_device final : public event_clock {
 public:
  explicit staged_device(std::size_t steps = 1, std::size_t spans = 16)
      : events_(step_timer::events_for(steps, spans)) {
    timer.attach(*this, steps, spans);
    end_step();
  }

  bool record(std::size_t event, const void* /*stream*/) noexcept override {
    if (capturing) return false;
    events_.at(event) = now;
    ++records;
    return true;
  }
  bool read(std::size_t from, std::size_t to, float& seconds) noexcept override {
    if (events_.at(to) > reached) return false;
    seconds = static_cast<float>(events_.at(to) - events_.at(from));
    return true;
  }

  open_span open(span_kind kind, std::size_t bytes = 0) { return timer.open(kind, nullptr, bytes); }
  void spend(span_kind kind, int seconds, std::size_t bytes = 0) {
    const open_span span = open(kind, bytes);
    now += seconds;
    timer.close(span, nullptr);
  }
  void end_step(int after = 0) {
    now += after;
    timer.end_step(nullptr);
  }
  std::vector<step_sample> samples() {
    std::vector<step_sample> found;
    timer.read(found, timeline);
    return found;
  }

  step_timer timer;
  std::vector<step_span> timeline;
  int now = 0;
  int reached = 1 << 30;
  int records = 0;
  bool capturing = false;

 private:
  std::vector<int> events_;
};

TEST_SUITE_BEGIN("timer");

TEST_CASE("every second of a step is counted once") {
  staged_device device;
  const open_span update = device.open(span_kind::optimizer);
  device.now += 7;
  device.spend(span_kind::call, 2, 100);  // as in gathering weights
  device.timer.close(update, nullptr);
  device.now += 3;
  const open_span outer = device.open(span_kind::data);
  device.spend(span_kind::data, 4);
  device.now += 1;
  device.timer.close(outer, nullptr);
  device.now += 20;
  device.spend(span_kind::gradient_call, 6, 1000);
  const open_span late = device.open(span_kind::gradient_call, 1000);
  device.now += 5;
  device.open(span_kind::reduction);
  device.now += 8;
  device.timer.close(late, nullptr);
  device.spend(span_kind::call, 1, 1);
  device.timer.add_weight(32);
  device.end_step();

  const step_sample sample = device.samples().at(0);
  CHECK(sample.total == 57);
  CHECK(sample.optimizer == 7);
  CHECK(sample.between == 3);
  CHECK(sample.data == 5);
  CHECK(sample.hidden == 11);
  CHECK(sample.blocked == 2 + 9);
  CHECK(sample.latency == 1);
  CHECK(sample.calls == 4);
  CHECK(sample.bytes == 2101);
  CHECK(sample.weight == 32);
}

TEST_CASE("a long job keeps a bounded, even sample, and times few of its steps") {
  staged_device device;
  constexpr int steps = 100000;
  for (int step = 0; step < steps; ++step) device.end_step(step % 2 == 0 ? 1 : 3);
  const std::vector<step_sample> samples = device.samples();
  CHECK(samples.size() < step_record::sample_capacity);
  CHECK(device.timeline.size() <= step_record::timeline_capacity);
  CHECK(device.records < steps / 25);
  REQUIRE(samples.size() >= 100);
  CHECK(samples[samples.size() / 2].step == doctest::Approx(steps / 2.0).epsilon(0.25));
  double total = 0;
  for (const step_sample& each : samples) total += each.total;
  CHECK(total / static_cast<double>(samples.size()) == doctest::Approx(2).epsilon(0.1));
}

TEST_CASE("a device that lags is read late, and steps are left out rather than waited for") {
  staged_device device(3);
  device.reached = 0;
  for (int step = 1; step <= 10; ++step) device.end_step(step);
  CHECK(device.samples().empty());
  device.reached = 1 << 30;
  device.end_step(11);
  device.end_step(12);
  std::vector<float> totals;
  for (const step_sample& each : device.samples()) totals.push_back(each.total);
  CHECK(totals == std::vector<float>{1, 2, 3, 12});
}

TEST_CASE("a step with a capture in it is left out") {
  staged_device device;
  device.capturing = true;
  device.spend(span_kind::call, 50);
  device.capturing = false;
  device.end_step();
  device.end_step(2);
  REQUIRE(device.samples().size() == 1);
  CHECK(device.samples()[0].total == 2);
}

TEST_CASE("more spans than there is room for lose neither the reduction nor the bytes") {
  staged_device device(1, 8);
  for (int call = 0; call < 100; ++call) device.spend(span_kind::gradient_call, 1, 10);
  device.open(span_kind::reduction);
  device.end_step(5);
  CHECK(device.samples().at(0).blocked == 5);
  CHECK(device.samples().at(0).bytes == 1000);
}

TEST_CASE("another thread's wait for data, and a mark that outlasts its step, count for nothing") {
  staged_device device;
  std::thread([&] { device.spend(span_kind::data, 9); }).join();
  const open_span stale = device.open(span_kind::optimizer);
  device.end_step(1);
  device.spend(span_kind::data, 2);
  device.now += 5;
  device.timer.close(stale, nullptr);
  device.end_step();
  const std::vector<step_sample> samples = device.samples();
  CHECK(samples.at(0).data + samples.at(0).optimizer == 0);
  CHECK(samples.at(1).data == 2);
}

TEST_SUITE_END();

}  // namespace timer_tests
