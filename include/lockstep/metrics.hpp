// Figures over a whole data set, whichever ranks saw its samples.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/base/exact_sum.hpp"

namespace lockstep {

/// A sum and a count, both kept without rounding, so the result has the same bits however the calls
/// to `add` were dealt to the ranks. Only the calls that take a communicator communicate.
class mean_metric {
 public:
  /// `sum` is the total over `count` samples: one loss, or a batch's mean times its size. With a
  /// count of 0 the sum is ignored, as the mean of an empty batch is often NaN.
  template <class Sum, class Count = int>
  void add(Sum sum, Count count = 1) noexcept {
    if (count == 0) return;
    totals_[0].add(static_cast<double>(sum));
    totals_[1].add(static_cast<double>(count));
  }

  double sum() const noexcept { return totals_[0].value(); }
  double count() const noexcept { return totals_[1].value(); }
  /// NaN if nothing was added.
  double mean() const noexcept {
    return count() == 0 ? detail::bit_cast<double>(std::uint64_t{0x7ff8000000000000U}) : sum() / count();
  }

  /// A copy that holds what all ranks added. Every rank must call it, and it blocks.
  template <class Transport>
  mean_metric merged(const communicator<Transport>& world, detail::call_site site = detail::call_site::here()) const {
    mean_metric all = *this;
    if (world.size() == 1) return all;
    detail::call_options<typename Transport::stream_type> call(site.file, site.line);
    call.reason = detail::purpose::metrics;
    world.all_reduce(host_view(all.totals_.data(), sizeof totals_ / sizeof(std::int64_t), dtype::i64), reduce_op::sum,
                     call);
    world.check(site);
    return all;
  }

  /// The mean over all ranks' samples. Every rank must call it, and it blocks.
  template <class Transport>
  double result(const communicator<Transport>& world, detail::call_site site = detail::call_site::here()) const {
    return merged(world, site).mean();
  }

 private:
  std::array<detail::exact_sum, 2> totals_;
};

/// Every rank's predictions, on every rank, by rising sample index and with each index once (that of
/// the lowest rank, where padding repeated it). `values` holds the same number of elements for each
/// of `indices`. Every rank must call it; it blocks, and all throw if the numbers differ.
template <class Transport, class Index, class T>
std::vector<T> gather_in_order(const communicator<Transport>& world, const std::vector<Index>& indices,
                               const std::vector<T>& values, detail::call_site site = detail::call_site::here()) {
  const detail::call_options<typename communicator<Transport>::stream_type> call(site.file, site.line);
  using extent = std::array<std::size_t, 3>;
  const std::vector<extent> extents = world.all_gather_value(
      extent{static_cast<std::size_t>(world.job().rank().value()), indices.size(), values.size()}, call);
  world.check(site);

  std::size_t width = 0;
  std::size_t samples = 0;
  std::vector<std::size_t> index_counts;
  std::vector<std::size_t> value_counts;
  for (const auto& [job_rank, rank_samples, rank_values] : extents) {
    if (samples == 0 && rank_samples != 0) width = rank_values / rank_samples;
    if (rank_values != rank_samples * width) {
      throw error(error_kind::usage, global_rank(static_cast<int>(job_rank)),
                  detail::concat("gather_in_order got ", rank_values, " values for ", rank_samples,
                                 " indices; give the same number for each index, on every rank"));
    }
    samples += rank_samples;
    index_counts.push_back(rank_samples);
    value_counts.push_back(rank_values);
  }
  std::vector<Index> all_indices(samples);
  std::vector<T> all_values(samples * width);
  world.all_gather(indices, all_indices, index_counts, call);
  world.all_gather(values, all_values, value_counts, call);
  world.check(site);

  std::vector<std::pair<Index, std::size_t>> order(samples);
  for (std::size_t place = 0; place < samples; ++place) order[place] = {all_indices[place], place};
  std::sort(order.begin(), order.end());
  std::vector<T> result;
  result.reserve(all_values.size());
  for (std::size_t i = 0; i < samples; ++i) {
    const T* const row = all_values.data() + order[i].second * width;
    if (i == 0 || order[i].first != order[i - 1].first) result.insert(result.end(), row, row + width);
  }
  return result;
}

}  // namespace lockstep
