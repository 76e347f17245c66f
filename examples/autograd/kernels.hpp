// The arithmetic of the autograd, one element at a time. The CPU loops over these and the GPU gives each element a
// thread, so both run the same source.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <variant>

#ifdef __CUDACC__
#define AUTOGRAD_ANYWHERE __host__ __device__
#else
#define AUTOGRAD_ANYWHERE
#endif

namespace autograd {

/// Tensors are always stored as fp32. The others name the values that `tape::round` rounds to.
enum class precision : std::uint8_t { fp32, bf16, fp16 };

struct extent {
  std::size_t rows = 0;
  std::size_t columns = 0;

  std::size_t size() const { return rows * columns; }
  bool operator==(const extent& other) const { return rows == other.rows && columns == other.columns; }
};

/// One element of an extent.
struct cell {
  std::size_t row;
  std::size_t column;
  std::size_t index;
};

/// Where results go. The first contribution to a gradient overwrites it, so nothing is ever cleared.
struct target {
  float* data = nullptr;
  bool adds = false;

  AUTOGRAD_ANYWHERE void put(std::size_t index, float value) const { data[index] = adds ? data[index] + value : value; }
};

/// A matrix, or its transpose.
struct operand {
  const float* data = nullptr;
  std::size_t leading = 0;  ///< The length of a stored row.
  bool transposed = false;

  AUTOGRAD_ANYWHERE float at(std::size_t row, std::size_t column) const {
    return transposed ? data[column * leading + row] : data[row * leading + column];
  }
};

namespace kernels {

template <class To, class From>
AUTOGRAD_ANYWHERE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct fill {
  float* out;
  float value;
  AUTOGRAD_ANYWHERE void operator()(cell at) const { out[at.index] = value; }
};

struct copy {
  target out;
  const float* in;
  AUTOGRAD_ANYWHERE void operator()(cell at) const { out.put(at.index, in[at.index]); }
};

struct multiply {
  target out;
  const float* a;
  const float* b;
  AUTOGRAD_ANYWHERE void operator()(cell at) const { out.put(at.index, a[at.index] * b[at.index]); }
};

/// Passes `in` where `gate` is not below or at 0. It is ReLU when both are the input, and ReLU's gradient otherwise.
struct pass_positive {
  target out;
  const float* in;
  const float* gate;
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    const float value = in[at.index];
    out.put(at.index, gate[at.index] <= 0.0F ? 0.0F : value);
  }
};

struct round_to_bf16 {
  target out;
  const float* in;
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    const auto bits = same_bits<std::uint32_t>(in[at.index]);
    const std::uint32_t rounded = (bits + 0x7fffU + ((bits >> 16U) & 1U)) & 0xffff0000U;
    out.put(at.index, same_bits<float>((bits & 0x7fffffffU) > 0x7f800000U ? bits : rounded));
  }
};

struct round_to_fp16 {
  target out;
  const float* in;
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    // Adding 2^13 times the value's power of two pushes out the 13 bits that fp16 lacks, rounding to even.
    const float magnitude = fabsf(in[at.index]);
    const float normal = magnitude < 0x1p-14F ? 0x1p-14F : (magnitude < 0x1p16F ? magnitude : 0x1p16F);
    const float shift = same_bits<float>(same_bits<std::uint32_t>(normal) & 0x7f800000U) * 0x1p13F;
    const float rounded = (magnitude + shift) - shift;
    out.put(at.index, copysignf(rounded > 65504.0F ? same_bits<float>(0x7f800000U) : rounded, in[at.index]));
  }
};

struct repeat_row {
  float* out;
  const float* row;
  AUTOGRAD_ANYWHERE void operator()(cell at) const { out[at.index] = row[at.column]; }
};

/// Runs over one row.
struct sum_rows {
  target out;
  const float* in;
  extent size;
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    float sum = out.adds ? out.data[at.index] : 0.0F;
    for (std::size_t row = 0; row < size.rows; ++row) sum += in[row * size.columns + at.column];
    out.data[at.index] = sum;
  }
};

/// Devices hand this to BLAS where they have it.
struct matrix_product {
  target out;
  operand a;
  operand b;
  std::size_t inner;
  precision operands = precision::fp32;  ///< What the operands have been rounded to: tensor cores then lose nothing.
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    float sum = 0;
    for (std::size_t k = 0; k < inner; ++k) sum += a.at(at.row, k) * b.at(k, at.column);
    out.put(at.index, sum);
  }
};

