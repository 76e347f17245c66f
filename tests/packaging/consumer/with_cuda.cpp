// Compiles and links only if the package brings the CUDA runtime and NCCL along. Neither call needs a GPU.
#include <cuda_runtime_api.h>
#include <nccl.h>

int main() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess && cudaGetErrorName(cudaSuccess) != nullptr ? 0 : 1;
}
