// Fine-tunes a Hugging Face GPT-2 with libtorch, and writes a folder that transformers opens.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/libtorch.hpp"
#include "gpt2/files.hpp"
#include "gpt2/model.hpp"
#include "lockstep/adapters/libtorch/sharded.hpp"

namespace gpt2 {
namespace {

constexpr std::int64_t usual_context = 128;
const std::map<std::string, std::string> weights_metadata{{"format", "pt"}};

struct settings : trainer::torch_options {
  std::uint64_t context = 0;  ///< 0: the usual one, or the model's if that is shorter.
  bool shard_weights = false;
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
  // Sharded weights need every rank in every forward pass, also one without blocks.
  for (std::int64_t first = 0; first < blocks.size(0); first += at_once * world.size()) {
    const auto [begin, end] = trainer::share_of(world, first, std::min(first + at_once * world.size(), blocks.size(0)));
    const torch::Tensor mean = model.loss(blocks.slice(0, begin, end).to(torch::kLong));
    if (begin != end) loss.add(mean.item<double>() * static_cast<double>(end - begin), end - begin);
  }
  loss = loss.merged(world);
  return {{"valid_loss", loss.mean()},
          {"valid_samples", static_cast<std::uint64_t>(loss.count())},
          {"perplexity", std::exp(loss.mean())}};
}

/// The text, and the model's settings.
struct task {
  config sizes;
  torch::Tensor blocks;
  std::uint32_t digest = 0;
};

/// Returns false if SIGTERM stopped it.
template <class World, class Parallel>
bool fit(const World& world, language_model& model, Parallel& parallel, const task& given, const settings& chosen) {
  const torch::Tensor& blocks = given.blocks;
  const std::int64_t trained = blocks.size(0) - blocks.size(0) / 10;
  return trainer::torch_training(world, blocks.device(), model, parallel, chosen)
      .run(
          static_cast<std::uint64_t>(trained), given.digest,
          [&](const torch::Tensor& indices) { return model.loss(blocks.index_select(0, indices).to(torch::kLong)); },
          [&] { return validate(world, model, blocks.slice(0, trained), chosen); });
}

template <class World>
bool train_replicated(const World& world, const task& given, const settings& chosen) {
  language_model model(given.sizes);
  if (world.rank() == 0) read_weights(chosen.init, lockstep::libtorch::state_dict(model));
  model.to(given.blocks.device());
  lockstep::libtorch::distributed_module distributed(world, model, trainer::replica_options(chosen.step));
  if (!fit(world, model, distributed, given, chosen)) return false;
  if (world.rank() != 0 || chosen.save.empty()) return true;
  model.to(torch::kCPU);
  lockstep::save_safetensors(start_folder(chosen.save), lockstep::libtorch::state_dict(model), weights_metadata);
  return true;
}

lockstep::sharding_options sharding_of(const trainer::step_options& step) {
  lockstep::sharding_options options;
  // Under autocast alone, the graph would keep a cast of every weight.
  if (step.precision != "fp32")
    options.compute_type = step.precision == "bf16" ? lockstep::dtype::bf16 : lockstep::dtype::f16;
  options.wire_type = step.wire_type().value_or(lockstep::dtype::f32);
  return options;
}

template <class World>
bool train_sharded(const World& world, const task& given, const settings& chosen) {
  trainer::return_large_tensors();
  lockstep::libtorch::fully_sharded_module sharded(world, sharding_of(chosen.step));
  unit_hooks units;
  units.add = [&](const torch::nn::Module& unit) { sharded.add_unit(unit); };
  units.run = [&](const torch::nn::Module& unit, const auto& forward) { return sharded.run(unit, forward); };
  language_model model(given.sizes, units);
  sharded.shard(model);
  lockstep::libtorch::load_renamed(world, chosen.init, sharded, stored_names(chosen.init));
  for (const auto& shard : sharded.named_parameters()) {
    if (!shard.value().isfinite().all().template item<bool>())
      throw std::runtime_error("--init " + chosen.init + ": its \"" + shard.key() + "\" holds NaN or infinity");
  }
  if (!fit(world, model, sharded, given, chosen)) return false;
  if (chosen.save.empty()) return true;
  lockstep::save_safetensors(world, world.rank() == 0 ? start_folder(chosen.save) : "", sharded, weights_metadata);
  return true;
}

template <class World>
int train(const World& world, torch::Device device, const settings& chosen) {
  const config sizes = read_config(chosen.init);
  world.require_same("the config.json of --init", sizes.json);
  const std::vector<std::int32_t> tokens = read_tokens(chosen.data, sizes.vocabulary);
  world.require_same("the tokens of --data", tokens);
  const task given{sizes, cut_blocks(tokens, chosen, sizes).to(device),
                   trainer::digest_of(tokens, trainer::digest_of(sizes.json))};
  if (!(chosen.shard_weights ? train_sharded(world, given, chosen) : train_replicated(world, given, chosen)))
    return trainer::stopped_status;
  if (world.rank() == 0 && !chosen.save.empty()) finish_folder(chosen.save, sizes, chosen.init);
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
  flags.flag("--shard-weights", chosen.shard_weights,
             "Keep each weight, gradient and optimizer state on one rank only");
  const auto train = [&](const auto& world, torch::Device device) { return gpt2::train(world, device, chosen); };
  return trainer::launch_on_libtorch(argc, argv, flags, chosen, train, [&] {
    if (chosen.init.empty() || chosen.data.empty())
      throw std::invalid_argument(
          "give --init FOLDER and --data FILE; docs/libtorch-examples.md shows how to make them");
    if (chosen.shard_weights && (chosen.step.wire == "fp16" || chosen.step.wire == "int8"))
      throw std::invalid_argument("with --shard-weights, --wire is fp32 or bf16");
  });
}
