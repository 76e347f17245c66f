#include "lockstep/adapters/dlpack.hpp"

#include <dlpack/dlpack.h>
#include <doctest/doctest.h>

#include <array>
#include <cstdint>

#include "lockstep/lockstep.hpp"
#include "support.hpp"

TEST_CASE("DLPack's descriptors are tensors") {
  release::on_ranks(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    release::floats cells{1, 2, 3};
    std::array<std::int64_t, 2> shape{2, 1};
    DLTensor tensor{cells.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, sizeof(float)};
    DLManagedTensor managed{tensor, nullptr, nullptr};
    world.all_reduce(tensor, lockstep::reduce_op::sum);
    world.all_reduce(managed, lockstep::reduce_op::sum);
    CHECK(cells == release::floats{1, 8, 12});
  });
}