/// Scores, and the right class of each row. The kernels that use it run over one column.
struct classified_rows {
  const float* logits;
  const float* labels;
  std::size_t classes;

  AUTOGRAD_ANYWHERE const float* scores(std::size_t row) const { return logits + row * classes; }
  AUTOGRAD_ANYWHERE std::size_t label(std::size_t row) const { return static_cast<std::size_t>(labels[row]); }

  AUTOGRAD_ANYWHERE std::size_t best(std::size_t row) const {
    std::size_t found = 0;
    for (std::size_t k = 1; k < classes; ++k) found = scores(row)[k] > scores(row)[found] ? k : found;
    return found;
  }

  /// The sum of exp(score - top).
  AUTOGRAD_ANYWHERE float partition(std::size_t row, float top) const {
    float sum = 0;
    for (std::size_t k = 0; k < classes; ++k) sum += expf(scores(row)[k] - top);
    return sum;
  }
};

struct cross_entropy {
  float* losses;
  classified_rows in;
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    const float top = in.scores(at.row)[in.best(at.row)];
    losses[at.row] = logf(in.partition(at.row, top)) - (in.scores(at.row)[in.label(at.row)] - top);
  }
};

struct cross_entropy_gradient {
  target out;
  const float* upstream;
  classified_rows in;
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    const float top = in.scores(at.row)[in.best(at.row)];
    const float partition = in.partition(at.row, top);
    for (std::size_t k = 0; k < in.classes; ++k) {
      const float probability = expf(in.scores(at.row)[k] - top) / partition;
      out.put(at.row * in.classes + k, upstream[at.row] * (probability - (k == in.label(at.row) ? 1.0F : 0.0F)));
    }
  }
};

struct mark_correct {
  float* out;
  classified_rows in;
  AUTOGRAD_ANYWHERE void operator()(cell at) const { out[at.row] = in.best(at.row) == in.label(at.row) ? 1.0F : 0.0F; }
};

/// Runs over one element.
struct add_to_total {
  double* total;
  const float* in;
  std::size_t size;
  AUTOGRAD_ANYWHERE void operator()(cell /*at*/) const {
    double sum = 0;
    for (std::size_t i = 0; i < size; ++i) sum += static_cast<double>(in[i]);
    *total += sum;
  }
};

/// Picks rows from a table of bytes, and divides them.
struct gather_bytes {
  float* out;
  const std::uint8_t* table;
  const std::uint64_t* rows;
  std::size_t columns;
  float divisor;
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    out[at.index] = static_cast<float>(table[rows[at.row] * columns + at.column]) / divisor;
  }
};

struct sgd_update {
  float* value;
  const float* gradient;
  float rate;
  AUTOGRAD_ANYWHERE void operator()(cell at) const { value[at.index] -= rate * gradient[at.index]; }
};

/// All of Adam in one pass over its four arrays.
struct adam_update {
  static constexpr double beta1 = 0.9;
  static constexpr double beta2 = 0.999;
  static constexpr float epsilon = 1e-8F;

  float* value;
  const float* gradient;
  float* mean;
  float* mean_square;
  float corrected_rate;   ///< rate / (1 - beta1^t)
  float root_correction;  ///< 1 / sqrt(1 - beta2^t)
  AUTOGRAD_ANYWHERE void operator()(cell at) const {
    const float g = gradient[at.index];
    const float m = mean[at.index] + static_cast<float>(1 - beta1) * (g - mean[at.index]);
    const float v = static_cast<float>(beta2) * mean_square[at.index] + static_cast<float>(1 - beta2) * g * g;
    mean[at.index] = m;
    mean_square[at.index] = v;
    value[at.index] -= corrected_rate * m / (sqrtf(v) * root_correction + epsilon);
  }
};

}  // namespace kernels

using kernel =
    std::variant<kernels::fill, kernels::copy, kernels::multiply, kernels::pass_positive, kernels::round_to_bf16,
                 kernels::round_to_fp16, kernels::repeat_row, kernels::sum_rows, kernels::matrix_product,
                 kernels::cross_entropy, kernels::cross_entropy_gradient, kernels::mark_correct, kernels::add_to_total,
                 kernels::gather_bytes, kernels::sgd_update, kernels::adam_update>;

}  // namespace autograd
