// The GPU.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "autograd/cuda_kernel.cuh"
#include "autograd/device.hpp"

#ifdef AUTOGRAD_CUBLAS
#include <cublas_v2.h>
#endif

namespace autograd {
namespace {

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
}

#ifdef AUTOGRAD_CUBLAS

class blas {
 public:
  explicit blas(cudaStream_t stream) {
    cublasHandle_t handle = nullptr;
    require(cublasCreate(&handle), "cublasCreate");
    handle_.reset(handle, cublasDestroy);
    require(cublasSetStream(handle, stream), "cublasSetStream");
    int gpu = 0;
    check(cudaGetDevice(&gpu), "cudaGetDevice");
    check(cudaDeviceGetAttribute(&generation_, cudaDevAttrComputeCapabilityMajor, gpu), "cudaDeviceGetAttribute");
  }

  /// cuBLAS is column-major, so it is asked for the transpose: out' = b' a'.
  bool multiply(extent size, const kernels::matrix_product& work) const {
    const auto form = [](const operand& matrix) { return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const auto count = [](std::size_t number) { return static_cast<int>(number); };
    const float one = 1;
    const float kept = work.out.adds ? 1 : 0;
    require(cublasGemmEx(handle_.get(), form(work.b), form(work.a), count(size.columns), count(size.rows),
                         count(work.inner), &one, work.b.data, CUDA_R_32F, count(work.b.leading), work.a.data,
                         CUDA_R_32F, count(work.a.leading), &kept, work.out.data, CUDA_R_32F, count(size.columns),
                         arithmetic_for(work.operands), CUBLAS_GEMM_DEFAULT),
            "cublasGemmEx");
    return true;
  }

 private:
  static void require(cublasStatus_t status, const char* call) {
    if (status != CUBLAS_STATUS_SUCCESS)
      throw std::runtime_error(std::string(call) + ": " + cublasGetStatusString(status));
  }

  cublasComputeType_t arithmetic_for(precision operands) const {
    if (operands == precision::fp16) return CUBLAS_COMPUTE_32F_FAST_16F;
    return operands == precision::bf16 && generation_ >= 8 ? CUBLAS_COMPUTE_32F_FAST_16BF : CUBLAS_COMPUTE_32F;
  }

  std::shared_ptr<std::remove_pointer_t<cublasHandle_t>> handle_;
  int generation_ = 0;
};

#else

struct blas {
  explicit blas(cudaStream_t /*stream*/) {}
  bool multiply(extent /*size*/, const kernels::matrix_product& /*work*/) const { return false; }
};

#endif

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
    std::visit(
        [&](const auto& each) {
          visit_cells_on_gpu<<<blocks_for(size), threads_per_block, 0, stream_.get()>>>(size.size(), size.columns,
                                                                                        each);
        },
        work);
    check(cudaGetLastError(), "a kernel launch");
  }

 private:
  products choice_;
  std::shared_ptr<std::remove_pointer_t<cudaStream_t>> stream_;
  blas blas_;
};

}  // namespace

std::unique_ptr<device> make_cuda_device(products choice) { return std::make_unique<cuda_device>(choice); }

}  // namespace autograd
