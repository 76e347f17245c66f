#include "mlp/settings.hpp"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace mlp {
namespace {

constexpr std::uint64_t most = std::uint64_t{1} << 20U;

void refuse_if(bool is_wrong, const std::string& why) {
  if (is_wrong) throw std::invalid_argument(why);
}

}  // namespace

void settings::add_hidden_to(trainer::command_line& flags) {
  flags.wholes("--hidden", hidden, 1, most, "The widths of the hidden layers");
}

void settings::add_to(trainer::command_line& flags) {
  step.add_to(flags);
  flags.may_differ("--accumulate");
  flags.flag("--reproducible", reproducible, "Give the same bits on any number of ranks up to 8");
  add_hidden_to(flags);
  flags.flag("--shard-weights", shard_weights,
             "Keep only a share of the weights, gradients and optimizer state on each rank");
  flags.whole(
      "--shard-group", shard_group, 1, most,
      "Shard the weights over this many consecutive ranks, and replicate across the groups (default: all ranks)");
  flags.whole("--pipeline-stages", pipeline_stages, 1, 1024,
              "Cut the layers into this many stages, each on ranks of its own");
  flags.whole("--micro-batches", micro_batches, 1, most, "Micro-batches in a pipeline's share of a step");
}

void settings::settle(const trainer::command_line& flags) {
  if (step.precision != "fp32")
    precision = step.precision == "bf16" ? autograd::precision::bf16 : autograd::precision::fp16;

  const bool is_pipeline = pipeline_stages != 0;
  refuse_if(shard_weights && is_pipeline, "--shard-weights and --pipeline-stages each divide the model; choose one");
  refuse_if(shard_group != 0 && !shard_weights, "--shard-group needs --shard-weights");
  refuse_if(flags.given("--micro-batches") && !is_pipeline,
            "--micro-batches needs --pipeline-stages; without a pipeline, use --accumulate");
  refuse_if(shard_weights && (step.wire == "fp16" || step.wire == "int8"),
            "--shard-weights moves gradients as fp32 or bf16; leave out --wire " + step.wire);
  refuse_if(pipeline_stages > hidden.size() + 1, "--pipeline-stages " + std::to_string(pipeline_stages) +
                                                     " is more than the model's " + std::to_string(hidden.size() + 1) +
                                                     " layers; use fewer stages, or add layers with --hidden");
  shared.ranks_per_share = std::max<std::uint64_t>(pipeline_stages, 1);
  shared.ranks_multiple = std::max(shard_group, shared.ranks_per_share);

  if (!reproducible) return;
  refuse_if(shard_weights || is_pipeline, std::string("--reproducible needs the whole model on each rank; leave out ") +
                                              (shard_weights ? "--shard-weights" : "--pipeline-stages"));
  refuse_if(!step.wire.empty() && step.wire != "fp32",
            "--reproducible moves its sums in full precision; leave out --wire");
  refuse_if(flags.given("--accumulate"),
            "--reproducible cuts each batch into 8 micro-batches itself; leave out --accumulate");
  shared.ranks_divide = reproducible_leaves;
}

void settings::require_fit(int ranks, bool can_survive) const {
  const std::uint64_t divisor = shard_weights ? shard_group : pipeline_stages;
  if (divisor == 0 || static_cast<std::uint64_t>(ranks) % divisor == 0) return;
  throw lockstep::error(lockstep::error_kind::usage,
                        (shard_weights ? "--shard-group " : "--pipeline-stages ") + std::to_string(divisor) +
                            " does not divide the number of ranks, " + std::to_string(ranks) +
                            "; start a multiple of " + std::to_string(divisor) +
                            (can_survive ? ", and give --max-restarts so that a lost rank is replaced" : ""));
}

}  // namespace mlp
