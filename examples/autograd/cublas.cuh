// Matrix products by cuBLAS. It is opened when a GPU is first used, as linking it would add a tenth of a second to
// every start on a CPU.
#pragma once

#include <cublas_v2.h>
#include <dlfcn.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "autograd/kernels.hpp"

namespace autograd {

class gpu_blas {
 public:
  explicit gpu_blas(cudaStream_t stream) {
    const std::string name = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
    library_ = ::dlopen(name.c_str(), RTLD_NOW);
    if (library_ == nullptr) throw std::runtime_error("cannot open " + name + "; add its folder to LD_LIBRARY_PATH");
    gemm_ = find<std::remove_pointer_t<gemm_function>>("cublasGemmEx");
    cublasHandle_t handle = nullptr;
    require(find<decltype(cublasCreate_v2)>("cublasCreate_v2")(&handle), "cublasCreate");
    handle_.reset(handle, find<decltype(cublasDestroy_v2)>("cublasDestroy_v2"));
    require(find<decltype(cublasSetStream_v2)>("cublasSetStream_v2")(handle, stream), "cublasSetStream");
    int gpu = 0;
    if (cudaGetDevice(&gpu) == cudaSuccess)
      cudaDeviceGetAttribute(&generation_, cudaDevAttrComputeCapabilityMajor, gpu);
  }

  /// cuBLAS is column-major, so it is asked for the transpose: out' = b' a'.
  bool multiply(extent size, const kernels::matrix_product& work) const {
    const auto form = [](const operand& matrix) { return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const auto count = [](std::size_t number) { return static_cast<int>(number); };
    const float one = 1;
    const float kept = work.out.adds ? 1 : 0;
    require(
        gemm_(handle_.get(), form(work.b), form(work.a), count(size.columns), count(size.rows), count(work.inner), &one,
              work.b.data, CUDA_R_32F, count(work.b.leading), work.a.data, CUDA_R_32F, count(work.a.leading), &kept,
              work.out.data, CUDA_R_32F, count(size.columns), arithmetic_for(work.operands), CUBLAS_GEMM_DEFAULT),
        "cublasGemmEx");
    return true;
  }

 private:
  // The name is overloaded, so the type is spelled out; the cast makes the compiler check it.
  using gemm_function = decltype(static_cast<cublasStatus_t (*)(
                                     cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
                                     const void*, cudaDataType, int, const void*, cudaDataType, int, const void*, void*,
                                     cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t)>(cublasGemmEx));

  template <class Function>
  Function* find(const char* name) const {
    void* const symbol = ::dlsym(library_, name);
    if (symbol == nullptr) throw std::runtime_error(std::string("cuBLAS lacks ") + name);
    return reinterpret_cast<Function*>(symbol);
  }

  void require(cublasStatus_t status, const char* call) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw std::runtime_error(std::string(call) + ": " +
                             find<decltype(cublasGetStatusString)>("cublasGetStatusString")(status));
  }

  cublasComputeType_t arithmetic_for(precision operands) const {
    if (operands == precision::fp16) return CUBLAS_COMPUTE_32F_FAST_16F;
    return operands == precision::bf16 && generation_ >= 8 ? CUBLAS_COMPUTE_32F_FAST_16BF : CUBLAS_COMPUTE_32F;
  }

  void* library_ = nullptr;  ///< Stays open until the process ends.
  gemm_function gemm_ = nullptr;
  std::shared_ptr<std::remove_pointer_t<cublasHandle_t>> handle_;
  int generation_ = 0;
};

}  // namespace autograd
