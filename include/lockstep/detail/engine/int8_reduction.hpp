// Gradients on an 8-bit wire. Sums are in fp32, and only what leaves a host is rounded: each host's term on its way to
// the owner, and the owner's result on its way back. Whoever rounds adds what that lost to the next step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "lockstep/detail/engine/bucket_reduction.hpp"
#include "lockstep/detail/engine/int8_route.hpp"
#include "lockstep/detail/engine/load_count.hpp"

namespace lockstep::detail {

/// Collective, and blocks. What lies on either side of a wire: the group's hosts, or on a single host its GPUs.
/// Nothing if the ranks share the memory that they compute in.
template <class Device>
LOCKSTEP_DETAIL_COLD std::optional<host_map> find_wire(device_comm<Device>& comm, call_site site) {
  Device& device = comm.device();
  std::vector<std::uint64_t> hosts(static_cast<std::size_t>(comm.size()), comm.group().job().membership().host());
  const typename Device::memory memory = device.allocate(hosts.size() * sizeof hosts[0]);
  const slice all{memory.data(), hosts.size(), dtype::u64};
  std::vector<std::size_t> offsets;
  device.enqueue(comm.stream(), [&] {
    void* const own = all.at(static_cast<std::size_t>(comm.rank()));
    device.store(own, hosts.data(), sizeof hosts[0]);
    comm.all_gather({purpose::set_up, site}, own, all, strided(1, comm.size(), hosts.size(), offsets));
    device.load(hosts.data(), all.data, all.bytes());
  });
  if (std::count(hosts.begin(), hosts.end(), hosts[0]) == comm.size()) {
    if (Device::kind == memory_kind::host) return std::nullopt;
    std::iota(hosts.begin(), hosts.end(), 0);
  }
  return host_map(hosts, comm.rank());
}

template <class Device>
class int8_reduction final : public bucket_reduction {
 public:
  /// With `shards`, each rank gets only its own, and a result is not rounded again.
  LOCKSTEP_DETAIL_COLD int8_reduction(device_comm<Device>& comm, bucket_exchange<Device>& exchange,
                                      const bucket_plan& plan, const host_map& hosts, const shard_map* shards,
                                      step_numbers* numbers)
      : comm_(comm),
        device_(comm.device()),
        exchange_(exchange),
        numbers_(numbers),
        scatters_(shards != nullptr),
        neighbours_(hosts.local().size() - 1),
        other_hosts_(hosts.hosts() - 1),
        any_has_neighbours_(hosts.hosts() < static_cast<std::size_t>(comm.size())),
        loads_(comm.group().job()) {
    routes_.reserve(plan.size());
    error_offsets_.push_back(0);
    for (const bucket& each : plan) {
      const bool is_exact = each.type == dtype::f64;
      if (is_exact) exchange.prepare(each.count, each.type);
      if (scatters_) exchange.prepare(each.count, each.value_type);  // for `gather_weights`
      uses_exchange_ = uses_exchange_ || is_exact || scatters_;

      const int8_route& route =
          routes_.emplace_back(is_exact ? bucket{} : each, hosts, comm.rank(), comm.size(), shards);
      const std::size_t rounded = route.relayed.blocks + (scatters_ ? 0 : route.owned.blocks);
      error_offsets_.push_back(error_offsets_.back() + rounded * int8_block::length);
      slices_.reserve(each.pieces.size() + static_cast<std::size_t>(comm.size()));
    }
    handed_ = allocate_for(&int8_route::floats_handed, sizeof(float));
    taken_ = allocate_for(&int8_route::floats_taken, sizeof(float));
    sent_ = allocate_for(&int8_route::bytes_sent, 1);
    received_ = allocate_for(&int8_route::bytes_received, 1);
    gathered_ = allocate_for(&int8_route::bytes_gathered, 1);
    errors_ = allocate_zeros(error_offsets_.back() * sizeof(float));
  }

