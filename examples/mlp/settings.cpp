#include "mlp/settings.hpp"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace mlp {
namespace {

void refuse_if(bool is_wrong, const std::string& why) {
  if (is_wrong) throw std::invalid_argument(why);
}

}  // namespace

void settings::add_to(trainer::command_line& flags) {
  constexpr std::uint64_t most = std::uint64_t{1} << 20U;
  step.add_to(flags);
  flags.may_differ("--accumulate");
  flags.flag("--reproducible", reproducible, "Give the same bits on any number of ranks up to 8");
  flags.wholes("--hidden", hidden, 1, most, "The widths of the hidden layers");
}

void settings::settle(const trainer::command_line& flags) {
  if (step.precision != "fp32")
    precision = step.precision == "bf16" ? autograd::precision::bf16 : autograd::precision::fp16;

  if (!reproducible) return;
  refuse_if(!step.wire.empty() && step.wire != "fp32",
            "--reproducible moves its sums in full precision; leave out --wire");
  refuse_if(flags.given("--accumulate"),
            "--reproducible cuts each batch into 8 micro-batches itself; leave out --accumulate");
  shared.ranks_divide = reproducible_leaves;
}

}  // namespace mlp
