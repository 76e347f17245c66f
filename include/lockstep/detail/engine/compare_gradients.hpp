// Lets users prove their own integration: do N ranks compute the gradient that one would?
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "lockstep/data_parallel.hpp"
#include "lockstep/detail/device/host/reduce.hpp"

namespace lockstep {

struct gradient_comparison {
  /// The largest, over the parameters, of |N-rank gradient - one-rank gradient| / |one-rank gradient|.
  /// Rounding in fp32 gives about 1e-6. It is 1e300 where either is not finite, or only the one-rank gradient is 0.
  double relative_error = 0;
  /// The parameter with that error.
  std::string parameter;
  /// |N-rank gradient| / |one-rank gradient| there. Near the world size or its reciprocal, a sum was taken for a mean.
  double norm_ratio = 1;
};

/// Call it right after a step. `whole_batch()` must leave in the gradients the mean over the whole
/// global batch, computed on this rank alone and without `ready`; they are zero when it starts. The
/// step's result is put back afterwards. Local: it blocks, copies the gradients to the host, and with
/// `shard_optimizer` looks at this rank's shards.
template <class Transport, class WholeBatch>
gradient_comparison compare_with_one_rank(data_parallel<Transport>& replica, WholeBatch&& whole_batch) {
  auto& state = detail::state_of(replica);
  auto& link = detail::channel_of(state.world);
  auto& device = link.device();
  const detail::bound_model& model = state.bound->model();
  state.bound->reducer().require_idle("compare_with_one_rank");
  if (!state.has_result)
    link.refuse("`compare_with_one_rank` works on a step's result; call it after `synchronize` or `finish`");

  const auto copy_gradients = [&] {
    std::vector<std::vector<std::byte>> copies(model.size());
    for (std::size_t index = 0; index < model.size(); ++index) {
      const detail::slice gradient = model.gradient(index);
      if (gradient.data == nullptr) continue;
      copies[index].resize(gradient.bytes());
      device.enqueue(state.step_stream, [&] { device.load(copies[index].data(), gradient.data, gradient.bytes()); });
    }
    return copies;
  };
  const auto write_gradients = [&](const std::vector<std::vector<std::byte>>& copies) {
    for (std::size_t index = 0; index < model.size(); ++index) {
      const detail::slice gradient = model.gradient(index);
      if (gradient.data == nullptr) continue;
      auto pinned = device.allocate_host(gradient.bytes());
      detail::convert_elements({{copies[index].empty() ? nullptr : const_cast<std::byte*>(copies[index].data()),
                                 gradient.count, gradient.type},
                                {pinned.data(), gradient.count, gradient.type}});
      device.enqueue(state.step_stream, [&] { device.copy(gradient.data, pinned.data(), gradient.bytes()); });
      device.wait();
    }
  };
  auto distributed = copy_gradients();
  write_gradients(std::vector<std::vector<std::byte>>(model.size()));
  whole_batch();
  auto alone = copy_gradients();
  write_gradients(distributed);

  struct squares {
    double distributed = 0;
    double alone = 0;
    double difference = 0;
  };
  std::vector<squares> sums(model.size());
  for (const shard& own : replica.shards()) {
    const std::size_t index = own.parameter.index();
    const auto part_of = [&](std::vector<std::byte>& copy) {
      const detail::slice whole{copy.data(), own.size, model.trained()[index].type};
      return copy.empty() ? detail::slice{nullptr, own.size, whole.type} : whole.part(own.offset, own.size);
    };
    if (!state.was_used(state.latest_step, index)) distributed[index].clear();
    std::vector<double> difference(own.size);
    const detail::slice wide{difference.data(), own.size, dtype::f64};
    detail::convert_elements({part_of(distributed[index]), wide});
    sums[index].distributed += detail::sum_of_squares(detail::only(wide));
    detail::convert_elements({part_of(alone[index]), wide, -1, true});
    sums[index].difference += detail::sum_of_squares(detail::only(wide));
    sums[index].alone += detail::sum_of_squares(detail::only(part_of(alone[index])));
  }

  gradient_comparison worst;
  for (std::size_t index = 0; index < model.size(); ++index) {
    const squares& of = sums[index];
    if (detail::is_finite(of.difference) && of.difference == 0) continue;
    const bool comparable = detail::is_finite(of.difference) && of.alone != 0;
    const double relative = comparable ? std::sqrt(of.difference / of.alone) : 1e300;
    if (relative > worst.relative_error)
      worst = {relative, model.entry(index).name, comparable ? std::sqrt(of.distributed / of.alone) : 0};
  }
  return worst;
}

}  // namespace lockstep
