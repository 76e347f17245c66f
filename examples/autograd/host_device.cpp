// The CPU. Build it with -O3 -fno-math-errno -fno-trapping-math, so that its loops are vectorised, and with
// -ffp-contract=off, so that an element's bits do not depend on where in a loop it falls.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <variant>
#include <vector>

#include "autograd/device.hpp"
#include "autograd/thin_product.hpp"

#ifdef AUTOGRAD_OPENBLAS
#include <cblas.h>
#endif

namespace autograd {
namespace {

template <class Kernel>
__attribute__((always_inline)) inline void visit_cells(extent size, const Kernel work) {
  for (std::size_t row = 0; row < size.rows; ++row) {
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (std::size_t column = 0; column < size.columns; ++column) work({row, column, row * size.columns + column});
  }
}

#ifdef __x86_64__
bool has_avx2() { return __builtin_cpu_supports("avx2"); }
#define AUTOGRAD_AVX2 __attribute__((target("avx2")))
#else
bool has_avx2() { return false; }
#define AUTOGRAD_AVX2
#endif

template <class Kernel>
AUTOGRAD_AVX2 void visit_cells_with_avx2(extent size, const Kernel& work) {
  visit_cells(size, work);
}

template <class Kernel>
void loop(extent size, const Kernel& work) {
  if (has_avx2()) return visit_cells_with_avx2(size, work);
  visit_cells(size, work);
}

/// out += factor * in: the inner loop of the plain product and of sums of rows.
struct add_multiple {
  float* out;
  const float* in;
  float factor;
  void operator()(cell at) const { out[at.index] += factor * in[at.index]; }
};

class host_device final : public device {
 public:
  explicit host_device(products choice) : choice_(choice) {}

  bool is_gpu() const override { return false; }
  void* stream() const override { return nullptr; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    static constexpr std::align_val_t cache_line{64};
    return {std::memset(::operator new(bytes, cache_line), 0, bytes),
            [](void* memory) { ::operator delete(memory, cache_line); }};
  }

  void upload(void* to, const void* host_from, std::size_t bytes) override {
    if (bytes != 0) std::memcpy(to, host_from, bytes);
  }

  void download(void* host_to, const void* from, std::size_t bytes) override { upload(host_to, from, bytes); }

  void run(extent size, const kernel& work) override {
    if (size.size() != 0) std::visit([&](const auto& each) { execute(size, each); }, work);
  }

 private:
  template <class Kernel>
  void execute(extent size, const Kernel& work) {
    loop(size, work);
  }

  /// The kernel's own sums, in the order of memory.
  static void execute(extent size, const kernels::sum_rows& work) {
    if (!work.out.adds) loop(size, kernels::fill{work.out.data, 0});
    for (std::size_t row = 0; row < work.size.rows; ++row) {
      loop(size, add_multiple{work.out.data, work.in + row * size.columns, 1});
    }
  }

  void execute(extent size, const kernels::matrix_product& work) {
    if (choice_ == products::blas_if_built && work.inner != 0 && multiply_fast(size, work)) return;
    operand b = work.b;
    if (b.transposed) {
      transposed_.resize(std::max(transposed_.size(), work.inner * size.columns));
      visit_cells({work.inner, size.columns}, [&](cell at) { transposed_[at.index] = b.at(at.row, at.column); });
      b = {transposed_.data(), size.columns, false};
    }
    if (!work.out.adds) loop(size, kernels::fill{work.out.data, 0});
    for (std::size_t row = 0; row < size.rows; ++row) {
      for (std::size_t k = 0; k < work.inner; ++k) {
        loop({1, size.columns},
             add_multiple{work.out.data + row * size.columns, b.data + k * b.leading, work.a.at(row, k)});
      }
    }
  }

  bool multiply_fast(extent size, const kernels::matrix_product& work) {
#ifdef AUTOGRAD_OPENBLAS
    if (openblas_get_num_threads() == 1 && thin_.multiply(size, work)) return true;
    const auto form = [](const operand& matrix) { return matrix.transposed ? CblasTrans : CblasNoTrans; };
    const auto count = [](std::size_t number) { return static_cast<blasint>(number); };
    cblas_sgemm(CblasRowMajor, form(work.a), form(work.b), count(size.rows), count(size.columns), count(work.inner), 1,
                work.a.data, count(work.a.leading), work.b.data, count(work.b.leading), work.out.adds ? 1 : 0,
                work.out.data, count(size.columns));
    return true;
#else
    return thin_.multiply(size, work);
#endif
  }

  products choice_;
  thin_product thin_;
  std::vector<float> transposed_;
};

}  // namespace

std::unique_ptr<device> make_host_device(products choice) { return std::make_unique<host_device>(choice); }

#ifdef AUTOGRAD_OPENBLAS

void set_blas_threads(int threads) {
  static std::mutex one_caller;
  const std::lock_guard lock(one_caller);
  openblas_set_num_threads(threads);
}

std::string host_products_advice() {
  if (!has_avx2() || std::strcmp(openblas_get_corename(), "Prescott") != 0) return {};
  return "OpenBLAS does not know this CPU and leaves its AVX2 unused; set OPENBLAS_CORETYPE=Haswell";
}

#else

void set_blas_threads(int /*threads*/) {}

std::string host_products_advice() { return "matrix products use plain loops; install OpenBLAS and rebuild for speed"; }

#endif

}  // namespace autograd
