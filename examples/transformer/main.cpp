// Trains a language model over bytes with libtorch, on documents of unequal length.
#include <ATen/Parallel.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <chrono>
#include <cmath>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/connect.hpp"
#include "common/epochs.hpp"
#include "common/launch.hpp"
#include "common/progress.hpp"
#include "lockstep/adapters/libtorch.hpp"
#include "lockstep/data/length_samplers.hpp"
#include "lockstep/data/pad_collate.hpp"
#include "lockstep/lockstep.hpp"
#include "transformer/corpus.hpp"
#include "transformer/model.hpp"

namespace transformer {
namespace {

struct settings : trainer::options {
  std::uint64_t context = 256;
  std::uint64_t heads = 4;
  std::uint64_t layers = 2;
};

struct scored_batch {
  torch::Tensor summed_loss;  // undefined on a rank without documents
  std::uint64_t tokens = 0;
};

template <class Batch>
scored_batch score(language_model& model, const std::vector<std::string>& documents, const Batch& batch,
                   lockstep::mean_metric& loss) {
  if (batch.empty()) return {};
  std::vector<std::vector<std::int64_t>> rows;
  for (const std::uint64_t index : batch) {
    rows.emplace_back();
    for (const char byte : documents[index]) rows.back().push_back(static_cast<unsigned char>(byte));
  }
  const auto padded = lockstep::pad_collate<std::int64_t>{padding_target}(rows);
  const torch::Tensor targets = torch::tensor(padded.values).view({-1, static_cast<std::int64_t>(padded.width)});
  const torch::Tensor sum = model.summed_loss(targets);
  loss.add(sum.item<double>(), padded.tokens);
  return {sum, padded.tokens};
}

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const settings& chosen, const language_model& model) {
  std::vector<torch::Tensor> weights;
  for (const auto& item : model.named_parameters()) {
    if (item.key() != "head") weights.push_back(item.value());  // the embedding would be stepped twice
  }
  if (chosen.optimizer == "sgd") return std::make_unique<torch::optim::SGD>(weights, chosen.learning_rate);
  return std::make_unique<torch::optim::Adam>(weights, chosen.learning_rate);
}

void train(lockstep::job& job, const settings& chosen) {
  const auto world = trainer::connect_cpus(job);
  trainer::require_same_flags(world, chosen);
  const corpus text = read_corpus(chosen.data, chosen.context);
  world.require_same("the text of --data", digest_of(text));
  at::set_num_threads(job.threads());
  torch::manual_seed(chosen.seed);
  language_model model(static_cast<std::int64_t>(chosen.context), static_cast<std::int64_t>(chosen.heads) * head_width,
                       static_cast<int>(chosen.layers));
  lockstep::libtorch::distributed_module distributed(world, model);
  const auto optimizer = make_optimizer(chosen, model);

  const lockstep::length_grouped_sampler training(world, lengths_of(text.train), chosen.batch_size,
                                                  {chosen.seed, !chosen.no_shuffle});
  const lockstep::length_grouped_sampler validation(world, lengths_of(text.valid), chosen.batch_size);
  trainer::progress progress(job, chosen);
  std::uint64_t steps = 0;
  for (std::uint64_t epoch = 0; epoch < chosen.epochs && steps < chosen.max_steps; ++epoch) {
    const auto start = std::chrono::steady_clock::now();
    lockstep::mean_metric train_loss;
    std::uint64_t documents = 0;
    for (const auto& batch : training.epoch(epoch)) {
      optimizer->zero_grad();
      const scored_batch scored = score(model, text.train, batch, train_loss);
      // Weighted by tokens: a mean of the ranks' means would favour the rank with the shorter documents.
      distributed.backward(scored.summed_loss, lockstep::sum_over(scored.tokens));
      optimizer->step();
      progress.advance(epoch + 1, documents += batch.global_size(), text.train.size());
      if (++steps == chosen.max_steps) break;
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

    const torch::NoGradGuard no_grad;
    lockstep::mean_metric valid_loss;
    for (const auto& batch : validation.epoch(0)) score(model, text.valid, batch, valid_loss);
    valid_loss = valid_loss.merged(world);
    if (!std::isfinite(valid_loss.mean())) throw trainer::diverged("the validation loss is not finite");
    progress.print({{"epoch", epoch + 1},
                    {"steps", steps},
                    {"world_size", static_cast<std::uint64_t>(world.size())},
                    {"seconds", seconds.count()},
                    {"train_loss", train_loss.result(world)},
                    {"valid_loss", valid_loss.mean()},
                    {"valid_samples", text.valid.size()},
                    {"valid_tokens", static_cast<std::uint64_t>(valid_loss.count())},
                    {"perplexity", std::exp(valid_loss.mean())}});
  }
}

}  // namespace
}  // namespace transformer

int main(int argc, char** argv) {
  transformer::settings chosen;
  chosen.data = "/usr/share/common-licenses/GPL-3";
  chosen.device = "cpu";
  chosen.survives = false;
  chosen.batch_size = 16;
  chosen.learning_rate = 3e-3;
  trainer::command_line flags("transformer", "Trains a small language model on a text file, on the CPU.", chosen);
  flags.whole("--context", chosen.context, 1, 65536, "Documents are cut to this many bytes");
  flags.whole("--heads", chosen.heads, 1, 256, "Attention heads, each 16 wide");
  flags.whole("--layers", chosen.layers, 1, 256, "Transformer blocks");

  trainer::backends built;
  built.host = [&](lockstep::job& job) {
    transformer::train(job, chosen);
    return 0;
  };
  return trainer::launch(argc, argv, flags, chosen, built, [&] {
    for (const std::string flag : {"--init", "--save", "--checkpoint"}) {
      if (flags.given(flag)) throw std::invalid_argument(flag + ": this trainer neither reads nor writes weights");
    }
    if (chosen.device != "cpu") throw std::invalid_argument("--device: this trainer runs on the CPU only");
  });
}
