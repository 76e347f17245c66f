// What the other ranks do: they share each batch, call the server for fc1, and train the rest in data parallel.
#pragma once

#include <algorithm>
#include <cstddef>

#include "parameter_server/server.hpp"

namespace parameter_server {

template <class Transport>
class worker {
 public:
  /// Every rank of `workers` must make one. It borrows its arguments.
  worker(const remote::service& service, const lockstep::communicator<Transport>& workers, mlp::network& model,
         model_part& rest, const trainer::step_options& chosen)
      : service_(service),
        model_(model),
        rest_(rest),
        options_(chosen),
        fc1_(service.call(server_rank, find_fc1)),
        fc1_optimizer_(service, workers, {fc1_}),
        replica_(workers, mlp::list_parameters(workers, model, {1, model.layers()})),
        activations_(model.device()) {}

  /// Returns whether the gradients were finite. If not, no weight has changed on any rank.
  bool step(const mlp::batch& samples) {
    // The server keeps the sum of this pass's gradients apart from the other workers', until the step.
    const remote::pass pass(service_);
    const std::size_t parts = std::min<std::size_t>(samples.size(), options_.micro_batches);
    for (std::size_t part = 0; part < parts; ++part) {
      for (autograd::parameter* each : rest_.parameters()) each->accumulates = part != 0;
      forward(pass, mlp::select(selected_, samples, mlp::share_of(samples).part(part, parts)));
      mlp::network::backward(activations_, 1.0F);
    }

    // One weight serves both parts of the model. A worker without samples steps too, with a weight of 0.
    const lockstep::weight weight = lockstep::sum_over(samples.size());
    replica_.synchronize(weight);
    const remote::step_outcome outcome = fc1_optimizer_.step(pass, weight, {options_.clip_norm, replica_.norm()});
    if (!outcome.finite) return false;
    if (outcome.clip_factor < 1) scale_gradients(static_cast<float>(outcome.clip_factor));
    rest_.update();
    return true;
  }

  void test(mlp::range samples) {
    // A pass that is dropped frees what the server kept for its backward.
    for (std::size_t chunk = 0; chunk < mlp::test_chunks(samples); ++chunk)
      forward(remote::pass(service_), mlp::select_test(selected_, samples, chunk));
  }

 private:
  void forward(const remote::pass& pass, const mlp::selection& chosen) {
    model_.forward(activations_, chosen, [&](autograd::tape& tape, autograd::variable images) {
      return trainer::call_on_tape(tape, pass, fc1_, forward_fc1, images);
    });
  }

  void scale_gradients(float factor) {
    for (const autograd::parameter* each : rest_.parameters()) {
      float* const values = each->gradient.data();
      for (std::size_t i = 0, size = each->gradient.size(); i < size; ++i) values[i] *= factor;
    }
  }

  const remote::service& service_;
  mlp::network& model_;
  model_part& rest_;
  const trainer::step_options& options_;
  remote::handle<first_layer> fc1_;
  remote::optimizer fc1_optimizer_;
  lockstep::data_parallel<Transport> replica_;
  mlp::activations activations_;
  mlp::selection selected_;
};

}  // namespace parameter_server
