// Decides how a GPU's buckets travel: which need no packing, and which are launched together, as one wave. NCCL tunes a
// launch as a whole, so ranks must group their buckets alike, whether or not they overlap them with backward.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/engine/bound_model.hpp"
#include "lockstep/detail/engine/bucket_exchange.hpp"

namespace lockstep::detail {

/// Where a bucket is reduced, going by where all ranks had it at set-up.
enum class bucket_home : std::uint8_t {
  packed,
  one_run,  ///< Each in a run of its own memory. A rank may move it, and then packs it.
  pooled,   ///< At the same places in the allocator's memory, where it must stay.
};

struct bucket_route {
  dtype wire = dtype::f32;
  bucket_home home = bucket_home::packed;
  bool ends_wave = true;
  std::vector<slice> pooled_runs;
};

/// Joins buckets into waves, by setting `ends_wave`.
///
/// A launch costs about as much as moving 2 MiB, so buckets are joined up to that size. Those that need no packing are
/// joined further, but a wave is then no larger than all that comes before it, nor than all that comes after: so the
/// links are busy while it fills, and little is left to do when backward ends.
LOCKSTEP_DETAIL_COLD inline void join_into_waves(const bucket_plan& plan, std::vector<bucket_route>& routes) {
  constexpr std::size_t small_wave = std::size_t{2} << 20U;
  constexpr std::size_t largest_wave = std::size_t{256} << 20U;
  const auto bytes_of = [&](std::size_t index) { return plan[index].count * size_of(plan[index].type); };
  std::size_t total = 0;
  for (std::size_t index = 0; index < plan.size(); ++index) total += bytes_of(index);
  std::size_t before = 0;
  std::size_t wave = 0;
  bool lies_in_place = true;
  for (std::size_t index = 0; index + 1 < plan.size(); ++index) {
    wave += bytes_of(index);
    lies_in_place = lies_in_place && routes[index].home != bucket_home::packed;
    const std::size_t joined = wave + bytes_of(index + 1);
    const bool joins_in_place = lies_in_place && routes[index + 1].home != bucket_home::packed &&
                                joined <= std::min({before, total - before - joined, largest_wave});
    routes[index].ends_wave = joined > small_wave && !joins_in_place;
    if (!routes[index].ends_wave) continue;
    before += std::exchange(wave, 0);
    lies_in_place = true;
  }
}

template <class Device>
class wave_planner {
 public:
  wave_planner(device_comm<Device>& comm, const bound_model& model, const bucket_plan& plan)
      : comm_(comm), transport_(*comm.transport().grouped()), model_(model), plan_(plan), gradients_(model.size()) {
    for (std::size_t index = 0; index < model.size(); ++index) gradients_[index] = model.gradient(index);
  }

  /// Collective, and blocks. Registers the pooled buckets' memory.
  LOCKSTEP_DETAIL_COLD std::vector<bucket_route> agree(std::optional<dtype> wire_type, call_site site) {
    std::vector<bucket_route> routes = choose_wires(wire_type);
    wire_writer own;
    for (std::size_t index = 0; index < plan_.size(); ++index) own.put(describe_home(index, routes[index]));
    const std::string agreed =
        comm_.group().decide(operation::exchange, {purpose::set_up, site}, own.bytes(),
                             [&](const std::vector<std::string>& all) { return common_homes(all); });
    wire_reader homes(agreed);
    for (bucket_route& route : routes) settle(homes.get<std::uint64_t>(), route);
    make_room_for_totals(routes);
    join_into_waves(plan_, routes);
    return routes;
  }

 private:
  // A bucket's home as ranks compare it. Any greater number is a hash of its places in the pool.
  static constexpr std::uint64_t scattered = 0;
  static constexpr std::uint64_t one_run = 1;
  static constexpr std::uint64_t partly_pooled = 2;

  /// On the first member. A bucket whose home differs between members is scattered.
  LOCKSTEP_DETAIL_COLD std::string common_homes(const std::vector<std::string>& all) {
    wire_writer homes;
    bool has_warned = false;
    for (std::size_t index = 0; index < plan_.size(); ++index) {
      const auto home_at = [&](std::size_t member) {
        return load_unaligned<std::uint64_t>(&all[member][index * sizeof(std::uint64_t)]);
      };
      std::size_t odd = 1;
      while (odd < all.size() && home_at(odd) == home_at(0)) ++odd;
      const bool differs = odd < all.size();
      homes.put(differs ? scattered : home_at(0));
      const bool is_wasted =
          differs ? std::max(home_at(0), home_at(odd)) >= partly_pooled : home_at(0) == partly_pooled;
      if (is_wasted && !std::exchange(has_warned, true)) warn_of_packing(index, differs ? odd : 0);
    }
    return homes.bytes();
  }

