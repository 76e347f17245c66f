#include "mlp/setup.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/autograd_traits.hpp"
#include "common/epochs.hpp"
#include "lockstep/checkpoint/safetensors.hpp"

namespace mlp {
namespace {

/// All weights in host memory, under their names.
struct host_weights {
  explicit host_weights(network& model) {
    for (std::size_t index = 0; index < 2 * model.layers(); ++index) {
      const autograd::parameter& each = model.parameter(index);
      values.emplace_back(*cpu, each.value.shape(), each.value.to_host());
      views.emplace_back(each.name, view_of(model, index, values.back()));
    }
  }

  std::unique_ptr<autograd::device> cpu = autograd::make_host_device();
  std::vector<autograd::tensor> values;
  std::vector<lockstep::named_view> views;
};

}  // namespace

std::unique_ptr<autograd::device> open_cpu(const lockstep::job& job, const settings& chosen) {
  // BLAS has one pool of threads for a process, and the bits of its products depend on the pool's size.
  const bool shares_process = chosen.shared.threads && job.size() > 1;
  autograd::set_blas_threads(shares_process || chosen.reproducible ? 1 : job.threads());
  if (const std::string advice = autograd::host_products_advice(); !advice.empty()) {
    trainer::say(job, chosen.shared, advice);
  }
  return autograd::make_host_device();
}

void draw_weights(network& model, range layers, std::uint64_t seed) {
  const range drawn = architecture::parameters_of(layers);
  for (std::size_t index = drawn.begin; index < drawn.end; ++index) {
    const autograd::extent size = model.layout().extent(index);
    model.parameter(index).value = {model.device(), size, model.layout().draw(index, {0, size.size()}, seed)};
  }
}

lockstep::tensor_view view_of(const network& model, std::size_t parameter, autograd::tensor& tensor) {
  const lockstep::tensor_view view = lockstep::tensor_traits<autograd::tensor>::view(tensor);
  const std::vector<std::size_t> shape = model.layout().shape(parameter);
  return shape.size() == 1 ? view : view.with_shape(shape);  // a weight is a matrix even if it has one row
}

std::vector<lockstep::named_view> weights_of(network& model, range layers) {
  std::vector<lockstep::named_view> views;
  const range kept = architecture::parameters_of(layers);
  for (std::size_t index = kept.begin; index < kept.end; ++index) {
    views.emplace_back(model.parameter(index).name, view_of(model, index, model.parameter(index).value));
  }
  return views;
}

std::string first_not_finite(autograd::device& where, const std::vector<lockstep::named_view>& weights) {
  constexpr std::size_t piece = std::size_t{1} << 18U;
  std::vector<float> values;
  for (const lockstep::named_view& each : weights) {
    for (std::size_t offset = 0; offset < each.view.size(); offset += piece) {
      values.resize(std::min(piece, each.view.size() - offset));
      where.download(values.data(), each.view.subview(offset, values.size()).data(), values.size() * sizeof(float));
      if (!std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); }))
        return each.name;
    }
  }
  return {};
}

void require_no_further_layer(const settings& chosen) {
  if (chosen.shared.init.empty() || chosen.hidden == settings().hidden) return;
  const std::string further = architecture::name(2 * (chosen.hidden.size() + 1));
  for (const lockstep::stored_tensor& each : lockstep::list_safetensors(chosen.shared.init).tensors) {
    if (each.name != further) continue;
    throw std::runtime_error("--init " + chosen.shared.init + " has \"" + further +
                             "\", and this model has no such layer; give --hidden the file's widths");
  }
}

void load_network(const lockstep::job& job, const settings& chosen, network& model) {
  if (job.rank() != 0 || chosen.shared.init.empty()) return;
  const host_weights weights(model);
  trainer::load_weights(chosen.shared, weights.views);
  for (std::size_t index = 0; index < weights.values.size(); ++index) {
    model.parameter(index).value.assign(weights.values[index].to_host());
  }
}

void save_network(const lockstep::job& job, const settings& chosen, network& model) {
  if (job.rank() != 0 || chosen.shared.save.empty()) return;
  trainer::save_weights(job, chosen.shared, host_weights(model).views);
}

}  // namespace mlp
