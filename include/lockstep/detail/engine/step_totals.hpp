// A step's few numbers: weights, scales, the overflow flag, and which parameters anyone used. They
// live on the device, and small programs update them there, so that a step never waits for a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "lockstep/detail/device/step_numbers.hpp"
#include "lockstep/detail/engine/step.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

struct add_weight_program {
  totals_memory at;
  weight_data added;
  std::size_t leaf;
  bool is_first;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    if (is_first) {
      at.numbers->own_weight = 0;
      for (std::size_t i = 0; i <= at.leaves; ++i) at.shares[i] = 0;
    }
    at.numbers->own_weight += added.read();
    at.numbers->own_scale = at.numbers->own_weight == 0 ? 0 : 1 / at.numbers->own_weight;
    at.numbers->fold_scale = added.to_sum() / added.loss_scale;
    // The host cannot refuse a weight that only a GPU reads, so a negative one makes the step overflow.
    if (added.read() < 0) at.shares[1 + leaf] = bit_cast<double>(std::uint64_t{0x7ff8} << 48U);
    if (added.read() < 0 || !is_finite(added.read())) at.numbers->had_bad_weight = 1;
    at.shares[1 + leaf] += added.read();
    if (added.has_data) at.shares[0] = 1;
    at.shares[1 + at.leaves] = at.numbers->had_sigterm;
  }
};

struct derive_scale_program {
  totals_memory at;
  reduced_from source;
  weight_data last;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    step_numbers& n = *at.numbers;
    n.ranks_with_data = at.shares[0];
    n.total_weight = 0;
    for (std::size_t leaf = 0; leaf < at.leaves; ++leaf) n.total_weight += at.shares[1 + leaf];
    n.ranks_stopping = at.shares[1 + at.leaves];
    n.was_non_finite = n.non_finite;
    n.non_finite = 0;
    n.was_dropped = 0;
    n.clipped_by = 1;
    const double divisor = last.divisor(n.total_weight);
    if (n.total_weight == 0) {
      n.scale = 0;
    } else if (source == reduced_from::gradients) {
      n.scale = n.fold_scale / divisor;
    } else if (source == reduced_from::sums) {
      n.scale = n.own_weight / divisor;
    } else {
      n.scale = 1 / divisor;
    }
  }
};

/// All that a group of one has to do in a step that uses every parameter.
struct step_alone_program {
  add_weight_program add;
  derive_scale_program derive;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    if (derive.source != reduced_from::leaf_tree) add();
    derive();
    const std::uint8_t has_samples = add.at.numbers->own_weight != 0 ? 1 : 0;
    for (std::size_t i = 0; i < add.at.parameters; ++i) add.at.used[i] = has_samples;
  }
};

/// Ranks take the greatest of 0, 1 for an overflow, and this.
inline constexpr std::uint8_t dropped_step = 2;

struct offer_usage_program {
  totals_memory at;
  bool drops;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    // A rank without samples used nothing, whatever its buffers hold.
    if (at.numbers->own_weight == 0) {
      for (std::size_t i = 0; i < at.parameters; ++i) at.used[i] = 0;
    }
    at.used[at.parameters] = drops ? dropped_step : static_cast<std::uint8_t>(at.numbers->non_finite);
  }
};

struct take_overflow_program {
  totals_memory at;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    at.numbers->non_finite = at.used[at.parameters] != 0 ? 1 : 0;
    at.numbers->was_dropped = at.used[at.parameters] == dropped_step ? 1 : 0;
  }
};

/// All but `pass_on_sigterm`, `read` and `was_used` run inside a task.
template <class Device>
class step_totals {
 public:
  /// With `replicas`, the step spans this group and the groups of that one's members.
  step_totals(device_comm<Device>& comm, std::size_t parameters, std::size_t leaves,
              device_comm<Device>* replicas = nullptr)
      : comm_(comm),
        replicas_(replicas),
        binding_(comm.number_binding()),
        used_offset_(sizeof(step_numbers) + (2 + leaves) * sizeof(double)),
        copy_(used_offset_ + 2 * parameters + 1),
        memory_(comm.device().allocate(copy_.size())) {
    auto* const start = static_cast<std::uint8_t*>(memory_.data());
    at_ = {reinterpret_cast<step_numbers*>(start), reinterpret_cast<double*>(start + sizeof(step_numbers)),
           start + used_offset_, leaves, parameters};
    comm.device().enqueue(comm.stream(), [&] { comm.device().fill(start, 0, copy_.size()); });
  }

  /// Addresses on the device.
  step_numbers* numbers() const noexcept { return at_.numbers; }
  const totals_memory& memory() const noexcept { return at_; }
  const std::uint8_t* used_flag(std::size_t parameter) const noexcept { return at_.used + parameter; }

  void add_weight(const weight_data& added, bool is_first, std::size_t leaf) {
    comm_.device().run(add_weight_program{at_, added, leaf, is_first});
  }

  /// Outside a task, before a step's last weight is added. The step's first collective then carries the news.
  void pass_on_sigterm(typename Device::stream_type stream) {
    if (!comm_.group().job().sigterm_received() || has_passed_sigterm_ || comm_.device().capturing(stream)) return;
    comm_.device().enqueue(stream, [&] { comm_.device().fill(&at_.numbers->had_sigterm, 1, 1); });
    has_passed_sigterm_ = true;
  }

