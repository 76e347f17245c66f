#include <doctest/doctest.h>

#include "lockstep/detail/engine/readiness.hpp"
#include "support/tensor.hpp"

using lockstep::detail::plan_buckets;
using lockstep::detail::planned_tensor;
using lockstep::detail::reverse_order;

TEST_CASE("a plan holds every element once, in buckets of one dtype and bounded size") {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    test::random_stream random(seed);
    std::vector<planned_tensor> tensors(random.below(12));
    for (planned_tensor& tensor : tensors)
      tensor = {random.below(3) * random.below(900), static_cast<lockstep::dtype>(random.below(4))};
    const std::size_t bytes = 1 + random.below(5000);
    std::vector<std::size_t> left;
    left.reserve(tensors.size());
    for (const planned_tensor& tensor : tensors) left.push_back(tensor.count);

    bool sound = true;
    for (const auto& bucket : plan_buckets(tensors, reverse_order(tensors.size()), bytes)) {
      sound &= bucket.count != 0 && bucket.count <= std::max<std::size_t>(bytes / size_of(bucket.type), 64);
      for (const auto& piece : bucket.pieces) {
        sound &= tensors[piece.tensor].type == bucket.type && piece.offset + piece.count == left[piece.tensor];
        left[piece.tensor] = piece.offset;
      }
    }
    CHECK_MESSAGE(sound, seed);
    CHECK(left == std::vector<std::size_t>(tensors.size()));
  }
}

TEST_CASE("a first bucket in a hurry leaves without the large tensor that follows, unless it is nearly empty") {
  const auto first_count = [](std::size_t early, bool hurries) {
    const std::vector<planned_tensor> tensors{{400'000}, {early}};
    return plan_buckets(tensors, reverse_order(2), 4 << 20, lockstep::detail::max_bucket_pieces, hurries)[0].count;
  };
  CHECK(first_count(131'072, true) == 131'072);
  CHECK(first_count(131'072, false) == 262'144);
  CHECK(first_count(1024, true) == 262'144);
}

TEST_CASE("every bucket of an arena is one run") {
  const std::vector<planned_tensor> tensors{{1000}, {7}, {333}, {2000}};
  std::vector<float> arena(3340);
  const std::vector<lockstep::detail::slice> whole{
      {arena.data(), 1000}, {&arena[1000], 7}, {&arena[1007], 333}, {&arena[1340], 2000}};
  const auto plan = plan_buckets(tensors, reverse_order(4), 3000);
  CHECK(plan.size() == 5);
  std::vector<lockstep::detail::slice> slices;
  for (const auto& bucket : plan) {
    slices_of(bucket, whole, slices);
    CHECK(is_contiguous(slices));
  }
}

TEST_CASE("buckets start in plan order, whatever order gradients arrive in") {
  const std::vector<planned_tensor> tensors{{64}, {128}, {64}};
  lockstep::detail::readiness state(plan_buckets(tensors, reverse_order(3), 256), 3);
  state.arrive(1);
  CHECK(!state.can_start());
  state.arrive(2);
  while (state.can_start()) state.start();
  CHECK(state.started() == 3);
  state.arrive(0);
  CHECK(state.can_start());
}
