// A model small enough to follow by hand: every gradient is a constant, and SGD has rate 1.
#pragma once

#include <string>
#include <vector>

#include "cuda/support.hpp"

namespace test {

template <class T>
__global__ void backward_kernel(T* gradient, std::size_t size, const T* input, T factor) {
  if (lockstep::detail::thread_in_grid() < size) gradient[lockstep::detail::thread_in_grid()] = *input * factor;
}

template <class T>
__global__ void update_kernel(T* value, const T* gradient, std::size_t size, const std::uint32_t* non_finite) {
  const std::size_t i = lockstep::detail::thread_in_grid();
  if (i < size && *non_finite == 0) value[i] -= gradient[i];
}

/// Layer i's gradient is (i + 1) times the input. The input and the weight are on the GPU.
class constant_model {
 public:
  static constexpr std::size_t layers = 3;
  static constexpr unsigned width = 50;

  explicit constant_model(const gpu_world& world, lockstep::data_parallel_options options = small_buckets())
      : replica(world, make_layers(), std::move(options)) {}

  static lockstep::data_parallel_options small_buckets() {
    lockstep::data_parallel_options options;
    options.bucket_bytes = 256;
    return options;
  }

  lockstep::parameters list() {
    lockstep::parameters parameters;
    for (std::size_t i = 0; i < layers; ++i) parameters.add("layer" + std::to_string(i), values[i], gradients[i]);
    return parameters;
  }

  cudaStream_t stream() const { return stream_.get(); }

  void feed(float input, float weight) const {
    fill(input_, input, stream());
    fill(weight_, weight, stream());
  }

  /// Backward with overlap, then the update.
  lockstep::step_result step() {
    using lockstep::detail::launch;
    replica.begin(lockstep::mean_over(weight_.data()), stream());
    for (std::size_t i = layers; i-- > 0;) {
      launch(backward_kernel<float>, 1, width, stream(), gradients[i].data(), width, input_.data(),
             static_cast<float>(i + 1));
      replica.ready(lockstep::slot(i), stream());
    }
    const lockstep::step_result result = replica.finish(stream());
    if (clip_limit > 0) replica.clip_norm(clip_limit, stream());
    for (std::size_t i = 0; i < layers; ++i) {
      launch(update_kernel<float>, 1, width, stream(), values[i].data(), gradients[i].data(), width,
             result.non_finite_flag());
    }
    return result;
  }

  /// Whether the steps so far add up to a mean input of `total`.
  bool has_moved_by(float total) const {
    bool right = true;
    for (std::size_t i = 0; i < layers; ++i) {
      right = right && values[i].read(stream()) == std::vector<float>(width, -total * static_cast<float>(i + 1));
    }
    return right;
  }

  double clip_limit = 0;
  std::vector<gpu_array<float>> values;
  std::vector<gpu_array<float>> gradients;

 private:
  lockstep::parameters make_layers() {
    for (std::size_t i = 0; i < layers; ++i) {
      values.emplace_back(std::vector<float>(width));
      gradients.emplace_back(width);
    }
    return list();
  }

  lockstep::detail::cuda_owner<cudaStream_t> stream_ = make_stream();
  gpu_array<float> input_{1};
  gpu_array<float> weight_{1};

 public:
  // Last, so that it is made after the tensors and destroyed before them.
  lockstep::data_parallel<lockstep::cuda::transport> replica;
};

}  // namespace test