  void reduce(const call_context& context, std::size_t index, slice_list gradients) override {
    if (gradients[0].type == dtype::f64) return reduce_exactly(context, gradients);
    const int8_route& route = routes_[index];
    if (any_has_neighbours_) exchange_within_hosts(context, route, gradients);

    int8_terms terms{&numbers_->scale, static_cast<const float*>(taken_.data()), neighbours_,
                     route.relayed.count + route.owned.count};
    carried_error error{static_cast<float*>(errors_.data()) + error_offsets_[index], &numbers_->was_non_finite};
    device_.quantise(parts_of(route.relayed, gradients), terms, error, static_cast<int8_block*>(sent_.data()));
    all_to_all(context, dtype::u8, sent_, route.bytes_sent, received_, route.bytes_received);

    if (neighbours_ != 0) terms.plain += route.relayed.count;
    terms.coded = static_cast<const int8_block*>(received_.data());
    terms.coded_terms = other_hosts_;
    terms.coded_stride = route.owned.blocks;
    if (scatters_) return device_.dequantise(terms, parts_of(route.owned, gradients), &numbers_->non_finite);

    const partition owners(route.bytes_gathered);
    const slice whole{gathered_.data(), owners.total(), dtype::u8};
    auto* const own = static_cast<int8_block*>(owners.part_of(whole, comm_.rank()).data);
    error.values += route.relayed.blocks * int8_block::length;
    device_.quantise(parts_of(route.owned, gradients), terms, error, own);
    comm_.all_gather(context, own, whole, owners);

    int8_terms result;
    result.coded = static_cast<const int8_block*>(whole.data);
    result.coded_terms = 1;
    device_.dequantise(result, gradients, &numbers_->non_finite);
  }

  bool carries_stale_state() const noexcept override { return loads_.has_grown(); }
  void drop_carried_state() override {
    loads_.catch_up();
    device_.fill(errors_.data(), 0, errors_.size());
  }

  bool scatters() const noexcept override { return scatters_; }
  bool uses_exchange() const noexcept override { return uses_exchange_; }
  std::size_t memory_bytes() const noexcept override {
    return handed_.size() + taken_.size() + sent_.size() + received_.size() + gathered_.size() + errors_.size();
  }

 private:
  using memory = typename Device::memory;
  using offsets = std::vector<std::size_t>;

  LOCKSTEP_DETAIL_COLD memory allocate_zeros(std::size_t bytes) {
    memory made = device_.allocate(std::max<std::size_t>(bytes, 1));
    device_.enqueue(comm_.stream(), [&] { device_.fill(made.data(), 0, made.size()); });
    return made;
  }

  /// The buckets take turns in it.
  LOCKSTEP_DETAIL_COLD memory allocate_for(offsets int8_route::* parts, std::size_t element_bytes) {
    std::size_t most = 0;
    for (const int8_route& route : routes_) most = std::max(most, (route.*parts).back());
    return allocate_zeros(most * element_bytes);
  }

  slice_list parts_of(const bucket& parts, slice_list gradients) {
    slices_of(parts, gradients, slices_);
    return slices_;
  }

  void all_to_all(const call_context& context, dtype type, const memory& out, const offsets& sent, const memory& in,
                  const offsets& received) {
    comm_.all_to_all(context, {out.data(), sent.back(), type}, partition(sent), {in.data(), received.back(), type},
                     partition(received));
  }

  void exchange_within_hosts(const call_context& context, const int8_route& route, slice_list gradients) {
    device_.pack(parts_of(route.handed, gradients), {handed_.data(), route.handed.count, dtype::f32}, &numbers_->scale,
                 pack_mode::assign);
    all_to_all(context, dtype::f32, handed_, route.floats_handed, taken_, route.floats_taken);
  }

  void reduce_exactly(const call_context& context, slice_list gradients) {
    const double* const scale = &numbers_->scale;
    if (scatters_) return exchange_.reduce_shard(context, gradients, dtype::f64, scale, &numbers_->non_finite);
    exchange_.all_reduce(context, gradients, dtype::f64, scale, &numbers_->non_finite);
  }

  device_comm<Device>& comm_;
  Device& device_;
  bucket_exchange<Device>& exchange_;
  step_numbers* numbers_;
  bool scatters_;
  std::size_t neighbours_;  // the other ranks of this host
  std::size_t other_hosts_;
  bool any_has_neighbours_;
  bool uses_exchange_ = false;
  load_count loads_;
  std::vector<int8_route> routes_;
  offsets error_offsets_;  // of each bucket: for what this rank relays, then for what it owns
  memory handed_;
  memory taken_;
  memory sent_;
  memory received_;
  memory gathered_;
  memory errors_;
  std::vector<slice> slices_;
};

}  // namespace lockstep::detail
