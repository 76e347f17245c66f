// What rank 0 serves: fc1 with its optimizer, as a remote object.
#pragma once

#include <memory>
#include <vector>

#include "common/autograd_remote.hpp"
#include "lockstep/remote.hpp"
#include "parameter_server/model_part.hpp"

namespace parameter_server {

namespace remote = lockstep::remote;

inline constexpr lockstep::global_rank server_rank(0);

/// A `remote::optimizer` steps it: that writes the mean gradient where `trained` says, and then calls `update`.
class first_layer : public remote::trainable {
 public:
  first_layer(autograd::device& where, model_part& fc1) : device_(where), fc1_(fc1) {}

  trainer::recorded_tensor forward(const remote::pass& pass, const autograd::tensor& input, bool needs_gradient) {
    return trainer::record_call(device_, pass, input, needs_gradient, [&](autograd::tape& tape, autograd::variable x) {
      return tape.linear(x, tape.use(*fc1_.parameters()[0]), tape.use(*fc1_.parameters()[1]));
    });
  }

  lockstep::parameters trained() override {
    lockstep::parameters list;
    for (autograd::parameter* each : fc1_.parameters()) list.add(each->name, each->value, each->gradient);
    return list;
  }

  void update(const std::vector<lockstep::slot>& /*used*/) override { fc1_.update(); }  // every pass uses both

 private:
  autograd::device& device_;
  model_part& fc1_;
};

// Caller and callee share these declarations.
inline const remote::function<remote::handle<first_layer>()> find_fc1{"find fc1"};
inline const trainer::differentiable_method<first_layer> forward_fc1{"forward fc1"};

/// It borrows its arguments.
inline remote::registry server_functions(autograd::device& where, model_part& fc1) {
  remote::registry functions;
  // Each `share` makes another remote object, and the trainers must all step the same.
  functions.add(find_fc1, [&where, &fc1, shared = remote::handle<first_layer>()](remote::context& call) mutable {
    if (!shared) shared = call.service().share(std::make_shared<first_layer>(where, fc1));
    return shared;
  });
  functions.add(forward_fc1, &first_layer::forward);
  return functions;
}

}  // namespace parameter_server
