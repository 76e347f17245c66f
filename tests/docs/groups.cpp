// The snippets of docs/groups.md.
#include <doctest/doctest.h>

#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"

namespace groups_page {

TEST_CASE("the snippet with two groups trains each model on its own group's samples") {
  test::on_threads(6, [](lockstep::job& job) {
    std::vector<float> w(1);
    std::vector<float> dw(1);
    lockstep::parameters parameters;
    parameters.add("w", w, dw);

    auto world = lockstep::host::connect(job);
    const int colour = world.rank().value() < 4 ? 0 : 1;  // four ranks train one model, and the rest another
    auto group = world.split(colour);                     // every rank of `world` calls this
    lockstep::data_parallel replica(group, parameters);
    const lockstep::batch_sampler sampler(group, /*samples=*/1000, /*global_batch=*/64);

    const auto batch = *sampler.epoch(0).begin();
    CHECK(batch.size() == (colour == 0 ? 16 : 32));
    dw[0] = static_cast<float>(job.rank().value());
    replica.synchronize(lockstep::mean_over(batch.size()));
    CHECK(dw[0] == (colour == 0 ? 1.5F : 4.5F));
  });
}

TEST_CASE("the snippet with a ring passes each tensor to the next rank") {
  test::on_threads(3, [](lockstep::job& job) {
    const auto group = lockstep::host::connect(job);
    const std::vector<int> out(100'000, job.rank().value());
    std::vector<int> in(out.size());

    const int me = group.rank().value();
    const lockstep::global_rank next((me + 1) % group.size());
    const lockstep::global_rank previous((me + group.size() - 1) % group.size());
    group.send_receive({{out, next}}, {{in, previous}});  // the sends, then the receives

    CHECK(in.back() == previous.value());
  });
}

}  // namespace groups_page
