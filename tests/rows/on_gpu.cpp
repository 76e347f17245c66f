// Sparse rows and the loader, on the stand-ins and for tests/run-gpu.
#include "cuda/support.hpp"
#include "lockstep/cuda/loader.hpp"
#include "lockstep/cuda/rows.cuh"
#include "lockstep/data/batch_sampler.hpp"
#include "lockstep/data/pad_collate.hpp"
#include "rows/growing_suite.hpp"
#include "rows/rows_suite.hpp"

namespace rows_test {

TEST_SUITE_BEGIN("rows");
GROWING_SUITE(test::cuda_backend);
ROWS_SUITE(test::cuda_backend);
#if !defined(__CUDACC__) && !defined(TEST_REHEARSAL)
TEST_CASE_TEMPLATE_INVOKE(unequal_resizes, test::cuda_backend);
#endif
TEST_SUITE_END();

TEST_SUITE_BEGIN("loader");

__global__ void add_up(const int* values, std::size_t count, int* out) {
  for (std::size_t i = 0; i < count; ++i) *out += values[i];
}

TEST_CASE("the CUDA loader's batches arrive in order while the host runs ahead") {
  test::cuda_backend::run(2, [](lockstep::cuda::communicator& world) {
    const auto stream = test::make_stream();
    world.set_stream(stream.get());
    shelf store(world);
    const lockstep::batch_sampler sampler(world, 121, 4, {0, false});
    const lockstep::tensor_view sums = store.put(std::vector<int>(sampler.steps_per_epoch()));
    std::vector<int> expected;

    // Samples grow, and so must the buffers.
    const auto fetch = [](std::uint64_t i) { return std::vector<int>(i * 3 + 1, static_cast<int>(i)); };
    lockstep::loader source(world.job(), sampler.epoch(0), fetch, lockstep::pad_collate<int>{}, {2, {}});
    lockstep::cuda::loader on_gpu(world, source, [](auto& data) { return std::tie(data.lengths, data.values); });
    for (auto& [batch, data, tensors] : on_gpu) {
      CHECK(tensors[0].size() == batch.size());
      CHECK(tensors[1].memory() == lockstep::memory_kind::cuda);
      lockstep::detail::launch(add_up, 1, 1, stream.get(), static_cast<const int*>(tensors[1].data()),
                               tensors[1].size(), static_cast<int*>(sums.data()) + expected.size());
      int sum = 0;
      for (const std::uint64_t i : batch) sum += static_cast<int>((i * 3 + 1) * i);
      expected.push_back(sum);
    }
    CHECK(store.get<int>(sums) == expected);
  });
}

TEST_CASE("the CUDA loader keeps shapes, and holds back an exception until its turn") {
  test::cuda_backend::run(1, [](lockstep::cuda::communicator& world) {
    const auto fetch = [](std::uint64_t i) {
      return i == 2 ? throw std::runtime_error("unreadable") : static_cast<int>(i);
    };
    lockstep::loader source(world.job(), lockstep::batch_sampler(world, 6, 2, {0, false}).epoch(0), fetch,
                            [](std::vector<int>&& all) { return std::move(all); });
    lockstep::cuda::loader on_gpu(world, source, [](std::vector<int>& data) {
      return std::array{lockstep::host_view(data.data(), 2).with_shape({2, 1})};
    });
    shelf store(world);
    CHECK(on_gpu.next()->tensors[0].dimensions() == 2);
    CHECK(test::contains(test::message_of([&] { on_gpu.next(); }), "sample 2 could not be loaded"));
    CHECK(store.get<int>(on_gpu.next()->tensors[0]) == std::vector<int>{4, 5});
    CHECK(on_gpu.next() == nullptr);
  });
}

TEST_SUITE_END();

}  // namespace rows_test
