// The model's arithmetic and its data, on one device. Nothing here knows of ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "autograd/tape.hpp"
#include "mlp/architecture.hpp"
#include "mlp/dataset.hpp"

namespace mlp {

/// Sums over the samples that one rank has seen.
struct tally {
  double loss = 0;
  double correct = 0;
  std::uint64_t samples = 0;
};

enum class split : std::uint8_t { train, test };

struct selection {
  split from = split::train;
  std::vector<std::uint64_t> samples;
};

/// What a forward pass through some layers keeps for its backward pass. Used again, it allocates only to grow.
class activations {
 public:
  explicit activations(autograd::device& where) : tape_(where) {}

  const autograd::tensor& output() const { return tape_.value(output_); }
  const autograd::tensor& input_gradient() const { return tape_.gradient(input_); }

 private:
  friend class network;

  autograd::tape tape_;
  autograd::variable input_;
  autograd::variable output_;
  autograd::tensor images_;
  autograd::tensor labels_;
};

/// It runs any consecutive layers, so a rank needs the tensors of only those.
class network {
 public:
  /// Copies the data to the device. The parameters have names, but no tensors yet.
  network(autograd::device& where, architecture layout, const dataset& data, autograd::precision precision);

  autograd::device& device() const { return *device_; }
  const architecture& layout() const { return layout_; }
  std::size_t layers() const { return layout_.layers(); }
  autograd::parameter& parameter(std::size_t index) { return parameters_[index]; }
  std::size_t samples_in(split from) const { return data_of(from).labels.rows(); }

  /// Runs these layers on `input`, which it borrows until backward, or on the images if they begin the model. If they
  /// end it, the output is each sample's loss, which joins the tally of its split.
  void forward(activations& pass, range layers, const selection& chosen, const autograd::tensor& input = {});
  /// Runs the whole model, with `first_layer` in the place of fc1, whose tensors it then does not need.
  void forward(activations& pass, const selection& chosen,
               const std::function<autograd::variable(autograd::tape&, autograd::variable images)>& first_layer);

  /// Of layers that end the model: the gradients of `factor` times the summed loss.
  static void backward(activations& pass, float factor) { pass.tape_.backward(pass.output_, factor); }
  /// Of any others.
  static void backward(activations& pass, const autograd::tensor& output_gradient) {
    pass.tape_.backward(pass.output_, output_gradient);
  }

  /// Since the last call. Only the test split counts correct answers. Waits for the device.
  tally take_tally(split from);

 private:
  struct split_data {
    autograd::matrix<std::uint8_t> images;
    autograd::matrix<std::uint8_t> labels;
    autograd::matrix<double> sums;  ///< The loss and the correct answers: on the device, so that a step never waits.
    std::uint64_t seen = 0;
  };

  split_data upload(const labelled_images& from);
  split_data& data_of(split from) { return from == split::train ? train_ : test_; }
  const split_data& data_of(split from) const { return from == split::train ? train_ : test_; }
  void gather(autograd::tensor& into, const autograd::matrix<std::uint8_t>& table, float divisor);
  autograd::variable start(activations& pass, range layers, const selection& chosen, const autograd::tensor& input);
  void finish(activations& pass, range layers, split from, autograd::variable x);
  void score(activations& pass, split from);

  autograd::device* device_;
  architecture layout_;
  autograd::precision precision_;
  std::vector<autograd::parameter> parameters_;
  split_data train_;
  split_data test_;
  autograd::matrix<std::uint64_t> samples_;
  autograd::tensor marks_;
  autograd::tensor rounded_weight_;  ///< In half precision, of one layer at a time.
};

}  // namespace mlp
