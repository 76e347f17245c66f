// A few rows times a large matrix, on the CPU, as a micro-batch meets a layer's weights. BLAS first copies the large
// matrix into its own order, which few rows do not repay. This reads it where it lies, on one thread.
#pragma once

#include <cstddef>
#include <vector>

#include "autograd/kernels.hpp"

namespace autograd {

class thin_product {
 public:
  /// Returns false, having done nothing, for other shapes and without AVX-512. It allocates only to grow.
  bool multiply(extent size, const kernels::matrix_product& work);

 private:
  std::vector<float> buffer_;
};

}  // namespace autograd
