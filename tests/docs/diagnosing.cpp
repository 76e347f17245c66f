// The snippets of docs/diagnosing.md.
#include <doctest/doctest.h>

#include <cstdio>

#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"

namespace diagnosing_page {

void update(std::vector<float>& weights, const std::vector<float>& gradients) { weights[0] -= gradients[0]; }

TEST_CASE("the snippets on diagnosing report on the steps taken") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<float> weights(1);
    std::vector<float> gradients(1);
    lockstep::parameters parameters;
    parameters.add("w", weights, gradients);
    lockstep::data_parallel replica(world, parameters);

    for (int step = 0; step < 20; ++step) {
      replica.synchronize(lockstep::mean_over(1));
      {
        const lockstep::timed_section section(world, lockstep::activity::optimizer);  // on a GPU, add the stream
        update(weights, gradients);
      }
    }
    const lockstep::step_report report = replica.report();     // every rank calls it, between steps
    if (job.rank() == 0) std::puts(report.summary().c_str());  // findings() gives the verdict as data
    CHECK(report.step_seconds() > 0);
  });
}

}  // namespace diagnosing_page
