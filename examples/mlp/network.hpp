// The model and its data on one device. Nothing here knows of ranks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "autograd/tape.hpp"
#include "mlp/dataset.hpp"

namespace mlp {

/// Sums over the samples that one rank has seen.
struct tally {
  double loss = 0;
  double correct = 0;
  std::uint64_t samples = 0;
};

/// 784-512-256-10, with ReLU.
class network {
 public:
  static constexpr std::array<std::size_t, 4> widths{pixels, 512, 256, classes};
  static constexpr std::size_t parameter_count = 6;

  /// Copies the data to the device, and draws weights from the distribution of PyTorch's nn.Linear.
  network(autograd::device& where, const dataset& data, autograd::precision precision, std::uint64_t seed);

  /// fc1.weight, fc1.bias and so on to fc3.bias.
  std::array<autograd::parameter, parameter_count>& parameters() { return parameters_; }
  std::size_t training_samples() const { return train_.labels.rows(); }
  std::size_t test_samples() const { return test_.labels.rows(); }

  /// Overwrites the gradients with those of `factor` times the summed loss of these training samples.
  void differentiate(const std::vector<std::uint64_t>& samples, float factor);

  /// The loss of what was differentiated since the last call. Waits for the device.
  tally take_training_tally();

  /// Scores test samples `begin` to `end`. Waits for the device.
  tally test(std::size_t begin, std::size_t end);

 private:
  struct split {
    autograd::matrix<std::uint8_t> images;
    autograd::matrix<std::uint8_t> labels;
  };

  split upload(const labelled_images& from);
  autograd::variable logits_of(const split& from, const std::vector<std::uint64_t>& samples);
  void add_to(const autograd::matrix<double>& total, const autograd::tensor& values);

  autograd::device* device_;
  autograd::precision precision_;
  std::array<autograd::parameter, parameter_count> parameters_;
  split train_;
  split test_;
  autograd::tape tape_;
  autograd::matrix<std::uint64_t> samples_;
  autograd::tensor inputs_;
  autograd::tensor labels_;
  autograd::matrix<double> training_loss_;  ///< On the device, so that a step never waits for it.
  std::uint64_t trained_samples_ = 0;
};

}  // namespace mlp
