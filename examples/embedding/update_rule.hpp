// One step of the optimizer, as the host and the GPU both compute it.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define EMBEDDING_ANYWHERE __host__ __device__
#else
#define EMBEDDING_ANYWHERE
#endif

namespace embedding {

/// A rank's rows, and Adam's moments for them. A row is the factors and then the bias.
struct table_state {
  float* weights;
  float* means;
  float* squares;
  std::size_t rows;
  std::size_t width;
};

struct touched_rows {
  const std::uint64_t* indices;  ///< Rising.
  const float* gradients;
  std::size_t count;
};

struct update_rule {
  static constexpr float beta2 = 0.99F;
  static constexpr float epsilon = 1e-5F;

  bool adam = false;
  bool every_row = false;
  float rate = 0;  ///< For Adam, divided by the first moment's bias correction.
  float kept = 1;  ///< What weight decay leaves.
  float beta1 = 0;
  float square_correction = 1;

  /// Without decay an untouched row stays as it is, so it is not visited.
  static update_rule sgd(double rate, double decay, bool every_row) noexcept {
    return {false, every_row && decay != 0, static_cast<float>(rate), static_cast<float>(1 - decay * rate)};
  }

  /// Adam on one cycle: the rate rises over the first quarter and then falls, while the momentum does the reverse.
  static update_rule one_cycle(double peak_rate, double decay, std::uint64_t steps_done, double total_steps,
                               bool every_row) noexcept {
    const double done = std::fmin(1.0, static_cast<double>(steps_done) / total_steps);
    const bool rising = done < 0.25;
    const double height = (1 - std::cos(M_PI * (rising ? done / 0.25 : (1 - done) / 0.75))) / 2;
    const double base_rate = peak_rate / (rising ? 25 : 1e5);
    const double rate = base_rate + height * (peak_rate - base_rate);
    const double beta1 = 0.95 - 0.1 * height;
    const auto step = static_cast<double>(steps_done + 1);
    return {true,
            every_row,
            static_cast<float>(rate / (1 - std::pow(beta1, step))),
            static_cast<float>(1 - decay * rate),
            static_cast<float>(beta1),
            static_cast<float>(1 / (1 - std::pow(0.99, step)))};
  }

  EMBEDDING_ANYWHERE void apply_adam(float& weight, float& mean, float& square, float gradient) const noexcept {
    const float new_mean = beta1 * mean + (1 - beta1) * gradient;
    const float new_square = beta2 * square + (1 - beta2) * gradient * gradient;
    weight = kept * weight - rate * new_mean / (sqrtf(new_square * square_correction) + epsilon);
    mean = new_mean;
    square = new_square;
  }
};

}  // namespace embedding
