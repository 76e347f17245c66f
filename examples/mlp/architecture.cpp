#include "mlp/architecture.hpp"

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/seed.hpp"
#include "mlp/dataset.hpp"

namespace mlp {
namespace {

bool is_bias(std::size_t parameter) { return parameter % 2 == 1; }

/// Fills each stage up to `limit`, but leaves a layer for each later one. If the limit is too low, layers are left
/// over.
std::vector<range> fill_stages(const std::vector<std::uint64_t>& work, std::size_t count, std::uint64_t limit) {
  std::vector<range> stages;
  for (std::size_t end = 0; stages.size() < count;) {
    const std::size_t begin = end;
    const std::size_t latest = work.size() - (count - 1 - stages.size());
    for (std::uint64_t sum = 0; end < latest && sum + work[end] <= limit; ++end) sum += work[end];
    stages.push_back({begin, end});
  }
  return stages;
}

}  // namespace

architecture::architecture(const std::vector<std::uint64_t>& hidden) : widths_{pixels} {
  widths_.insert(widths_.end(), hidden.begin(), hidden.end());
  widths_.push_back(classes);
}

std::string architecture::name(std::size_t parameter) {
  return layer_name(parameter / 2) + (is_bias(parameter) ? ".bias" : ".weight");
}

autograd::extent architecture::extent(std::size_t parameter) const {
  const std::size_t in = widths_[parameter / 2];
  const std::size_t out = widths_[parameter / 2 + 1];
  return is_bias(parameter) ? autograd::extent{1, out} : autograd::extent{out, in};
}

std::vector<std::size_t> architecture::shape(std::size_t parameter) const {
  const autograd::extent size = extent(parameter);
  if (is_bias(parameter)) return {size.columns};
  return {size.rows, size.columns};
}

std::vector<float> architecture::draw(std::size_t parameter, range elements, std::uint64_t seed) const {
  const double bound = 1 / std::sqrt(static_cast<double>(widths_[parameter / 2]));
  std::vector<float> values(elements.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double unit =
        static_cast<double>(lockstep::derive_seed(seed, parameter, elements.begin + i) >> 11U) * 0x1p-53;
    values[i] = static_cast<float>((2 * unit - 1) * bound);
  }
  return values;
}

std::vector<range> architecture::stages(std::size_t count) const {
  // A layer has three products of one size, but the first needs no gradient for its input.
  std::vector<std::uint64_t> work;
  std::uint64_t enough = 0;
  for (std::size_t layer = 0; layer < layers(); ++layer) {
    enough += work.emplace_back(extent(2 * layer).size() * (layer == 0 ? 2 : 3));
  }
  for (std::uint64_t too_low = 0; too_low + 1 < enough;) {
    const std::uint64_t limit = too_low + (enough - too_low) / 2;
    (fill_stages(work, count, limit).back().end == layers() ? enough : too_low) = limit;
  }
  return fill_stages(work, count, enough);
}

}  // namespace mlp
