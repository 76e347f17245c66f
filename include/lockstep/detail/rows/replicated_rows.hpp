// Gradients of a table that every rank holds whole, of which a step touches few rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/rows/row_exchange.hpp"

namespace lockstep {

/// Merges the ranks' gradient rows. Its memory and traffic follow the rows touched, never the size of the table.
/// On a GPU, include <lockstep/cuda/rows.cuh>.
template <class Transport>
class sparse_reducer {
  using exchange = detail::row_exchange<Transport>;

 public:
  /// Describes the table, which it never sees. It does not communicate; the first `reduce` checks that ranks agree.
  sparse_reducer(const communicator<Transport>& world, std::string name, std::uint64_t rows, std::size_t width,
                 dtype type = dtype::f32)
      : exchange_(world, detail::purpose::sparse_rows, std::move(name), rows, width, type, 1) {}

  /// `values` holds one gradient row for each of `indices`, which may repeat, in any order. Both are borrowed.
  /// Every rank must call it, with rows or without, and gets the same bits. It waits for a GPU to count the rows.
  /// An index out of range makes every rank throw, and the job may go on.
  sparse_rows reduce(const detail::any_tensor& indices, const detail::any_tensor& values, const weight& counts_as,
                     const typename exchange::options& call = {}) {
    exchange_.require_indices(indices);
    exchange_.require_rows("gradients", values, indices.size());
    exchange_.require_weight(counts_as);
    sparse_rows result;
    exchange_.run(call, [&] { result = merge(indices, values, counts_as); });
    return result;
  }

 private:
  sparse_rows merge(const tensor_view& indices, const tensor_view& values, const weight& counts_as) {
    auto& device = exchange_.device();
    const std::size_t me = exchange_.rank();
    const std::size_t row_bytes = exchange_.sum_row_bytes();
    const detail::row_groups mine = exchange_.announce(indices);
    detail::row_merge own = exchange_.weighted_merge(mine, values, counts_as);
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
    exchange_.link().all_gather(exchange_.context(), mine.keys, {keys, total, dtype::u64}, detail::partition(offsets_));
    const detail::row_groups all = exchange_.regroup(keys, total, 0);
    const std::size_t count = exchange_.count_of(all);
    char* merged = merged_.fit(device, count * row_bytes);

    // An all-reduce moves each row twice, so it wins once a row is touched by two ranks on average.
    if (total >= 2 * count) {
      own.out = merged;
      own.places = all.group_of + offsets_[me];
      device.fill(merged, 0, count * row_bytes);
      exchange_.engine().merge(own);
      exchange_.link().all_reduce(exchange_.context(), {merged, count * own.width, own.sum_type}, reduce_op::sum);
      return exchange_.result(all, count, merged, 2 * count * (exchange_.ranks() - 1) / exchange_.ranks());
    }
    char* gathered = gathered_.fit(device, total * row_bytes);
    own.out = gathered + offsets_[me] * row_bytes;
    exchange_.engine().merge(own);
    exchange_.link().all_gather(exchange_.context(), own.out, {gathered, total * own.width, own.sum_type},
                                exchange_.in_elements(offsets_, element_offsets_));
    exchange_.engine().merge({all, 0, count, own.width, gathered, own.sum_type, nullptr, merged, own.sum_type});
    return exchange_.result(all, count, merged, total - own.count);
  }

  exchange exchange_;
  std::vector<std::size_t> offsets_;
  std::vector<std::size_t> element_offsets_;
  detail::growing_memory<typename exchange::device_type> keys_;
  detail::growing_memory<typename exchange::device_type> gathered_;
  detail::growing_memory<typename exchange::device_type> merged_;
};

}  // namespace lockstep
