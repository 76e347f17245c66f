// What comes before and after training, and is the same on every transport.
#pragma once

#include <memory>

#include "autograd/device.hpp"
#include "mlp/network.hpp"
#include "mlp/settings.hpp"

namespace mlp {

/// The CPU, with BLAS held to this rank's threads. Call it before connecting, which no rank leaves before all have.
std::unique_ptr<autograd::device> open_cpu(const lockstep::job& job, const settings& chosen);

/// With the weights of --init on rank 0.
network make_network(const lockstep::job& job, const settings& chosen, const dataset& data, autograd::device& where);

/// Throws `trainer::diverged` if a weight is NaN or infinite. Waits for the device.
void require_finite(network& model);

/// Rank 0 writes the weights to --save.
void save_network(const lockstep::job& job, const settings& chosen, network& model);

}  // namespace mlp
