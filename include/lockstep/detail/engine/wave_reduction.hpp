// Reduces a replicated step's buckets on a GPU, with the step's totals riding along: one launch of the transport for
// each wave, and for each bucket one kernel before it and one after.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "lockstep/detail/device/step_rider.hpp"
#include "lockstep/detail/engine/bucket_reduction.hpp"
#include "lockstep/detail/engine/wave_plan.hpp"

namespace lockstep::detail {

struct offer_first_weight_program {
  step_rider rider;
  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const { rider.at.numbers->total_weight = rider.own_weight(); }
};

struct choose_first_unit_program {
  step_rider rider;
  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const { rider.choose_unit(rider.at.numbers->total_weight); }
};

/// The first wave runs on the queue, since the others need the total that it brings. They run on the side stream, from
/// two wire buffers in turn, while the queue unpacks the wave before and packs the wave after.
///
/// The group's log gets the same calls as on any transport, so that ranks compare them and errors name them alike.
template <class Device>
class wave_reduction final : public bucket_reduction, public totals_carrier {
 public:
  using stream_type = typename Device::stream_type;

  /// Collective, and blocks. Borrows all of these. The plan has a bucket.
  LOCKSTEP_DETAIL_COLD wave_reduction(device_comm<Device>& comm, const bound_model& model, const bucket_plan& plan,
                                      step_totals<Device>& totals, std::optional<dtype> wire_type, call_site site)
      : comm_(comm),
        device_(comm.device()),
        totals_(totals),
        plan_(plan),
        routes_(wave_planner<Device>(comm, model, plan).agree(wire_type, site)),
        cargoes_(plan.size()) {
    std::size_t runs = 2;
    std::array<std::size_t, 2> largest{};
    for (std::size_t index = 0, waves = 0, packed = 0; index < plan.size(); ++index) {
      cargoes_[index].gradients.reserve(plan[index].pieces.size());
      runs += std::max<std::size_t>(routes_[index].pooled_runs.size(), 1);
      if (routes_[index].home == bucket_home::packed) packed += wire_bytes(index);
      largest[waves % 2] = std::max(largest[waves % 2], packed);
      if (!routes_[index].ends_wave) continue;
      ++waves;
      packed = 0;
    }
    wires_ = {device_.allocate(largest[0]), device_.allocate(largest[1])};
    runs_.reserve(runs);
    if (!holds_totals(0) || !holds_totals(last_bucket()))
      apart_ = device_.allocate((weight_floats + parameters()) * sizeof(float));
  }

  totals_carrier* carrier() noexcept override { return this; }
  bool uses_exchange() const noexcept override { return false; }
  bool is_anchored(std::size_t bucket_index) const noexcept override {
    return routes_[bucket_index].home == bucket_home::pooled;
  }

  std::size_t memory_bytes() const noexcept override {
    std::size_t bytes = wires_[0].size() + wires_[1].size() + apart_.size();
    for (const auto& each : outgrown_) bytes += each.size();
    return bytes;
  }

  void begin(reduced_from source, const weight_data& last, bool overlaps, call_site site) override {
    rider_ = {totals_.memory(), last};
    rider_.follows_sums = source == reduced_from::sums;
    site_ = site;
    waves_ = 0;
    filling_ = 0;
    in_flight_ = {};
    if (rider_.follows_sums) {
      totals_.add_weight(last, false, 0);
    } else if (overlaps && last.on_device != nullptr) {
      // The first bucket comes later, and the program may then be counting the next batch there.
      rider_.last.on_device = &totals_.numbers()->kept_weight;
      device_.copy(&totals_.numbers()->kept_weight, last.on_device, size_of(last.device_type));
    }
  }

  void note_usage(const std::vector<std::uint8_t>& used_here, bool drops, axis_order order) override {
    rider_.drops = drops;
    rider_.skips_some = totals_.store_usage(used_here);
    order_ = order;
  }

  void reduce(const call_context& /*context*/, std::size_t bucket_index, slice_list gradients) override {
    cargoes_[bucket_index].gradients.assign(gradients.begin(), gradients.end());
    if (routes_[bucket_index].ends_wave) send({std::exchange(filling_, bucket_index + 1), bucket_index + 1});
  }

 private:
  static constexpr std::size_t weight_floats = sizeof(riding_weights) / sizeof(float);

  struct wave {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  /// A bucket in the step under way.
  struct cargo {
    std::vector<slice> gradients;
    slice flat;  ///< Null if it is reduced where it lies.
    step_rider rider;
  };

  std::size_t last_bucket() const noexcept { return plan_.size() - 1; }
  std::size_t parameters() const noexcept { return totals_.memory().parameters; }

  std::size_t riding_floats(std::size_t index) const noexcept {
    return (index == 0 ? weight_floats : 0) + (index == last_bucket() ? parameters() : 0);
  }

  /// Whether a bucket's totals follow it in its wire buffer. If not, they are a further sum of the same launch.
  bool holds_totals(std::size_t index) const noexcept {
    return riding_floats(index) != 0 && routes_[index].home == bucket_home::packed && routes_[index].wire == dtype::f32;
  }

  std::size_t wire_count(std::size_t index) const noexcept {
    return plan_[index].count + (holds_totals(index) ? riding_floats(index) : 0);
  }
  std::size_t wire_bytes(std::size_t index) const noexcept {
    return round_up<std::size_t>(wire_count(index) * size_of(routes_[index].wire), 256);
  }

  bool lies_in_place(std::size_t index) const {
    const std::vector<slice>& gradients = cargoes_[index].gradients;
    if (is_anchored(index)) return true;
    return !holds_totals(index) && routes_[index].wire == plan_[index].type &&
           is_reducible_in_place(comm_.transport(), gradients);
  }