  /// The first wave is scaled before the total weight is known, which fp16 lacks the range for. It is also scaled
  /// twice, which would cost bf16 gradients a bit of their few.
  std::vector<bucket_route> choose_wires(std::optional<dtype> wire_type) const {
    std::vector<bucket_route> routes(plan_.size());
    join_into_waves(plan_, routes);  // The first wave does not depend on where its buckets lie.
    bool is_early = true;
    for (std::size_t index = 0; index < plan_.size(); ++index) {
      const dtype wire = wire_type_for(plan_[index].type, wire_type, Device::kind);
      routes[index].wire = is_early && (wire == dtype::f16 || is_half(plan_[index].type)) ? dtype::f32 : wire;
      is_early = is_early && !routes[index].ends_wave;
    }
    return routes;
  }

  /// A model that needs wire buffers anyway packs its first and last buckets, so that the totals can follow them there.
  static void make_room_for_totals(std::vector<bucket_route>& routes) {
    const auto is_packed = [](const bucket_route& each) { return each.home == bucket_home::packed; };
    if (std::none_of(routes.begin(), routes.end(), is_packed)) return;
    for (bucket_route* const end : {&routes.front(), &routes.back()}) {
      if (end->home == bucket_home::one_run && end->wire == dtype::f32) end->home = bucket_home::packed;
    }
  }

  std::uint64_t describe_home(std::size_t index, bucket_route& route) {
    slices_of(plan_[index], gradients_, pieces_);
    const bool travels_as_it_is = route.wire == plan_[index].type;
    if (std::none_of(pieces_.begin(), pieces_.end(),
                     [&](const slice& each) { return transport_.is_pooled(each.data); }))
      return travels_as_it_is && is_reducible_in_place(comm_.transport(), pieces_) ? one_run : scattered;
    return travels_as_it_is ? find_pooled_runs(route.pooled_runs) : scattered;
  }

  /// A run covers the padding between neighbours.
  std::uint64_t find_pooled_runs(std::vector<slice>& runs) const {
    struct placed_piece {
      pooled_place place;
      slice data;
      bool operator<(const placed_piece& other) const noexcept {
        return std::pair(place.slab, place.offset) < std::pair(other.place.slab, other.place.offset);
      }
    };
    std::vector<placed_piece> placed;
    std::uint64_t hash = 0;
    for (const slice& each : pieces_) {
      const std::optional<pooled_place> place = transport_.place_in_pool(each);
      if (!place) return partly_pooled;
      placed.push_back({*place, each});
      hash = fold(fold(fold(hash, place->slab), place->offset), place->padding);
    }
    sort_for_set_up(placed);
    for (std::size_t i = 0; i < placed.size(); ++i) {
      const auto& [place, data] = placed[i];
      if (i != 0 && place.slab == placed[i - 1].place.slab &&
          place.offset == placed[i - 1].place.offset + placed[i - 1].data.bytes() + placed[i - 1].place.padding) {
        runs.back().count += placed[i - 1].place.padding / size_of(data.type) + data.count;
      } else if (is_on_fast_path(data.data)) {
        runs.push_back(data);
      } else {
        return partly_pooled;
      }
    }
    constexpr std::size_t most_runs = 8;  // Each is a call of NCCL, and many cost more than packing.
    return runs.size() > most_runs ? partly_pooled : std::max(hash, partly_pooled + 1);
  }

  void settle(std::uint64_t home, bucket_route& route) const {
    route.home = home > partly_pooled ? bucket_home::pooled
                 : home == one_run    ? bucket_home::one_run
                                      : bucket_home::packed;
    if (route.home != bucket_home::pooled) route.pooled_runs.clear();
    for (const slice& run : route.pooled_runs) transport_.register_slab(transport_.place_in_pool(run.part(0, 1))->slab);
  }

  LOCKSTEP_DETAIL_COLD void warn_of_packing(std::size_t index, std::size_t odd_member) const {
    const std::string why =
        odd_member == 0 ? "they do not all lie side by side in cuda::allocator's memory, from a multiple of 16 bytes"
                        : concat("rank ", comm_.group().job_rank(static_cast<int>(odd_member)).value(),
                                 " does not have them at the same places of cuda::allocator's memory");
    comm_.warn(
        "the gradients in the bucket of '", model_.entry(plan_[index].pieces[0].tensor).name,
        "' are copied at every step, since ", why,
        "; use it for all gradients and for nothing else, and allocate them before set-up, in the model's order");
  }

  device_comm<Device>& comm_;
  grouped_collectives<typename Device::stream_type>& transport_;
  const bound_model& model_;
  const bucket_plan& plan_;
  std::vector<slice> gradients_;
  std::vector<slice> pieces_;
};

}  // namespace lockstep::detail
