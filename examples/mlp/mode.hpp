// What the ways to divide the work share. A mode gives the network its weights, and has for `training`:
//
//   engine()                     the library's object
//   sharers()                    the ranks that share a batch between them
//   differentiate(batch, factor) leaves the mean gradient, having scaled the loss by `factor` on the way
//   update(optimizer)            updates what this rank owns; `gather_weights()` then hands that round
//   test(samples)                scores this rank's share of the test images
//   own_weights()                what this rank keeps of the weights
//   add_weights(checkpoint), save()
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "autograd/optimizer.hpp"
#include "common/autograd_traits.hpp"
#include "common/epochs.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/checkpoint/safetensors.hpp"
#include "lockstep/lockstep.hpp"
#include "mlp/setup.hpp"

namespace mlp {

using batch = lockstep::batch_sampler::batch;

/// This rank's places in the global batch.
inline range share_of(const batch& samples) { return {samples.offset(), samples.offset() + samples.size()}; }

inline const selection& select(selection& chosen, const batch& samples, range places) {
  chosen.from = split::train;
  chosen.samples.clear();
  for (std::size_t place = places.begin; place < places.end; ++place) chosen.samples.push_back(samples.global(place));
  return chosen;
}

/// Test images are scored in chunks of this many.
inline constexpr std::size_t test_chunk = 256;

inline std::size_t test_chunks(range samples) { return (samples.size() + test_chunk - 1) / test_chunk; }

/// It is empty beyond the last chunk.
inline const selection& select_test(selection& chosen, range samples, std::size_t chunk) {
  const std::size_t first = std::min(samples.begin + chunk * test_chunk, samples.end);
  chosen.from = split::test;
  chosen.samples.resize(std::min(test_chunk, samples.end - first));
  std::iota(chosen.samples.begin(), chosen.samples.end(), first);
  return chosen;
}

inline lockstep::weight weight_of(std::size_t samples, float factor) {
  return lockstep::sum_over(samples).with_loss_scale(factor);
}

inline autograd::tensor borrow(const network& model, autograd::extent size, const lockstep::tensor_view& view) {
  return autograd::tensor::borrow(model.device(), size, view.data());
}

/// Gives these layers gradients, and lists them. On the host, those from the library's allocator are reduced where
/// they lie.
template <class Transport>
lockstep::parameters list_parameters(const lockstep::communicator<Transport>& replicas, network& model, range layers) {
  using shared_floats = std::vector<float, lockstep::host::allocator<float>>;
  lockstep::parameters list;
  const range listed = architecture::parameters_of(layers);
  for (std::size_t index = listed.begin; index < listed.end; ++index) {
    autograd::parameter& each = model.parameter(index);
    if (model.device().is_gpu()) {
      each.gradient = {model.device(), each.value.shape()};
    } else {
      const auto owner = std::make_shared<shared_floats>(each.value.size(), lockstep::host::allocator<float>(replicas));
      each.gradient = {model.device(), each.value.shape(), std::shared_ptr<void>(owner, owner->data())};
    }
    list.add(each.name, view_of(model, index, each.value), view_of(model, index, each.gradient));
  }
  return list;
}

inline autograd::optimizer make_optimizer(autograd::device& where, const trainer::options& shared,
                                          std::size_t state_size) {
  return {where, shared.optimizer == "sgd" ? autograd::method::sgd : autograd::method::adam, shared.learning_rate,
          state_size};
}

inline trainer::diverged gradients_not_finite(std::uint64_t steps_done) {
  return trainer::diverged("the gradients of step " + std::to_string(steps_done + 1) + " are not finite");
}

/// For `training_hooks::take_loss`.
template <class Transport>
trainer::loss_total take_training_loss(const lockstep::communicator<Transport>& world, network& model) {
  const tally trained = model.take_tally(split::train);
  return trainer::total_over(world, trained.loss, trained.samples);
}

/// An epoch's line, once the ranks have scored the test images. Every rank must call it. Throws if training diverged.
template <class Transport>
trainer::figures epoch_figures(const lockstep::communicator<Transport>& world, network& model,
                               const std::vector<lockstep::named_view>& own_weights, bool loss_may_overflow = false) {
  const tally tested = model.take_tally(split::test);
  const auto mean = [&](double sum, std::uint64_t samples) {
    lockstep::mean_metric metric;
    metric.add(sum, samples);
    return metric.result(world);
  };
  if (const std::string name = first_not_finite(model.device(), own_weights); !name.empty())
    throw trainer::diverged(name + " is not finite");
  const double valid_loss = mean(tested.loss, tested.samples);
  if (!loss_may_overflow && !std::isfinite(valid_loss)) throw trainer::diverged("the validation loss is not finite");
  return {{"valid_loss", valid_loss},
          {"valid_samples", world.sum(tested.samples)},
          {"accuracy", mean(tested.correct, tested.samples)}};
}

/// Each rank reads its part of --init.
template <class Transport, class Engine>
void load_parts(const lockstep::communicator<Transport>& world, const trainer::options& shared, Engine& engine,
                autograd::device& where, const std::vector<lockstep::named_view>& own_weights) {
  world.require_same("--init, of which each rank reads its own part,", shared.init.empty() ? "left out" : "given");
  if (shared.init.empty()) return;
  lockstep::load_safetensors(world, shared.init, engine);
  if (const std::string name = first_not_finite(where, own_weights); !name.empty())
    throw std::runtime_error("--init " + shared.init + ": its \"" + name + "\" holds NaN or infinity");
}

/// Rank 0 writes its --save, from the parts that the others send it.
template <class Transport, class Engine>
void save_parts(const lockstep::communicator<Transport>& world, const trainer::options& shared, Engine& engine) {
  if (world.broadcast_value(shared.save.size()) != 0)
    lockstep::save_safetensors(world, shared.save, engine, {{"format", "pt"}});
}

}  // namespace mlp
