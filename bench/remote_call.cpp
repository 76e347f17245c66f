// Times a remote call from rank 0 to the last rank that returns its tensor argument.
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include "common/connect.hpp"
#include "lockstep/remote.hpp"
#include "ranks.hpp"

namespace {

namespace remote = lockstep::remote;
using tensor = std::vector<float>;

const remote::function<tensor(tensor)> echo{"echo"};

double median_seconds(const remote::service& service, std::size_t bytes) {
  const lockstep::global_rank callee(service.size() - 1);
  tensor input(bytes / sizeof(float));
  tensor output;
  int round = 0;
  const auto check = [&] {
    if (round != 0 && output != input) throw std::runtime_error("a call did not return its argument");
  };
  const auto prepare = [&] {
    check();
    bench::write_input(input.data(), input.size(), ++round);
  };
  const double seconds = bench::median_seconds(
      bench::runs_for(bytes), prepare, [] {}, [&] { output = service.call(callee, echo, input); },
      [](std::vector<double>& /*times*/) {});
  check();
  return seconds;
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App flags("Times a remote call that returns its argument");
  std::vector<std::size_t> sizes{4, bench::mib};
  flags.add_option("--bytes", sizes, "The sizes to time")->check(CLI::Range(std::size_t{4}, 512 * bench::mib));
  return bench::run(flags, argc, argv, [&](lockstep::job& job, bool json) {
    remote::registry functions;
    functions.add(echo, [](tensor values) { return values; });
    const remote::service service(trainer::connect_cpus(job), std::move(functions));
    for (std::size_t at = 0; job.rank() == 0 && at < sizes.size(); ++at) {
      const double microseconds = median_seconds(service, sizes[at]) * 1e6;
      std::printf(json ? "{\"bytes\":%zu,\"median_us\":%.3f}\n" : "%10zu bytes %12.3f us\n", sizes[at], microseconds);
    }
  });
}
