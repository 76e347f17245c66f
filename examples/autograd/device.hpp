// Where tensors live and kernels run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "autograd/kernels.hpp"

namespace autograd {

/// Work runs in the order in which it was given. A device outlives its tensors, and serves one thread.
class device {
 public:
  device() = default;
  device(const device&) = delete;
  device& operator=(const device&) = delete;
  virtual ~device() = default;

  virtual bool is_gpu() const = 0;
  /// The cudaStream_t of a GPU.
  virtual void* stream() const = 0;

  /// Zeroed memory.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  /// The host's bytes may be reused as soon as it returns.
  virtual void upload(void* to, const void* host_from, std::size_t bytes) = 0;
  /// Blocks until the bytes have arrived.
  virtual void download(void* host_to, const void* from, std::size_t bytes) = 0;
  /// Calls the kernel for each cell, in no given order.
  virtual void run(extent size, const kernel& work) = 0;
};

enum class products : std::uint8_t { blas_if_built, plain_loops };

std::unique_ptr<device> make_host_device(products choice = products::blas_if_built);

/// On the current GPU, with a stream of its own. Defined in cuda_device.cu.
std::unique_ptr<device> make_cuda_device(products choice = products::blas_if_built);

/// For the whole process. Any thread may call it, before any product.
void set_blas_threads(int threads);

/// Why the host's products are slower than they could be, or nothing.
std::string host_products_advice();

}  // namespace autograd
