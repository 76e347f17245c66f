// Times a remote call from rank 0 to the last rank that returns its tensor argument. With --memory it weighs each rank
// instead, over a million calls and 100,000 passed handles.
#include <unistd.h>

#include <cstdio>
#include <deque>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <vector>

#include "lockstep/remote.hpp"
#include "ranks.hpp"

namespace {

namespace remote = lockstep::remote;
using tensor = std::vector<float>;
using tensor_handle = remote::handle<tensor>;

const remote::function<tensor(tensor)> echo{"echo"};
const remote::function<tensor_handle(tensor)> make_tensor{"make tensor"};
const remote::function<tensor_handle(tensor_handle)> hand_back{"hand back"};
const remote::function<long()> resident_kib{"resident"};

remote::registry functions() {
  remote::registry all;
  all.add(echo, [](tensor values) { return values; });
  all.add_constructor(make_tensor);
  all.add_fetch<tensor>();
  all.add(hand_back, [](tensor_handle given) { return given; });
  all.add(resident_kib, [] {
    long pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return pages * ::sysconf(_SC_PAGESIZE) / 1024;
  });
  return all;
}

void require(bool is_right) {
  if (!is_right) throw std::runtime_error("a call gave a wrong result");
}

void time_calls(const remote::service& service, std::size_t bytes, bool json) {
  const lockstep::global_rank callee(service.size() - 1);
  tensor input(bytes / sizeof(float));
  tensor output = input;
  int round = 0;
  const auto prepare = [&] {
    require(output == input);
    bench::write_input(input.data(), input.size(), ++round);
  };
  const double seconds = bench::median_seconds(
      bench::runs_for(bytes), prepare, [] {}, [&] { output = service.call(callee, echo, input); },
      [](std::vector<double>& /*times*/) {});
  require(output == input);
  std::printf(json ? "{\"bytes\":%zu,\"median_us\":%.3f}\n" : "%10zu bytes %12.3f us\n", bytes, seconds * 1e6);
}

/// Prints the most that any rank grows after the first tenth of the rounds.
void weigh(const remote::service& service, const char* work, int rounds, bool json,
           const std::function<void(int)>& run) {
  std::vector<long> before(static_cast<std::size_t>(service.size()));
  const auto weigh_rank = [&](std::size_t rank) {
    return service.call(lockstep::global_rank(static_cast<int>(rank)), resident_kib);
  };
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t rank = 0; round == rounds / 10 && rank < before.size(); ++rank) before[rank] = weigh_rank(rank);
    run(round);
  }
  long growth = 0;
  for (std::size_t rank = 0; rank < before.size(); ++rank) growth = std::max(growth, weigh_rank(rank) - before[rank]);
  std::printf(json ? "{\"work\":\"%s\",\"rounds\":%d,\"growth_kib\":%ld}\n" : "%-16s %8d rounds %6ld KiB more\n", work,
              rounds, growth);
}

void weigh_all(const remote::service& service, bool json) {
  const lockstep::global_rank last(service.size() - 1);
  const lockstep::global_rank middle(service.size() / 2);
  std::deque<remote::future<tensor>> open;
  weigh(service, "calls", 1'000'000, json, [&](int round) {
    open.push_back(service.call_async(last, echo, {static_cast<float>(round)}));
    if (open.size() <= 16) return;
    require(open.front().get() == tensor{static_cast<float>(round - 16)});
    open.pop_front();
  });
  // Each round makes an object whose handle is passed on, and passes one old handle on yet again.
  tensor_handle old = service.call(last, make_tensor, {-1});
  weigh(service, "passed handles", 100'000, json, [&](int round) {
    const tensor values(256, static_cast<float>(round));
    require(service.call(middle, hand_back, service.call(last, make_tensor, values)).fetch() == values);
    old = service.call(middle, hand_back, old);
  });
  require(old.fetch() == tensor{-1});
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App flags("Times a remote call that returns its argument");
  std::vector<std::size_t> sizes{4, bench::mib};
  bool weighs = false;
  flags.add_option("--bytes", sizes, "The sizes to time")->check(CLI::Range(std::size_t{4}, 512 * bench::mib));
  flags.add_flag("--memory", weighs, "Measure how the ranks' memory grows instead");
  return bench::run(flags, argc, argv, [&](lockstep::job& job, bool json) {
    const remote::service service(lockstep::host::connect(job), functions());
    if (job.rank() != 0) return;
    if (weighs) return weigh_all(service, json);
    for (const std::size_t bytes : sizes) time_calls(service, bytes, json);
  });
}
