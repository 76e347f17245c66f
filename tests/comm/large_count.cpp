// More than 2^31 elements. It needs about 5 GiB, so only CI runs it.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "lockstep/host.hpp"
#include "lockstep/job.hpp"

int main(int argc, char** argv) {
  lockstep::job_options options;
  options.ranks = 2;
  return lockstep::run(argc, argv, options, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<std::uint8_t> data((std::size_t{1} << 31U) + 8, world.rank() == 0 ? 1 : 2);
    data.back() = 20;
    world.all_reduce(data, lockstep::reduce_op::sum);
    const bool right =
        data.back() == 40 && std::all_of(data.begin(), data.end() - 1, [](std::uint8_t sum) { return sum == 3; });
    if (!right) throw std::runtime_error("the sum of 2^31 + 8 bytes is wrong");
  });
}
