// What comes before and after training, and is the same on every transport.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "autograd/device.hpp"
#include "mlp/network.hpp"
#include "mlp/settings.hpp"

namespace mlp {

/// The CPU, with BLAS held to this rank's threads. Call it before connecting, which no rank leaves before all have.
std::unique_ptr<autograd::device> open_cpu(const lockstep::job& job, const settings& chosen);

/// Gives these layers their random weights.
void draw_weights(network& model, range layers, std::uint64_t seed);

/// A parameter's value or gradient, in PyTorch's shape.
lockstep::tensor_view view_of(const network& model, std::size_t parameter, autograd::tensor& tensor);

/// The weights that a rank keeps, whole or in part, under their parameters' names.
std::vector<lockstep::named_view> weights_of(network& model, range layers);

/// The name of the first of these fp32 tensors of the device that holds NaN or infinity, or nothing. Waits for it.
std::string first_not_finite(autograd::device& where, const std::vector<lockstep::named_view>& weights);

/// For a whole model: rank 0 reads --init, or writes --save, if that was given.
void load_network(const lockstep::job& job, const settings& chosen, network& model);
void save_network(const lockstep::job& job, const settings& chosen, network& model);

/// With other widths than the default, throws if --init has a layer beyond the model's last, which a load would pass
/// over.
void require_no_further_layer(const settings& chosen);

}  // namespace mlp
