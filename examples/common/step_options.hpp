// The flags of a dense step, for the trainers of networks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/options.hpp"
#include "lockstep/dtype.hpp"

namespace trainer {

struct step_options {
  std::uint64_t micro_batches = 1;
  std::string precision = "fp32";
  std::string wire;
  double clip_norm = 0;  ///< 0: no clipping.
  bool shard_optimizer = false;

  /// Only --accumulate and --clip-norm.
  void add_basics_to(command_line& flags) {
    flags.whole("--accumulate", micro_batches, 1, no_limit, "Micro-batches in each rank's share of a step");
    flags.real("--clip-norm", clip_norm, false, "Scale the gradient down to this global norm");
  }

  void add_to(command_line& flags) {
    add_basics_to(flags);
    flags.text("--precision", precision, "Of activations, products' operands and gradients", {"fp32", "bf16", "fp16"});
    flags.text("--wire", wire,
               "How gradients travel between hosts or GPUs (default: bf16 with that precision, else fp32)",
               {"fp32", "bf16", "fp16", "int8"});
    flags.flag("--shard-optimizer", shard_optimizer, "Keep each element's optimizer state on one rank only");
  }

  std::optional<lockstep::dtype> wire_type() const {
    for (const auto type : {lockstep::dtype::f32, lockstep::dtype::bf16, lockstep::dtype::f16, lockstep::dtype::i8}) {
      if (wire == name_of(type)) return type;
    }
    // Not so fp16: without their loss scale, gradients would underflow.
    return precision == "bf16" ? std::optional(lockstep::dtype::bf16) : std::nullopt;
  }
};

/// By then the loss scale has fallen as far as helps, so it is the activations that overflow.
inline constexpr std::uint64_t most_skipped_steps = 40;

/// Asking about SIGTERM waits for the GPU, which then idles until the next step is queued.
inline constexpr std::uint64_t gpu_stop_interval = 64;

}  // namespace trainer
