// Gradients of a table that every rank holds whole, of which a step touches few rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/rows/row_exchange.hpp"

namespace lockstep::detail {

/// All that a `sparse_reducer` does, once for each device. sparse.hpp gives the contract of each call.
template <class Device>
class replicated_rows {
 public:
  using stream_type = typename Device::stream_type;

  replicated_rows(const std::shared_ptr<device_comm<Device>>& comm, std::string name, std::uint64_t rows,
                  std::size_t width, dtype type)
      : exchange_(comm, purpose::sparse_rows, std::move(name), rows, width, type, 1) {}

  sparse_rows reduce(const tensor_view& indices, const tensor_view& values, const weight_data& counts_as,
                     stream_type stream, call_site site) {
    exchange_.require_indices(indices);
    exchange_.require_rows("gradients", values, indices.size());
    exchange_.require_weight(counts_as);
    sparse_rows result;
    exchange_.run(stream, site, [&] { result = merge(indices, values, counts_as); });
    return result;
  }

  bool stop_requested() const noexcept { return exchange_.stop_requested(); }
  device_comm<Device>& comm() const noexcept { return exchange_.comm(); }

 private:
  sparse_rows merge(const tensor_view& indices, const tensor_view& values, const weight_data& counts_as) {
    auto& device = exchange_.device();
    const std::size_t me = exchange_.rank();
    const std::size_t row_bytes = exchange_.sum_row_bytes();
    const row_groups mine = exchange_.announce(indices);
    row_merge own = exchange_.weighted_merge(mine, values, counts_as);
    own.count = exchange_.rows_from(me);
    if (exchange_.ranks() == 1) {
      own.out = merged_.fit(device, own.count * row_bytes);
      exchange_.engine().merge(own);
      return exchange_.result(mine, own.count, own.out, 0);
    }

    offsets_.assign(1, 0);
    for (std::size_t rank = 0; rank < exchange_.ranks(); ++rank)
      offsets_.push_back(offsets_.back() + exchange_.rows_from(rank));
    const std::size_t total = offsets_.back();
    auto* keys = keys_.template fit<std::uint64_t>(device, total);
    exchange_.comm().all_gather(exchange_.context(), mine.keys, {keys, total, dtype::u64}, partition(offsets_));
    const row_groups all = exchange_.regroup(keys, total, 0);
    const std::size_t count = exchange_.count_of(all);
    char* merged = merged_.fit(device, count * row_bytes);

    // An all-reduce moves each row twice, so it wins once a row is touched by two ranks on average.
    if (total >= 2 * count) {
      own.out = merged;
      own.places = all.group_of + offsets_[me];
      device.fill(merged, 0, count * row_bytes);
      exchange_.engine().merge(own);
      exchange_.comm().all_reduce(exchange_.context(), {merged, count * own.width, own.sum_type}, reduce_op::sum);
      return exchange_.result(all, count, merged, 2 * count * (exchange_.ranks() - 1) / exchange_.ranks());
    }
    char* gathered = gathered_.fit(device, total * row_bytes);
    own.out = gathered + offsets_[me] * row_bytes;
    exchange_.engine().merge(own);
    exchange_.comm().all_gather(exchange_.context(), own.out, {gathered, total * own.width, own.sum_type},
                                exchange_.in_elements(offsets_, element_offsets_));
    exchange_.engine().merge({all, 0, count, own.width, gathered, own.sum_type, nullptr, merged, own.sum_type});
    return exchange_.result(all, count, merged, total - own.count);
  }

  row_exchange<Device> exchange_;
  std::vector<std::size_t> offsets_;
  std::vector<std::size_t> element_offsets_;
  growing_buffer<Device> keys_;
  growing_buffer<Device> gathered_;
  growing_buffer<Device> merged_;
};

}  // namespace lockstep::detail
