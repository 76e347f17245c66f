// Fine-tunes a Hugging Face GPT-2 with libtorch, and writes a folder that transformers opens.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/libtorch.hpp"
#include "gpt2/files.hpp"
#include "gpt2/model.hpp"

namespace gpt2 {
namespace {

constexpr std::int64_t usual_context = 128;

struct settings : trainer::torch_options {
  std::uint64_t context = 0;  ///< 0: the usual one, or the model's if that is shorter.
};

/// Block i is tokens iC to iC + C: the inputs, and one further on, the targets.
torch::Tensor cut_blocks(const std::vector<std::int32_t>& tokens, const settings& chosen, const config& sizes) {
  const auto context =
      chosen.context != 0 ? static_cast<std::int64_t>(chosen.context) : std::min(usual_context, sizes.positions);
  if (context > sizes.positions)
    throw std::invalid_argument("--context: this model has only " + std::to_string(sizes.positions) + " positions");
  if (static_cast<std::int64_t>(tokens.size()) <= context) {
    throw std::invalid_argument("--data has " + std::to_string(tokens.size()) + " tokens, and one block needs " +
                                std::to_string(context + 1) + "; use more text, or a shorter --context");
  }
  return at::tensor(tokens).unfold(0, context + 1, context);
}

template <class World>
trainer::figures validate(const World& world, const language_model& model, const torch::Tensor& blocks,
                          const settings& chosen) {
  const auto ranks = static_cast<std::uint64_t>(world.size());
  const auto at_once =
      static_cast<std::int64_t>(std::max<std::uint64_t>(chosen.batch_size / ranks / chosen.step.micro_batches, 1));
  lockstep::mean_metric loss;
  const auto [begin, end] = trainer::share_of(world, 0, blocks.size(0));
  for (std::int64_t first = begin; first < end; first += at_once) {
    const torch::Tensor text = blocks.slice(0, first, std::min(first + at_once, end)).to(torch::kLong);
    loss.add(model.loss(text).item<double>() * static_cast<double>(text.size(0)), text.size(0));
  }
  loss = loss.merged(world);
  return {{"valid_loss", loss.mean()},
          {"valid_samples", static_cast<std::uint64_t>(loss.count())},
          {"perplexity", std::exp(loss.mean())}};
}

template <class World>
int train(const World& world, torch::Device device, const settings& chosen) {
  const config sizes = read_config(chosen.init);
  world.require_same("the config.json of --init", sizes.json);
  const std::vector<std::int32_t> tokens = read_tokens(chosen.data, sizes.vocabulary);
  world.require_same("the tokens of --data", tokens);
  const torch::Tensor blocks = cut_blocks(tokens, chosen, sizes).to(device);
  const std::int64_t trained = blocks.size(0) - blocks.size(0) / 10;

  language_model model(sizes);
  if (world.rank() == 0) read_weights(chosen.init, lockstep::libtorch::state_dict(model));
  model.to(device);

  const auto loss_of = [&](const torch::Tensor& indices) {
    return indices.numel() == 0 ? torch::Tensor() : model.loss(blocks.index_select(0, indices).to(torch::kLong));
  };
  trainer::torch_training training(world, device, model, chosen);
  if (!training.run(static_cast<std::uint64_t>(trained), trainer::digest_of(tokens, trainer::digest_of(sizes.json)),
                    loss_of, [&] { return validate(world, model, blocks.slice(0, trained), chosen); })) {
    return trainer::stopped_status;
  }
  if (world.rank() != 0 || chosen.save.empty()) return 0;
  model.to(torch::kCPU);
  write_folder(chosen.save, sizes, lockstep::libtorch::state_dict(model), chosen.init);
  return 0;
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  gpt2::settings chosen;
  chosen.batch_size = 8;
  chosen.epochs = 1;
  chosen.learning_rate = 5e-5;
  chosen.weights_are_folders = true;
  trainer::command_line flags("gpt2", "Fine-tunes the Hugging Face GPT-2 of --init on the tokens of --data.", chosen);
  flags.whole("--context", chosen.context, 1, INT32_MAX, "Tokens in a block, which is one sample (default: 128)");
  chosen.step.add_to(flags);
  const auto train = [&](const auto& world, torch::Device device) { return gpt2::train(world, device, chosen); };
  return trainer::launch_on_libtorch(argc, argv, flags, chosen, train, [&] {
    if (chosen.init.empty() || chosen.data.empty())
      throw std::invalid_argument(
          "give --init FOLDER and --data FILE; docs/libtorch-examples.md shows how to make them");
  });
}