  /// It grows if this rank has to pack buckets that lay in one run at set-up. A graph may still use the old one.
  std::byte* wire_buffer(std::size_t bytes) {
    typename Device::memory& buffer = wires_[waves_ % 2];
    if (buffer.size() < bytes)
      outgrown_.push_back(std::exchange(buffer, device_.allocate(std::max(bytes, 2 * buffer.size()))));
    return static_cast<std::byte*>(buffer.data());
  }

  /// Gives each bucket its place and its rider, and lists what is to be summed.
  void lay_out(wave next) {
    std::size_t packed = 0;
    for (std::size_t index = next.begin; index < next.end; ++index) {
      cargoes_[index].flat = {nullptr, lies_in_place(index) ? 0 : plan_[index].count, routes_[index].wire};
      if (cargoes_[index].flat.count != 0) packed += wire_bytes(index);
    }
    std::byte* free = wire_buffer(packed);
    runs_.clear();
    slice apart;
    for (std::size_t index = next.begin; index < next.end; ++index) {
      cargo& each = cargoes_[index];
      if (each.flat.count != 0) {
        each.flat.data = std::exchange(free, free + wire_bytes(index));
        runs_.push_back({each.flat.data, wire_count(index), each.flat.type});
      } else if (is_anchored(index)) {
        runs_.insert(runs_.end(), routes_[index].pooled_runs.begin(), routes_[index].pooled_runs.end());
      } else {
        runs_.push_back({each.gradients[0].data, plan_[index].count, plan_[index].type});
      }
      each.rider = rider_;
      if (riding_floats(index) == 0) continue;
      void* start =
          holds_totals(index) ? each.flat.at(each.flat.count) : slice{apart_.data(), 0, dtype::f32}.at(apart.count);
      if (!holds_totals(index)) apart = {apart_.data(), apart.count + riding_floats(index), dtype::f32};
      if (index == 0) each.rider.weights = static_cast<riding_weights*>(start);
      if (index == last_bucket()) each.rider.usage = static_cast<float*>(start) + (index == 0 ? weight_floats : 0);
    }
    if (apart.count != 0) runs_.push_back(apart);
  }

  void send(wave next) {
    const bool is_first = next.begin == 0;
    const bool is_last = next.end == plan_.size();
    if (is_first) open_step();
    lay_out(next);
    step_numbers* const numbers = totals_.numbers();
    const double* const scale = is_first ? &numbers->early_scale : &numbers->scale;
    for (std::size_t index = next.begin; index < next.end; ++index) {
      const cargo& each = cargoes_[index];
      each.flat.data != nullptr ? device_.pack(each.gradients, each.flat, scale, pack_mode::assign, each.rider)
                                : device_.scale(each.gradients, scale, nullptr, each.rider);
    }
    const bool overlaps = !is_first && !(is_last && in_flight_.end == 0);
    launch(next, overlaps ? device_.fork_side_stream() : device_.queue());
    ++waves_;
    unpack(std::exchange(in_flight_, next));
    if (!is_first && !is_last) return;
    device_.join_side_stream();
    unpack(std::exchange(in_flight_, {}));
    if (is_last) comm_.log_only(totals_.usage_call(site_, order_));
  }

  /// The first step sums the weights beforehand, to choose their unit. A graph would do that at every replay.
  void open_step() {
    const call weights = totals_.weights_call(site_, rider_.last);
    if (has_unit_ || device_.capturing(device_.queue())) return comm_.log_only(weights);
    device_.run(offer_first_weight_program{rider_});
    comm_.make(weights, [&](const call& made) {
      comm_.transport().all_reduce(made, {&totals_.numbers()->total_weight, 1, dtype::f64});
    });
    device_.run(choose_first_unit_program{rider_});
    has_unit_ = true;
  }

  void launch(wave next, stream_type stream) {
    const auto call_of = [&](std::size_t index) {
      return comm_.group().call_of({purpose::bucket, site_, index}, operation::all_reduce,
                                   {nullptr, plan_[index].count, routes_[index].wire});
    };
    for (std::size_t index = next.begin; index + 1 < next.end; ++index) comm_.log_only(call_of(index));
    comm_.all_reduce_together(call_of(next.end - 1), runs_, stream);
  }

  void unpack(wave done) {
    step_numbers* const numbers = totals_.numbers();
    const double* const scale = done.begin == 0 ? &numbers->correction : nullptr;
    for (std::size_t index = done.begin; index < done.end; ++index) {
      cargo& each = cargoes_[index];
      each.rider.arrives = true;
      each.flat.data != nullptr ? device_.unpack(each.flat, each.gradients, {scale, &numbers->non_finite}, each.rider)
                                : device_.scale(each.gradients, scale, &numbers->non_finite, each.rider);
    }
  }

  device_comm<Device>& comm_;
  Device& device_;
  step_totals<Device>& totals_;
  const bucket_plan& plan_;
  std::vector<bucket_route> routes_;
  std::array<typename Device::memory, 2> wires_;
  std::vector<typename Device::memory> outgrown_;
  typename Device::memory apart_;  // for totals that no wire buffer holds
  bool has_unit_ = false;

  // The step under way.
  step_rider rider_;
  call_site site_;
  axis_order order_ = any_order;
  std::vector<cargo> cargoes_;
  std::vector<slice> runs_;
  std::size_t waves_ = 0;
  std::size_t filling_ = 0;
  wave in_flight_;
};

}  // namespace lockstep::detail
