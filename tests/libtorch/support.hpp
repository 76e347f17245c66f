// What the adapter's tests share. The reference is always plain libtorch on the whole batch, in fp64.
#pragma once

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/adapters/libtorch/checkpoint.hpp"
#include "support/host_backend.hpp"
#include "support/scratch_folder.hpp"
#include "support/warnings.hpp"

#undef CHECK  // libtorch has one too
#include <doctest/doctest.h>

namespace libtorch_tests {

namespace nn = torch::nn;
namespace optim = torch::optim;
namespace adapter = lockstep::libtorch;
using lockstep::mean_over;
using lockstep::sum_over;
using torch::Tensor;
using world_type = lockstep::host::communicator;
using rank_body = std::function<void(const world_type&)>;

/// What the ranks print, followed by the cause if the job fails. Buckets travel during backward.
inline std::string printed_by(int ranks, const rank_body& body) {
  return test::printed_by(ranks, [&](lockstep::job& job) { body(test::connect_with_progress_thread(job)); });
}

inline void run_silently(int ranks, const rank_body& body) {
  const std::string printed = printed_by(ranks, body);
  CHECK_MESSAGE((!test::contains(printed, "warning: ") && !test::contains(printed, "failed")), printed);
}

inline void check_says(const std::string& printed, const std::string& part) {
  CHECK_MESSAGE(test::contains(printed, part), printed);
}

inline lockstep::data_parallel_options small_buckets() {
  lockstep::data_parallel_options options;
  options.bucket_bytes = 256;
  return options;
}

/// Irregular numbers. Ranks are threads, and cannot share libtorch's generator.
inline Tensor pattern(torch::IntArrayRef shape, double key = 1) {
  return (torch::arange(c10::multiply_integers(shape), torch::kDouble).square() * 0.37 + key).sin().view(shape);
}

template <class Model>
Model initialised(Model model, torch::ScalarType type = torch::kDouble) {
  model->to(type);
  double key = 0;
  for (const Tensor& parameter : model->parameters()) parameter.detach().copy_(0.5 * pattern(parameter.sizes(), ++key));
  return model;
}

/// For inputs of 4 features.
inline nn::Sequential perceptron(torch::ScalarType type = torch::kDouble) {
  return initialised(nn::Sequential(nn::Linear(4, 33), nn::Tanh(), nn::Linear(33, 9), nn::Tanh(), nn::Linear(9, 1)),
                     type);
}

/// For images of 2 channels by 5 by 5. Its first weight is channels-last.
inline nn::Sequential convolutional(torch::ScalarType type = torch::kDouble) {
  nn::Sequential model =
      initialised(nn::Sequential(nn::Conv2d(nn::Conv2dOptions(2, 6, 3).bias(false)), nn::BatchNorm2d(6), nn::Tanh(),
                                 nn::Conv2d(nn::Conv2dOptions(6, 3, 2).bias(false)), nn::BatchNorm2d(3), nn::Flatten(),
                                 nn::Linear(12, 1)),
                  type);
  const Tensor weight = model->parameters()[0];
  weight.set_data(weight.contiguous(at::MemoryFormat::ChannelsLast));
  return model;
}

inline Tensor mean_loss(nn::Sequential& model, const Tensor& samples) {
  return (model->forward(samples) - 1).square().mean();
}

/// This rank's rows, when the ranks have these many.
inline Tensor share_of(const world_type& world, const Tensor& batch, torch::IntArrayRef rows) {
  return batch.split_with_sizes(rows)[static_cast<std::size_t>(world.rank().value())];
}

/// This rank's rows, as a sampler deals them.
inline Tensor share_of(const world_type& world, const Tensor& batch) {
  const std::int64_t rank = world.rank().value();
  return batch.slice(0, batch.size(0) * rank / world.size(), batch.size(0) * (rank + 1) / world.size());
}

inline bool is_close(const Tensor& found, const Tensor& expected, double tolerance = 1e-9) {
  if (!found.defined() || !expected.defined()) return found.defined() == expected.defined();
  const Tensor wanted = expected.to_dense().to(torch::kDouble);
  return found.sizes() == wanted.sizes() &&
         (found.to_dense() - wanted).norm().item<double>() <= tolerance * (wanted.norm().item<double>() + 1e-3);
}

inline void check_same_gradients(const nn::Module& model, const nn::Module& reference, double tolerance = 1e-9) {
  const auto expected = reference.named_parameters();
  for (const auto& item : model.named_parameters())
    CHECK_MESSAGE(is_close(item.value().grad(), expected[item.key()].grad(), tolerance), item.key());
}

inline void check_same_state(const nn::Module& model, const nn::Module& reference, double tolerance = 1e-9) {
  const auto found = lockstep::detail::tensors_of(model);
  const auto expected = lockstep::detail::tensors_of(reference);
  REQUIRE(found.size() == expected.size());
  for (std::size_t i = 0; i < found.size(); ++i)
    CHECK_MESSAGE(is_close(found[i].second, expected[i].second, tolerance), found[i].first);
}

}  // namespace libtorch_tests