  /// Adds the last weight first, unless it is a leaf's.
  void share_weights(call_site site, reduced_from source, const weight_data& last) {
    const add_weight_program add{at_, last, 0, source == reduced_from::gradients};
    const derive_scale_program derive{at_, source, last};
    if (comm_.size() == 1) return comm_.device().run(step_alone_program{add, derive});
    if (source != reduced_from::leaf_tree) comm_.device().run(add);
    comm_.make(weights_call(site, last), [&](const call& made) { comm_.transport().all_reduce(made, shares()); });
    comm_.device().run(derive);
  }

  /// For sums that were reduced as they came, and have yet to be divided by the total weight.
  void share_weights_of_sums(call_site site, const weight_data& last) {
    const call_context context{purpose::step_totals, site, weights_tag(last)};
    comm_.all_reduce(context, shares(), reduce_op::sum);
    if (replicas_ != nullptr) replicas_->all_reduce_within(comm_, context, shares(), reduce_op::sum);
    comm_.device().run(derive_scale_program{at_, reduced_from::leaf_tree, last});
    comm_.device().fill(at_.used, 1, at_.parameters);  // `share_usage` counts on this in a group of one.
  }

  /// `used_here` has a 1 or a 0 for each parameter. Shards overflow alone, so the flag travels too.
  /// Ranks whose gradients differ in `order` have added unlike elements, and this call fails.
  void share_usage(call_site site, const std::vector<std::uint8_t>& used_here, bool drops, axis_order order) {
    auto& device = comm_.device();
    if (!store_usage(used_here)) {
      if (comm_.size() == 1 && replicas_ == nullptr && !drops) return;
      device.fill(at_.used, 1, at_.parameters);
    }
    device.run(offer_usage_program{at_, drops});
    comm_.make(usage_call(site, order), [&](const call& made) { comm_.transport().all_reduce(made, usage()); });
    if (replicas_ != nullptr)
      replicas_->all_reduce_within(comm_, {purpose::step_finish, site}, usage(), reduce_op::max);
    device.run(take_overflow_program{at_});
  }

  /// Puts `used_here` on the device, unless this rank used every parameter. Returns whether it did so.
  bool store_usage(const std::vector<std::uint8_t>& used_here) {
    const auto first = static_cast<std::size_t>(std::find(used_here.begin(), used_here.end(), 0) - used_here.begin());
    if (first == used_here.size()) return false;
    const auto end = static_cast<std::size_t>(used_here.rend() - std::find(used_here.rbegin(), used_here.rend(), 0));
    comm_.device().fill(at_.used, 1, at_.parameters);
    comm_.device().store(at_.used + first, used_here.data() + first, end - first);
    return true;
  }

  call weights_call(call_site site, const weight_data& last) const noexcept {
    const call_context context{purpose::step_begin, site, weights_tag(last)};
    return comm_.group().call_of(context, operation::all_reduce, shares(), reduce_op::sum);
  }

  call usage_call(call_site site, axis_order order) const noexcept {
    return comm_.group().call_of({purpose::step_finish, site, 0, order}, operation::all_reduce, usage(),
                                 reduce_op::max);
  }

  /// The device's numbers have changed, or are about to.
  void forget() noexcept { is_current_ = false; }

  /// Waits for the device, once for each change.
  step_numbers read(typename Device::stream_type stream) {
    if (!is_current_) {
      auto& device = comm_.device();
      if (device.capturing(stream)) {
        comm_.refuse(
            "reading a step's result waits for the GPU, so a graph cannot capture it; read it after the replay");
      }
      device.enqueue(stream, [&] { device.load(copy_.data(), memory_.data(), copy_.size()); });
      is_current_ = true;
      const auto now = load_unaligned<step_numbers>(copy_.data());
      if (now.had_bad_weight != 0 || now.was_out_of_range != 0) explain_spoilt_step(now);
    }
    return load_unaligned<step_numbers>(copy_.data());
  }

  bool was_used(std::size_t parameter, typename Device::stream_type stream) {
    read(stream);
    return copy_[used_offset_ + parameter] != 0;
  }

 private:
  std::uint64_t weights_tag(const weight_data& last) const noexcept {
    return binding_ | (last.keeps_sum ? keeps_sum_tag : 0);
  }
  slice shares() const noexcept { return {at_.shares, 2 + at_.leaves, dtype::f64}; }
  slice usage() const noexcept { return {at_.used, at_.parameters + 1, dtype::u8}; }

  LOCKSTEP_DETAIL_COLD void explain_spoilt_step(const step_numbers& now) {
    if (std::exchange(has_warned_, true)) return;
    comm_.warn(
        now.had_bad_weight != 0
            ? "a weight that it passed on the GPU was negative or not finite, so that step's gradients were NaN on "
              "every rank; pass a count of 0 or more"
            : "the total weight of a step was too extreme for a GPU, so that step's gradients, or the next "
              "one's, were NaN; keep every total between 1e-31 and 1e28, and give 0 for an empty batch");
  }

  device_comm<Device>& comm_;
  device_comm<Device>* replicas_;
  std::uint64_t binding_;  // so that ranks which step two models in different orders are a mismatch
  std::size_t used_offset_;
  std::vector<std::uint8_t> copy_;
  typename Device::memory memory_;
  totals_memory at_{};
  bool is_current_ = false;
  bool has_warned_ = false;
  bool has_passed_sigterm_ = false;
};

}  // namespace lockstep::detail
