// Trains a ResNet or a VGG on Fashion-MNIST with libtorch, with batch-norm over the global batch.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "common/libtorch.hpp"
#include "mlp/shared_dataset.hpp"
#include "vision/models.hpp"

namespace vision {
namespace {

struct settings : trainer::torch_options {
  std::string model = "resnet";
};

struct image_set {
  image_set(const mlp::labelled_images& read, torch::Device device)
      : pixels(at::tensor(read.images).view({-1, 1, 28, 28}).to(device)),
        labels(at::tensor(read.labels).to(device, torch::kLong)) {}

  torch::Tensor images(const torch::Tensor& indices) const { return pixels.index_select(0, indices) / 255; }

  torch::Tensor pixels;
  torch::Tensor labels;
};

std::shared_ptr<classifier> make_model(const settings& chosen) {
  static std::mutex generator_mutex;  // ranks that are threads share libtorch's generator
  const std::lock_guard lock(generator_mutex);
  torch::manual_seed(chosen.seed);
  std::shared_ptr<classifier> model = std::make_shared<resnet>();
  if (chosen.model == "vgg") model = std::make_shared<vgg>();
  // Convolutions are faster with the channels last, on CPUs and GPUs alike.
  for (const torch::Tensor& weight : model->parameters()) {
    if (weight.dim() == 4) weight.set_data(weight.to(weight.options(), false, true, torch::MemoryFormat::ChannelsLast));
  }
  return model;
}

template <class World>
trainer::figures validate(const World& world, classifier& model, const image_set& test) {
  constexpr std::int64_t at_once = 128;
  lockstep::mean_metric loss;
  lockstep::mean_metric accuracy;
  const auto [begin, end] = trainer::share_of(world, 0, test.labels.size(0));
  for (std::int64_t first = begin; first < end; first += at_once) {
    const torch::Tensor indices = torch::arange(first, std::min(first + at_once, end), test.labels.options());
    const torch::Tensor scores = model.forward(test.images(indices));
    const torch::Tensor labels = test.labels.index_select(0, indices);
    loss.add(torch::cross_entropy_loss(scores, labels, {}, at::Reduction::Sum).item<double>(), labels.size(0));
    accuracy.add((scores.argmax(1) == labels).sum().item<double>(), labels.size(0));
  }
  loss = loss.merged(world);
  return {{"valid_loss", loss.mean()},
          {"valid_samples", static_cast<std::uint64_t>(loss.count())},
          {"accuracy", accuracy.result(world)}};
}

template <class World>
int train(const World& world, torch::Device device, const settings& chosen) {
  const auto images = mlp::shared_dataset(world, chosen);
  const mlp::dataset& data = *images;
  const image_set training_set(data.train, device);
  const image_set test_set(data.test, device);

  const std::shared_ptr<classifier> model = make_model(chosen);
  if (world.rank() == 0) trainer::load_weights(chosen, lockstep::libtorch::state_dict(*model));
  model->to(device);
  lockstep::libtorch::convert_sync_batch_norm(world, *model);

  const auto loss_of = [&](const torch::Tensor& indices) {
    return torch::cross_entropy_loss(model->forward(training_set.images(indices)),
                                     training_set.labels.index_select(0, indices));
  };
  lockstep::libtorch::distributed_module distributed(world, *model, trainer::replica_options(chosen.step));
  trainer::torch_training training(world, device, *model, distributed, chosen);
  const std::uint32_t digest = trainer::digest_of(data.train.labels, trainer::digest_of(data.train.images));
  if (!training.run(data.train.labels.size(), digest, loss_of, [&] { return validate(world, *model, test_set); }))
    return trainer::stopped_status;
  model->to(torch::kCPU);
  trainer::save_weights(world.job(), chosen, lockstep::libtorch::state_dict(*model));
  return 0;
}

}  // namespace
}  // namespace vision

int main(int argc, char** argv) {
  vision::settings chosen;
  chosen.batch_size = 128;
  chosen.epochs = 3;
  trainer::command_line flags("vision", "Trains a ResNet or a VGG on Fashion-MNIST, or on a folder of IDX files.",
                              chosen);
  flags.text("--model", chosen.model, "The network", {"resnet", "vgg"});
  chosen.step.add_to(flags);
  return trainer::launch_on_libtorch(argc, argv, flags, chosen, [&](const auto& world, torch::Device device) {
    return vision::train(world, device, chosen);
  });
}
