#include "mlp/setup.hpp"

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "common/autograd_traits.hpp"
#include "common/epochs.hpp"

namespace mlp {
namespace {

/// The weights in host memory, under their names.
struct host_weights {
  explicit host_weights(network& model) {
    for (std::size_t index = 0; index < values.size(); ++index) {
      autograd::parameter& each = model.parameters()[index];
      values[index] = {*cpu, each.value.shape(), each.value.to_host()};
      views.emplace_back(each.name, values[index]);
    }
  }

  std::unique_ptr<autograd::device> cpu = autograd::make_host_device();
  std::array<autograd::tensor, network::parameter_count> values;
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

network make_network(const lockstep::job& job, const settings& chosen, const dataset& data, autograd::device& where) {
  network model(where, data, chosen.precision, chosen.shared.seed);
  if (job.rank() == 0 && !chosen.shared.init.empty()) {
    const host_weights weights(model);
    trainer::load_weights(chosen.shared, weights.views);
    for (std::size_t index = 0; index < weights.values.size(); ++index) {
      model.parameters()[index].value.assign(weights.values[index].to_host());
    }
  }
  return model;
}

void require_finite(network& model) { trainer::require_finite(host_weights(model).views); }

void save_network(const lockstep::job& job, const settings& chosen, network& model) {
  trainer::save_weights(job, chosen.shared, host_weights(model).views);
}

}  // namespace mlp
