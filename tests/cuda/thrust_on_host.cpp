// The Thrust adapter, with Thrust built for the CPU.
#include <doctest/doctest.h>

#include "lockstep/adapters/thrust.cuh"

TEST_CASE("Thrust's vectors are viewed where they lie, and a missing gradient is created") {
  thrust::device_vector<__half> value(5);
  const lockstep::tensor_view view = lockstep::detail::view_of(value);
  CHECK(view.data() == thrust::raw_pointer_cast(value.data()));
  CHECK(view.size() == 5);
  CHECK(view.type() == lockstep::dtype::f16);
  CHECK(view.memory() == lockstep::memory_kind::host);

  thrust::device_vector<float> gradient;
  lockstep::tensor_traits<thrust::device_vector<float>>::create(gradient, view);
  CHECK(gradient.size() == 5);

  const thrust::host_vector<int> constant(3);
  CHECK(lockstep::detail::view_of(constant).read_only());
  CHECK(lockstep::detail::view_of(constant).type() == lockstep::dtype::i32);
}
