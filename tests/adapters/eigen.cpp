#include "lockstep/adapters/eigen.hpp"

#include <doctest/doctest.h>

#include "lockstep/detail/base/layout.hpp"
#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"

using lockstep::detail::view_of;

TEST_CASE("Eigen: a view has the matrix's memory, shape and storage order") {
  Eigen::MatrixXf by_columns(2, 3);
  Eigen::Array<double, 2, 3, Eigen::RowMajor> by_rows;
  Eigen::Matrix<Eigen::bfloat16, Eigen::Dynamic, 1> halves(5);
  CHECK(view_of(by_columns).data() == by_columns.data());
  CHECK(lockstep::detail::describe(view_of(by_columns)) == "fp32 [2, 3] with strides [1, 2]");
  CHECK(lockstep::detail::describe(view_of(by_rows)) == "fp64 [2, 3]");
  CHECK(lockstep::detail::describe(view_of(halves)) == "bf16 [5]");
}

TEST_CASE("Eigen: dense blocks are tensors, a map of const is read-only, and gaps are refused") {
  Eigen::MatrixXf matrix(4, 3);
  auto columns = matrix.rightCols(2);
  auto segment = matrix.col(1).segment(1, 2);
  auto row = matrix.row(1);
  Eigen::Map<const Eigen::VectorXf> constant(matrix.data(), 12);
  CHECK(view_of(columns).data() == &matrix(0, 1));
  CHECK(view_of(columns).size() == 8);
  CHECK(view_of(segment).data() == &matrix(1, 1));
  CHECK(view_of(constant).read_only());
  CHECK(test::contains(test::message_of([&] { view_of(row); }), "gaps"));
  static_assert(!lockstep::detail::can_create<decltype(columns)>);
}

TEST_CASE("Eigen: two ranks get the least-squares gradient of all the samples") {
  Eigen::MatrixXd inputs(3, 5);
  inputs << 1, 2, 3, 4, 5, 0, -1, 2, 7, 1, 3, 3, -2, 0, 4;
  const Eigen::MatrixXd start = Eigen::MatrixXd::Identity(2, 3);
  const Eigen::MatrixXd expected = start * inputs * inputs.transpose() / 5;
  test::on_threads(2, [&](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    const bool first = world.rank() == 0;
    Eigen::MatrixXd weight = start * (first ? 1 : 9);
    Eigen::MatrixXd gradient(2, 3);
    Eigen::MatrixXd rare = Eigen::MatrixXd::Zero(3, 2);
    Eigen::MatrixXd rare_gradient;
    lockstep::parameters parameters;
    parameters.add("weight", weight, gradient);
    parameters.add("rare", rare, rare_gradient);
    lockstep::data_parallel replica(world, parameters);

    const Eigen::MatrixXd mine = inputs.middleCols(first ? 0 : 2, first ? 2 : 3);
    gradient = weight * mine * mine.transpose();
    if (first) rare_gradient.setConstant(3, 2, 10);
    replica.synchronize(lockstep::sum_over(mine.cols()));
    CHECK(gradient.isApprox(expected));
    CHECK(rare_gradient.rows() == 3);
    CHECK(rare_gradient.sum() == doctest::Approx(12));
  });
}
