// The names of the reference on a GPU, with the stand-ins for CUDA and NCCL.
#include "lockstep/cuda/cuda.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <doctest/doctest.h>
#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <vector>

#include "any_transport.hpp"
#include "lockstep/cuda/connect.cuh"
#include "lockstep/cuda/loader.hpp"
#include "lockstep/cuda/rows.cuh"
#include "support.hpp"

#ifdef RELEASE_HAS_MPI
#include "lockstep/mpi/communicator.hpp"
static_assert(!std::is_same_v<lockstep::cuda::transport, lockstep::mpi::transport>);
#endif

static_assert(!std::is_same_v<lockstep::cuda::transport, lockstep::host::transport>);
static_assert(std::is_same_v<lockstep::cuda::communicator, lockstep::communicator<lockstep::cuda::transport>>);
static_assert(std::is_same_v<lockstep::cuda::communicator::stream_type, cudaStream_t>);
static_assert(lockstep::dtype_traits<__half>::value == lockstep::dtype::f16);
static_assert(lockstep::dtype_traits<__nv_bfloat16>::value == lockstep::dtype::bf16);

namespace release {
namespace {

void succeed(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct gpu_memory {
  static constexpr lockstep::memory_kind kind = lockstep::memory_kind::cuda;
  static void* allocate(std::size_t bytes) {
    void* data = nullptr;
    succeed(cudaMalloc(&data, bytes));
    return data;
  }
  static void free(void* data) {
    cudaDeviceSynchronize();
    cudaFree(data);
  }
  static void copy(void* to, const void* from, std::size_t bytes) {
    succeed(cudaDeviceSynchronize());
    succeed(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    succeed(cudaDeviceSynchronize());
  }
};

template <class Handle>
using owner = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

owner<cudaStream_t> make_stream() {
  cudaStream_t stream = nullptr;
  succeed(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

template <class Work>
owner<cudaGraphExec_t> capture(cudaStream_t stream, const Work& work) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  succeed(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  work();
  succeed(cudaStreamEndCapture(stream, &graph));
  succeed(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  succeed(cudaGraphDestroy(graph));
  return {executable, cudaGraphExecDestroy};
}

}  // namespace

TEST_CASE("all that takes a world, on NCCL") {
  on_ranks(2, [](lockstep::job& job) {
    lockstep::cuda::communicator world = lockstep::cuda::connect(job);
    CHECK(lockstep::cuda::device_of(world) == job.local_rank().value());
    const auto stream = make_stream();
    use_world<gpu_memory>(world);
    use_world<gpu_memory>(world, stream.get());
  });
}

TEST_CASE("the options of cuda::connect") {
  ncclUniqueId id;
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  std::atomic<int> aborts{0};
  on_ranks(2, [&](lockstep::job& job) {
    lockstep::cuda::options options;
    options.device = 1 - job.rank().value();
    succeed(cudaSetDevice(options.device));
    const auto stream = make_stream();
    options.stream = stream.get();
    CHECK(ncclCommInitRank(&options.nccl, 2, id, job.rank().value()) == ncclSuccess);
    options.may_abort = true;
    options.on_abort = [&] { ++aborts; };
    {
      const auto world = lockstep::cuda::connect(job, options);
      CHECK(lockstep::cuda::device_of(world) == options.device);
      CHECK((world.stream() == stream.get()));
      CHECK(world.sum(3) == 6);
    }
    CHECK(ncclCommDestroy(options.nccl) == ncclSuccess);
  });
  CHECK(aborts.load() == 0);
}

TEST_CASE("graphs") {
  on_ranks(2, [](lockstep::job& job) {
    auto world = lockstep::cuda::connect(job);
    const auto own_stream = make_stream();
    cudaStream_t stream = own_stream.get();
    const float r = place(world).r;
    buffer<gpu_memory> w({0});
    buffer<gpu_memory> dw({r});
    lockstep::parameters parameters;
    parameters.add("w", w, dw);
    lockstep::data_parallel replica(world, parameters);
    const auto step = [&] { replica.synchronize(lockstep::mean_over(1), stream); };
    step();

    const auto gives = [&](float expected, const auto& replay) {
      dw.set({r});
      replay();
      CHECK(dw.get() == floats{expected});
    };
    lockstep::cuda::captured_step captured(replica, stream, step);
    gives(0.5F, [&] { CHECK(captured.replay().total_weight() == 2); });
    gives(0.5F, [&] { CHECK(captured.replay(stream).finite()); });
    const auto own_step = capture(stream, step);
    gives(0.5F, [&] { CHECK(lockstep::cuda::replay(replica, own_step.get()).total_weight() == 2); });
    gives(0.5F, [&] { CHECK(lockstep::cuda::replay(replica, own_step.get(), 1, stream).finite()); });
    const auto sum = capture(stream, [&] { world.all_reduce(dw, lockstep::reduce_op::sum, stream); });
    gives(1, [&] { lockstep::cuda::replay(world, sum.get()); });
    gives(1, [&] { lockstep::cuda::replay(world, sum.get(), 2, stream); });
    world.check();
  });
}

TEST_CASE("the loader onto a GPU") {
  on_ranks(1, [](lockstep::job& job) {
    const auto world = lockstep::cuda::connect(job);
    const lockstep::batch_sampler sampler(world, 4, 2, {0, false, false, false});
    const auto fetch = [](std::uint64_t index) { return floats(1, static_cast<float>(index)); };
    const auto choose = [](auto& data) { return std::tie(data.values, data.lengths); };
    lockstep::loader source(job, sampler.epoch(0), fetch, lockstep::pad_collate<float>{0});
    lockstep::cuda::loader on_gpu(world, source, choose);
    const lockstep::cuda::uploaded_batch<lockstep::batch_sampler::batch, lockstep::padded_batch<float>>* first =
        on_gpu.next();
    CHECK(first->batch.size() == 2);
    CHECK(first->data.width == 1);
    CHECK(first->tensors.at(1).memory() == lockstep::memory_kind::cuda);

    lockstep::loader second_source(job, sampler.epoch(0), fetch, lockstep::pad_collate<float>{0});
    lockstep::cuda::loader range(world, second_source, choose);
    floats seen;
    for (auto& [batch, data, tensors] : range) {
      for (const float value : read<gpu_memory, float>(tensors[0].data(), batch.size())) seen.push_back(value);
    }
    CHECK(seen == floats{0, 1, 2, 3});
  });
}

}  // namespace release
