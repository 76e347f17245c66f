// Compares a step's gradients with those that one rank computes alone.
#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "lockstep/detail/device/host/reduce.hpp"
#include "lockstep/detail/engine/trainer.hpp"
#include "lockstep/detail/engine/working_alone.hpp"

namespace lockstep::detail {

/// The host's copy of each gradient, which is empty for one that is absent.
using gradient_copies = std::vector<std::vector<std::byte>>;

/// Of `scale` times `distributed`, in these shards.
LOCKSTEP_DETAIL_COLD inline gradient_comparison compare_copies(const bound_model& model,
                                                               const std::vector<shard>& shards,
                                                               gradient_copies& distributed, gradient_copies& alone,
                                                               double scale) {
  struct squares {
    double distributed = 0;
    double alone = 0;
    double difference = 0;
  };
  std::vector<squares> sums(model.size());
  for (const shard& own : shards) {
    const std::size_t index = own.parameter.index();
    const auto part_of = [&](std::vector<std::byte>& copy) {
      const slice whole{copy.data(), own.size, model.trained()[index].type};
      return copy.empty() ? slice{nullptr, own.size, whole.type} : whole.part(own.offset, own.size);
    };
    std::vector<double> difference(own.size);
    const slice wide{difference.data(), own.size, dtype::f64};
    convert_elements({part_of(distributed[index]), wide, scale});
    sums[index].distributed += sum_of_squares(only(wide));
    convert_elements({part_of(alone[index]), wide, -1, true});
    sums[index].difference += sum_of_squares(only(wide));
    sums[index].alone += sum_of_squares(only(part_of(alone[index])));
  }

  gradient_comparison worst;
  for (std::size_t index = 0; index < model.size(); ++index) {
    const squares& of = sums[index];
    if (is_finite(of.difference) && of.difference == 0) continue;
    const bool comparable = is_finite(of.difference) && of.alone != 0;
    const double relative = comparable ? std::sqrt(of.difference / of.alone) : 1e300;
    if (relative > worst.relative_error)
      worst = {relative, model.entry(index).name, comparable ? std::sqrt(of.distributed / of.alone) : 0};
  }
  return worst;
}

template <class Device>
gradient_comparison compare_gradients(trainer<Device>& replica, const std::function<void()>& whole_batch) {
  Device& device = replica.comm().device();
  const bound_model& model = replica.bound().model();
  replica.require_result("compare_with_one_rank");
  const auto stream = replica.current().stream;

  const auto copy_gradients = [&] {
    gradient_copies copies(model.size());
    for (std::size_t index = 0; index < model.size(); ++index) {
      const slice gradient = model.gradient(index);
      if (gradient.data == nullptr) continue;
      copies[index].resize(gradient.bytes());
      device.enqueue(stream, [&] { device.load(copies[index].data(), gradient.data, gradient.bytes()); });
    }
    return copies;
  };
  const auto write_gradients = [&](const gradient_copies& copies) {
    for (std::size_t index = 0; index < model.size(); ++index) {
      const slice gradient = model.gradient(index);
      if (gradient.data == nullptr) continue;
      auto pinned = device.allocate_host(gradient.bytes());
      convert_elements({{copies[index].empty() ? nullptr : const_cast<std::byte*>(copies[index].data()), gradient.count,
                         gradient.type},
                        {pinned.data(), gradient.count, gradient.type}});
      device.enqueue(stream, [&] { device.copy(gradient.data, pinned.data(), gradient.bytes()); });
      device.wait();
    }
  };
  auto distributed = copy_gradients();
  write_gradients(gradient_copies(model.size()));
  try {
    const working_alone::scope alone(replica.comm());
    whole_batch();
  } catch (...) {
    write_gradients(distributed);
    throw;
  }
  auto alone = copy_gradients();
  write_gradients(distributed);
  for (std::size_t index = 0; index < model.size(); ++index) {
    if (!replica.was_used(replica.current().finished, index)) distributed[index].clear();
  }

  gradient_comparison as_is = compare_copies(model, replica.bound().shards(), distributed, alone, 1);
  const double clipped_by = replica.bound().totals().read(stream).clipped_by;
  if (clipped_by == 1) return as_is;
  // `whole_batch` need not clip as the step did, but it may.
  const gradient_comparison unclipped =
      compare_copies(model, replica.bound().shards(), distributed, alone, 1 / clipped_by);
  return unclipped.relative_error < as_is.relative_error ? unclipped : as_is;
}

}  // namespace lockstep::detail
