// A small network in plain doubles, and its training in one process: the reference for every mode.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "support/ranks.hpp"
#include "support/tensor.hpp"

namespace test::modes {

/// Layer l is y = tanh(W x + b), and a sample's loss is half the square of the last y. Parameter 2l is W, and 2l + 1 is
/// b.
inline constexpr std::array<std::size_t, 7> widths{5, 37, 41, 9, 1, 4, 3};
inline constexpr std::size_t layers = widths.size() - 1;
inline constexpr double rate = 0.05;
inline constexpr double momentum = 0.9;

inline std::string name_of_parameter(std::size_t index) {
  return "fc" + std::to_string(index / 2) + (index % 2 == 0 ? ".weight" : ".bias");
}

inline std::vector<std::size_t> shape_of(std::size_t index) {
  if (index % 2 == 1) return {widths[index / 2 + 1]};
  return {widths[index / 2 + 1], widths[index / 2]};
}

inline numbers starting_value(std::size_t index) {
  random_stream random(index);
  return generate(widths[index / 2 + 1] * (index % 2 == 0 ? widths[index / 2] : 1),
                  [&](std::size_t) { return random.real() / 2; });
}

/// Samples [begin, end) of a step, a row each.
inline numbers samples_of(std::size_t step, std::size_t begin, std::size_t end) {
  return generate((end - begin) * widths[0],
                  [&](std::size_t i) { return random_stream(1000 * step + begin * widths[0] + i).real(); });
}

struct sample_range {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
  /// Later parts are larger, and early ones may be empty.
  sample_range part(std::size_t index, std::size_t parts) const {
    return {begin + size() * index * index / (parts * parts),
            begin + size() * (index + 1) * (index + 1) / (parts * parts)};
  }
};

inline numbers layer_forward(const numbers& x, const numbers& w, const numbers& b) {
  const std::size_t in = w.size() / b.size();
  return generate(x.size() / in * b.size(), [&](std::size_t cell) {
    double sum = b[cell % b.size()];
    for (std::size_t i = 0; i < in; ++i) sum += w[cell % b.size() * in + i] * x[cell / b.size() * in + i];
    return std::tanh(sum);
  });
}

/// Adds to `dw` and `db`, and gives the input's gradient.
inline numbers layer_backward(const numbers& x, const numbers& y, const numbers& dy, const numbers& w, numbers& dw,
                              numbers& db) {
  const std::size_t in = w.size() / db.size();
  numbers dx(x.size());
  for (std::size_t cell = 0; cell < y.size(); ++cell) {
    const double slope = dy[cell] * (1 - y[cell] * y[cell]);
    const std::size_t out = cell % db.size();
    const std::size_t row = cell / db.size();
    db[out] += slope;
    for (std::size_t i = 0; i < in; ++i) {
      dw[out * in + i] += slope * x[row * in + i];
      dx[row * in + i] += slope * w[out * in + i];
    }
  }
  return dx;
}

inline numbers scaled(numbers values, double factor) {
  for (double& value : values) value *= factor;
  return values;
}

inline numbers part_of(const numbers& whole, std::size_t offset, std::size_t size) {
  return generate(size, [&](std::size_t i) { return whole[offset + i]; });
}

/// SGD with momentum, on any run of elements.
inline void update(numbers& values, numbers& velocity, const numbers& gradients) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    velocity[i] = momentum * velocity[i] + gradients[i];
    values[i] -= rate * velocity[i];
  }
}

struct one_process {
  one_process() {
    for (std::size_t index = 0; index < 2 * layers; ++index) {
      values[index] = starting_value(index);
      velocity[index].resize(values[index].size());
    }
  }

  /// Gives the norm before clipping.
  double step(std::size_t number, std::size_t batch, double limit) {
    std::array<numbers, layers + 1> activations{samples_of(number, 0, batch)};
    for (std::size_t l = 0; l < layers; ++l)
      activations[l + 1] = layer_forward(activations[l], values[2 * l], values[2 * l + 1]);
    for (std::size_t index = 0; index < values.size(); ++index) gradients[index].assign(values[index].size(), 0);
    numbers flowing = scaled(activations[layers], 1.0 / static_cast<double>(batch));
    for (std::size_t l = layers; l-- > 0;)
      flowing = layer_backward(activations[l], activations[l + 1], flowing, values[2 * l], gradients[2 * l],
                               gradients[2 * l + 1]);
    double squares = 0;
    for (const numbers& gradient : gradients) {
      for (const double each : gradient) squares += each * each;
    }
    const double norm = std::sqrt(squares);
    for (std::size_t index = 0; index < values.size(); ++index)
      update(values[index], velocity[index], scaled(gradients[index], std::min(1.0, limit / (norm + 1e-6))));
    return norm;
  }

  std::array<numbers, 2 * layers> values;
  std::array<numbers, 2 * layers> velocity;
  std::array<numbers, 2 * layers> gradients;  ///< Of the last step, before clipping.
};

// The elements of a view on a communicator's device, in the order of its stream.

template <class World>
numbers read(const World& world, const lockstep::tensor_view& view) {
  bytes stored(view.size_bytes());
  if (!stored.empty()) lockstep::detail::comm_of(world).download(stored.data(), view.data(), stored.size());
  return decode(stored, view.type());
}

template <class World>
void write(const World& world, const lockstep::tensor_view& view, const numbers& values) {
  REQUIRE(values.size() == view.size());
  if (!values.empty())
    lockstep::detail::comm_of(world).upload(view.data(), encode(values, view.type()).data(), view.size_bytes());
}

template <class World>
std::size_t index_of(const World& world) {
  return static_cast<std::size_t>(world.rank().value());
}

template <class World>
std::size_t count_of(const World& world) {
  return static_cast<std::size_t>(world.size());
}

inline void check_refusal(const std::string& cause, const std::function<void()>& action) {
  const std::string message = message_of(action);
  CHECK_MESSAGE(contains(message, cause), message);
}

}  // namespace test::modes
