// The GPU.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <variant>

#include "autograd/device.hpp"

#ifdef AUTOGRAD_CUBLAS
#include "autograd/cublas.cuh"
#endif

namespace autograd {
namespace {

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
}

#ifndef AUTOGRAD_CUBLAS
struct gpu_blas {
  explicit gpu_blas(cudaStream_t /*stream*/) {}
  bool multiply(extent /*size*/, const kernels::matrix_product& /*work*/) const { return false; }
};
#endif

template <class Kernel>
__global__ void visit_cells_on_gpu(std::size_t cells, std::size_t columns, Kernel work) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; index < cells; index += stride) {
    work({index / columns, index % columns, index});
  }
}

template <class Kernel>
void launch(extent size, const Kernel& work, cudaStream_t stream) {
  constexpr unsigned threads = 256;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(std::min<std::size_t>((size.size() + threads - 1) / threads, 1024));
  config.blockDim = threads;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, visit_cells_on_gpu<Kernel>, size.size(), size.columns, work), "a kernel launch");
}

std::shared_ptr<std::remove_pointer_t<cudaStream_t>> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  return {stream, cudaStreamDestroy};
}

class cuda_device final : public device {
 public:
  explicit cuda_device(products choice) : choice_(choice), stream_(make_stream()), blas_(stream_.get()) {}

  bool is_gpu() const override { return true; }
  void* stream() const override { return stream_.get(); }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    if (bytes == 0) return nullptr;
    // In stream order: cudaMalloc and cudaFree may wait for the whole GPU, and so for another rank's collective.
    void* address = nullptr;
    check(cudaMallocAsync(&address, bytes, stream_.get()), "cudaMallocAsync");
    std::shared_ptr<void> memory(address, [stream = stream_](void* freed) { cudaFreeAsync(freed, stream.get()); });
    check(cudaMemsetAsync(address, 0, bytes, stream_.get()), "cudaMemsetAsync");
    return memory;
  }

  void upload(void* to, const void* host_from, std::size_t bytes) override {
    if (bytes != 0) check(cudaMemcpyAsync(to, host_from, bytes, cudaMemcpyHostToDevice, stream_.get()), "upload");
  }

  void download(void* host_to, const void* from, std::size_t bytes) override {
    if (bytes != 0) check(cudaMemcpyAsync(host_to, from, bytes, cudaMemcpyDeviceToHost, stream_.get()), "download");
    check(cudaStreamSynchronize(stream_.get()), "cudaStreamSynchronize");
  }

  void run(extent size, const kernel& work) override {
    if (size.size() == 0) return;
    const auto* product = std::get_if<kernels::matrix_product>(&work);
    const bool suits_blas = product != nullptr && product->inner != 0 && choice_ == products::blas_if_built;
    if (suits_blas && blas_.multiply(size, *product)) return;
    std::visit([&](const auto& each) { launch(size, each, stream_.get()); }, work);
  }

 private:
  products choice_;
  std::shared_ptr<std::remove_pointer_t<cudaStream_t>> stream_;
  gpu_blas blas_;
};

}  // namespace

std::unique_ptr<device> make_cuda_device(products choice) { return std::make_unique<cuda_device>(choice); }

}  // namespace autograd
