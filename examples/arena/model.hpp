// A model with no tensor type and no autograd: one flat array of weights, one of gradients, and handwritten kernels.
// It knows nothing of lockstep. Each layer adds tanh(Wx + b) to its input, and the loss is the mean squared error.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

#ifdef __CUDACC__
#define ARENA_KERNEL __host__ __device__
#else
#define ARENA_KERNEL
#endif

namespace arena {

constexpr int layers = 4;
constexpr int width = 32;
constexpr int batch = 64;
constexpr int steps = 100;
constexpr float learning_rate = 0.5F;

// The arena holds every layer's matrix, and then every layer's bias. So a layer is two slices that lie far apart.
constexpr int tensors = 2 * layers;
constexpr int arena_size = layers * (width * width + width);
constexpr std::size_t size(std::size_t tensor) { return tensor < layers ? width * width : width; }
inline std::string name(std::size_t tensor) {
  return (tensor < layers ? "matrix" : "bias") + std::to_string(tensor % layers);
}

/// From -1 to 1, and a function of the key alone.
ARENA_KERNEL inline float noise(std::uint32_t key) {
  key = (key ^ (key >> 16)) * 0x9e3779b1U;
  key = (key ^ (key >> 15)) * 0x85ebca6bU;
  return static_cast<float>(key >> 8) / 8388608.0F - 1;
}

// Kernels: each call computes element i of its output.

struct initialize {
  float* weights;
  ARENA_KERNEL void operator()(int i) const { weights[i] = 0.05F * noise(~static_cast<std::uint32_t>(i)); }
};

struct load_samples {
  float* inputs;
  std::uint32_t first_sample;
  ARENA_KERNEL void operator()(int i) const { inputs[i] = noise(first_sample * width + static_cast<std::uint32_t>(i)); }
};

struct layer_forward {
  const float *in, *matrix, *bias;
  float* out;
  ARENA_KERNEL void operator()(int i) const {
    const int row = i / width, unit = i % width;
    float sum = bias[unit];
    for (int k = 0; k < width; ++k) sum += matrix[unit * width + k] * in[row * width + k];
    out[i] = in[i] + tanhf(sum);
  }
};

/// The function to learn adds to each input a half of its neighbour.
struct prediction_error {
  const float *inputs, *outputs;
  float* errors;
  ARENA_KERNEL void operator()(int i) const { errors[i] = outputs[i] - (inputs[i] + 0.5F * inputs[i ^ 1]); }
};

struct tanh_backward {
  const float *in, *out, *d_out;
  float* d_sum;
  ARENA_KERNEL void operator()(int i) const { d_sum[i] = d_out[i] * (1 - (out[i] - in[i]) * (out[i] - in[i])); }
};

/// One element for each weight of the matrix, and then one for each bias.
struct weights_backward {
  const float *in, *d_sum;
  float *d_matrix, *d_bias;
  int rows;
  ARENA_KERNEL void operator()(int i) const {
    const bool is_bias = i >= width * width;
    const int unit = is_bias ? i % width : i / width;
    float sum = 0;
    for (int row = 0; row < rows; ++row) sum += d_sum[row * width + unit] * (is_bias ? 1 : in[row * width + i % width]);
    (is_bias ? d_bias[unit] : d_matrix[i]) = rows == 0 ? 0 : 2 * sum / static_cast<float>(rows * width);
  }
};

struct input_backward {
  const float *d_sum, *matrix;
  float* d_stream;
  ARENA_KERNEL void operator()(int i) const {
    for (int k = 0; k < width; ++k) d_stream[i] += d_sum[i / width * width + k] * matrix[k * width + i % width];
  }
};

struct descend {
  float* weights;
  const float* gradients;
  float rate;
  ARENA_KERNEL void operator()(int i) const { weights[i] -= rate * gradients[i]; }
};

/// `Machine` allocates floats, launches kernels and copies to the host.
template <class Machine>
class model {
  Machine machine_;

 public:
  std::array<float*, tensors> w = slices_of(machine_.allocate(arena_size));
  std::array<float*, tensors> dw{};  ///< Null until the first backward pass.
  int rows = 0;                      ///< Of the last forward pass.

  model() { machine_.launch(arena_size, initialize{w[0]}); }

  /// Runs samples `begin` up to `end` of a step's batch.
  void forward(int step, int begin, int end) {
    rows = end - begin;
    launch(load_samples{activation(0), static_cast<std::uint32_t>(step * batch + begin)});
    for (std::size_t layer = 0; layer < layers; ++layer) {
      launch(layer_forward{activation(layer), w[layer], w[layers + layer], activation(layer + 1)});
    }
    launch(prediction_error{activation(0), activation(layers), d_stream_});
  }

  /// Writes one layer's gradients, as means over the rows. Call it from the last layer to the first.
  void backward(std::size_t layer) {
    if (dw[0] == nullptr) dw = slices_of(machine_.allocate(arena_size));
    launch(tanh_backward{activation(layer), activation(layer + 1), d_stream_, d_sum_});
    machine_.launch(width * width + width,
                    weights_backward{activation(layer), d_sum_, dw[layer], dw[layers + layer], rows});
    launch(input_backward{d_sum_, w[layer], d_stream_});
  }

  void update(float rate) { machine_.launch(arena_size, descend{w[0], dw[0], rate}); }

  /// On the batch before the first, which training never sees.
  double validation_loss() {
    forward(-1, 0, batch);
    double sum = 0;
    for (const double error : machine_.to_host(d_stream_, batch * width)) sum += error * error;
    return sum / (batch * width);
  }

 private:
  static std::array<float*, tensors> slices_of(float* next) {
    std::array<float*, tensors> slices{};
    for (std::size_t i = 0; i < tensors; next += size(i++)) slices[i] = next;
    return slices;
  }

  float* activation(std::size_t layer) const { return activations_ + layer * batch * width; }

  template <class Kernel>
  void launch(const Kernel& kernel) {
    machine_.launch(rows * width, kernel);
  }

  float* activations_ = machine_.allocate((layers + 1) * batch * width);
  float* d_stream_ = machine_.allocate(batch * width);
  float* d_sum_ = machine_.allocate(batch * width);
};

}  // namespace arena
