#include "lockstep/adapters/eigen.hpp"

#include <doctest/doctest.h>

#include <Eigen/Core>

#include "lockstep/lockstep.hpp"
#include "support.hpp"

TEST_CASE("Eigen's matrices are tensors") {
  static_assert(lockstep::dtype_traits<Eigen::half>::value == lockstep::dtype::f16);
  static_assert(lockstep::dtype_traits<Eigen::bfloat16>::value == lockstep::dtype::bf16);
  release::on_ranks(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    Eigen::MatrixXf w = Eigen::MatrixXf::Zero(2, 3);
    Eigen::MatrixXf dw;
    if (job.rank() == 0) dw.setConstant(2, 3, 4);
    lockstep::parameters parameters;
    parameters.add("w", w, dw);
    lockstep::data_parallel replica(world, parameters);
    replica.synchronize(lockstep::mean_over(1));
    CHECK(dw(1, 2) == 2);
    CHECK(lockstep::tensor_traits<Eigen::MatrixXf>::view(dw).stride(1) == 2);
  });
}
