// The ratings model's arithmetic on a GPU, on the default stream. It mirrors host_math.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <vector>

#include "embedding/rating_range.hpp"
#include "embedding/text.hpp"
#include "embedding/update_rule.hpp"
#include "lockstep/cuda/rows.cuh"
#include "lockstep/lockstep.hpp"

namespace embedding {

struct gather_element {
  table_state table;
  const std::uint32_t* indices;
  float* rows;

  __device__ void operator()(std::size_t i) const {
    rows[i] = table.weights[indices[i / table.width] * table.width + i % table.width];
  }
};

struct score_sample {
  const float* rows;
  const float* targets;
  std::size_t width;
  rating_range range;
  float* slopes;  ///< Of each squared error, by its score.
  double* squared_errors;

  __device__ void operator()(std::size_t sample) const {
    const float* user = rows + 2 * sample * width;
    const float* item = user + width;
    float score = user[width - 1] + item[width - 1];
    for (std::size_t column = 0; column + 1 < width; ++column) score += user[column] * item[column];
    const prediction predicted = range.predict(score);
    const float error = predicted.rating - targets[sample];
    slopes[sample] = 2 * error * predicted.slope;
    squared_errors[sample] += static_cast<double>(error) * error;
  }
};

struct differentiate_element {
  float* rows;
  const float* slopes;
  std::size_t width;

  __device__ void operator()(std::size_t i) const {
    const std::size_t sample = i / width;
    const bool bias = i % width == width - 1;
    float* user = rows + sample * width + i;
    const float old_user = *user;
    *user = slopes[sample] * (bias ? 1 : user[width]);
    user[width] = slopes[sample] * (bias ? 1 : old_user);
  }
};

struct update_element {
  table_state table;
  touched_rows touched;
  update_rule rule;

  __device__ float gradient_of(std::size_t row, std::size_t column) const {
    std::size_t low = 0;
    for (std::size_t high = touched.count; low < high;) {
      const std::size_t middle = (low + high) / 2;
      touched.indices[middle] < row ? low = middle + 1 : high = middle;
    }
    return low < touched.count && touched.indices[low] == row ? touched.gradients[low * table.width + column] : 0;
  }

  __device__ void operator()(std::size_t i) const {
    const std::size_t row = i / table.width;
    const std::size_t column = i % table.width;
    const std::size_t at = rule.every_row ? i : touched.indices[row] * table.width + column;
    const float gradient = rule.every_row ? gradient_of(row, column) : touched.gradients[i];
    if (rule.adam) {
      rule.apply_adam(table.weights[at], table.means[at], table.squares[at], gradient);
    } else {
      table.weights[at] = rule.kept * table.weights[at] - rule.rate * gradient;
    }
  }
};

template <class Work>
__global__ void for_each_kernel(Work work, std::size_t n) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < n) work(i);
}

class cuda_math {
 public:
  template <class T>
  class array {
   public:
    explicit array(std::size_t size) : size_(size), data_(nullptr, cudaFree) {
      void* memory = nullptr;
      check(cudaMalloc(&memory, std::max<std::size_t>(1, size * sizeof(T))), "allocate the model's rows");
      data_.reset(memory);
      clear();
    }

    T* data() const noexcept { return static_cast<T*>(data_.get()); }
    lockstep::tensor_view view(std::size_t count) const noexcept { return lockstep::device_view(data(), count); }
    lockstep::tensor_view view() const noexcept { return view(size_); }
    void clear() { check(cudaMemsetAsync(data(), 0, size_ * sizeof(T), nullptr), "clear memory"); }

    /// cudaMemcpy would first wait for the stream. `from` is pageable, so it has been read when this returns.
    void write(std::size_t offset, const T* from, std::size_t count) {
      if (count == 0) return;
      check(cudaMemcpyAsync(data() + offset, from, count * sizeof(T), cudaMemcpyDefault, nullptr), "copy to the GPU");
    }

    void read(T* to, std::size_t count) const {
      if (count != 0) check(cudaMemcpy(to, data(), count * sizeof(T), cudaMemcpyDefault), "copy from the GPU");
    }

   private:
    std::size_t size_;
    std::unique_ptr<void, cudaError_t (*)(void*)> data_;
  };

  explicit cuda_math(std::size_t most_samples) : slopes_(most_samples), squared_errors_(most_samples) {}

  static void gather(const table_state& table, const std::uint32_t* indices, std::size_t count, float* rows) {
    for_each(gather_element{table, indices, rows}, count * table.width);
  }

  void score(float* rows, const float* targets, std::size_t samples, std::size_t width, rating_range range,
             bool differentiate) {
    for_each(score_sample{rows, targets, width, range, slopes_.data(), squared_errors_.data()}, samples);
    if (differentiate) for_each(differentiate_element{rows, slopes_.data(), width}, samples * width);
  }

  double take_squared_error() {
    std::vector<double> sums(squared_errors_.view().size());
    squared_errors_.read(sums.data(), sums.size());
    squared_errors_.clear();
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  static void update(const table_state& table, const touched_rows& touched, const update_rule& rule) {
    for_each(update_element{table, touched, rule}, (rule.every_row ? table.rows : touched.count) * table.width);
  }

  static void wait() { check(cudaStreamSynchronize(nullptr), "finish a step"); }

 private:
  static void check(cudaError_t status, const char* action) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // so that a later check does not report it again
    throw lockstep::error(
        lockstep::error_kind::system,
        concat("CUDA could not ", action, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status), ")"));
  }

  template <class Work>
  static void for_each(const Work& work, std::size_t n) {
    if (n == 0) return;
    constexpr unsigned threads = 256;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>((n + threads - 1) / threads));
    config.blockDim = dim3(threads);
    // Not <<<>>>, so that the tests can compile this without nvcc.
    check(cudaLaunchKernelEx(&config, for_each_kernel<Work>, work, n), "launch a kernel");
  }

  array<float> slopes_;
  array<double> squared_errors_;
};

}  // namespace embedding
