// What sparse rows and sharded tables share: checks, the grouping of indices, and the swap of counts and weights.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/engine/input_audit.hpp"
#include "lockstep/detail/engine/weight_check.hpp"
#include "lockstep/detail/group/device_comm.hpp"
#include "lockstep/detail/rows/host_rows.hpp"
#include "lockstep/detail/rows/table_extent.hpp"
#include "lockstep/step.hpp"

namespace lockstep::detail {

/// What a rank tells each other rank before any rows travel.
struct row_header {
  std::uint64_t count;  ///< Of different rows.
  std::uint64_t bad_position;
  std::uint64_t bad_index;
  std::uint64_t index_type;
  std::uint64_t rows;
  std::uint64_t width;
  std::uint64_t type;

  static constexpr std::uint64_t none = UINT64_MAX;
  static constexpr std::size_t words = 7;
};

struct write_row_header {
  row_keys keys;
  row_groups groups;
  row_header common;
  row_header* out;

  LOCKSTEP_DETAIL_HOST_DEVICE std::uint64_t groups_below(std::uint64_t key) const noexcept {
    std::uint64_t low = 0;
    for (std::uint64_t high = *groups.count; low < high;) {
      const std::uint64_t middle = low + (high - low) / 2;
      groups.keys[middle] < key ? low = middle + 1 : high = middle;
    }
    return low;
  }

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()(std::size_t peer) const noexcept {
    row_header header = common;
    const std::uint64_t first = keys.ways == 1 ? 0 : peer * keys.rows_per_way;
    header.count = groups_below(first + keys.rows_per_way) - groups_below(first);
    const std::uint64_t count = *groups.count;
    if (count != 0 && groups.keys[count - 1] == keys.invalid()) {
      header.bad_position = groups.members[groups.starts[count - 1]];
      header.bad_index = keys.index(header.bad_position);
    }
    out[peer] = header;
  }
};

struct row_weights {
  // The ranks sum these four.
  double total;
  double ranks_stopping;
  double bad_weights;  ///< The host cannot refuse a weight that only a GPU reads.
  double bad_rank;
  double scale;  ///< Turns this rank's gradients into its term of the mean.

  static constexpr std::size_t shared = 4;
};

struct offer_row_weight {
  row_weights* numbers;
  weight_data own;
  int job_rank;
  bool had_sigterm;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const noexcept {
    const double amount = own.read();
    const bool is_bad = !is_finite(amount) || amount < 0;
    *numbers = {amount, had_sigterm ? 1.0 : 0.0, is_bad ? 1.0 : 0.0, is_bad ? static_cast<double>(job_rank) : 0.0, 0};
  }
};

struct derive_row_scale {
  row_weights* numbers;
  weight_data own;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const noexcept {
    numbers->scale = numbers->total == 0 ? 0 : own.to_sum() / own.loss_scale / own.divisor(numbers->total);
  }
};

template <class Device>
class row_exchange {
 public:
  using stream_type = typename Device::stream_type;
  static constexpr std::size_t max_indices = INT32_MAX;

  /// The rows are dealt to `ways` owners: 1, or the world size.
  row_exchange(std::shared_ptr<device_comm<Device>> comm, purpose reason, std::string name, std::uint64_t rows,
               std::size_t width, dtype type, int ways)
      : comm_(std::move(comm)),
        engine_(device()),
        audit_(*comm_, comm_->samplers()),
        reason_(reason),
        name_(std::move(name)),
        tag_(fold_text(0, name_)),
        width_(width),
        type_(type),
        ways_(static_cast<std::uint64_t>(ways)),
        extent_(std::make_shared<table_extent>(table_extent{rows, width, rank() % ways_, ways_})),
        headers_(2 * ranks()) {
    if (!is_floating(type)) refuse("holds ", name_of(type), "; it must be fp64, fp32, fp16 or bf16");
    if (width == 0 || width > (1U << 24U) || rows > extent_->most_rows()) {
      refuse("has ", rows, " rows of width ", width, "; the width must be from 1 to 2^24, and the size at most 2^59");
    }
    for (std::size_t rank = 0; rank <= ranks(); ++rank) header_offsets_.push_back(rank * row_header::words);
  }

  device_comm<Device>& comm() const noexcept { return *comm_; }
  Device& device() const noexcept { return comm().device(); }
  row_engine<Device>& engine() noexcept { return engine_; }
  std::size_t rank() const noexcept { return static_cast<std::size_t>(comm().rank()); }
  std::size_t ranks() const noexcept { return static_cast<std::size_t>(comm().size()); }
  std::uint64_t rows() const noexcept { return extent_->rows; }
  const std::shared_ptr<table_extent>& extent() const noexcept { return extent_; }
  std::uint64_t rows_per_way() const noexcept { return divide_rounding_up(rows(), ways_); }
  std::size_t width() const noexcept { return width_; }
  dtype type() const noexcept { return type_; }
  dtype sum_type() const noexcept { return arithmetic_type(type_); }
  std::size_t sum_row_bytes() const noexcept { return width_ * size_of(sum_type()); }
  bool stop_requested() const noexcept { return stop_requested_; }
  const call_context& context() const noexcept { return context_; }

  template <class... Pieces>
  [[noreturn]] void refuse(const Pieces&... pieces) const {
    comm().refuse("the table \"", name_, "\" ", pieces...);
  }

  void require_memory(const char* role, const tensor_view& view) const {
    if (view.size() == 0) return;
    if (view.data() == nullptr) refuse("got a null pointer for ", view.size(), " elements of ", role);
    if (view.memory() != Device::kind) {
      refuse("got ", role, " in ", describe(view.memory()), ", but its communicator works on ", describe(Device::kind));
    }
    if constexpr (Device::kind != memory_kind::host) {
      if (reinterpret_cast<std::uintptr_t>(view.data()) % size_of(view.type()) != 0) {
        refuse("got ", role, " at an address that a GPU cannot read as ", name_of(view.type()),
               "; align it to its element");
      }
      if (const std::string where = device().misplacement(view.data()); !where.empty())
        refuse("got a tensor of ", role, " that is ", where);
    }
  }

  void require_indices(const tensor_view& indices) const {
    require_memory("indices", indices);
    if (indices.size() != 0 && (is_floating(indices.type()) || size_of(indices.type()) < 4)) {
      refuse("got indices of ", name_of(indices.type()), "; pass integers of 32 or 64 bits");
    }
    if (indices.size() > max_indices) refuse("got ", indices.size(), " indices; the limit is ", max_indices, " a call");
  }

  void require_rows(const char* role, const tensor_view& view, std::size_t count) const {
    require_memory(role, view);
    if (view.size() != count * width_) {
      refuse("got ", view.size(), " elements of ", role, ", but needs ", counted(count, "row"), " of ", width_);
    }
    if (count != 0 && (!is_floating(view.type()) || !is_row_major(view))) {
      refuse("got ", role, " of ", describe(view), "; pass floating-point numbers, one row after another");
    }
  }

  void require_weight(const weight_data& own) const { require_valid(own, comm(), Device::kind); }

  /// With only the table's form filled in.
  row_header own_header() const noexcept {
    return {0, row_header::none, 0, 0, rows(), width_, static_cast<std::uint64_t>(type_)};
  }

  /// Fails the job, for something that `peer` has and the first rank has otherwise.
  void fail_on_difference(std::size_t peer, const std::string& of_peer, const std::string& of_first,
                          const char* fix) const {
    const group& members = comm().group();
    comm().monitor().raise(error(error_kind::mismatch, members.job_rank(static_cast<int>(peer)),
                                 concat("the table \"", name_, "\" ", of_peer, ", but on rank ",
                                        members.job_rank(0).value(), " ", of_first, "; ", fix)));
  }

  void require_same_form(std::size_t peer, const row_header& header, const row_header& first) const {
    if (header.rows == first.rows && header.width == first.width && header.type == first.type) return;
    const auto form = [](const row_header& h) {
      return concat(h.rows, " rows of ", h.width, " x ", name_of(static_cast<dtype>(h.type)));
    };
    fail_on_difference(peer, "has " + form(header), form(first), "give every rank the size of the whole table");
  }

  /// Runs `work` as a task, in which the calls below may be made.
  template <class Work>
  void run(stream_type stream, call_site site, const Work& work) {
    if (device().capturing(stream)) refuse("reads row counts on the host, so it cannot be part of a CUDA graph");
    context_ = {reason_, site, tag_};
    device().enqueue(stream, work);
  }

  /// Groups this rank's indices, and tells each rank how many different rows it will get. Waits for the device.
  /// If any rank has an index out of range, every rank throws.
  row_groups announce(const tensor_view& indices) {
    const row_keys keys{indices.data(), indices.type(), rows(), ways_, rows_per_way()};
    const row_groups groups = fit_groups(groups_, indices.size());
    engine_.group(keys, indices.size(), groups);

    auto* headers = device_headers_.template fit<row_header>(device(), headers_.size());
    row_header common = own_header();
    common.index_type = static_cast<std::uint64_t>(indices.type());
    device().run_each(ranks(), write_row_header{keys, groups, common, headers});
    const partition parts(header_offsets_);
    comm().all_to_all(context_, {headers, parts.total(), dtype::u64}, parts,
                      {headers + ranks(), parts.total(), dtype::u64}, parts);
    device().load(headers_.data(), headers, headers_.size() * sizeof(row_header));
    for (std::size_t peer = 0; peer < ranks(); ++peer) check_header(peer);
    return groups;
  }

  std::size_t rows_to(std::size_t peer) const noexcept { return headers_[peer].count; }
  std::size_t rows_from(std::size_t peer) const noexcept { return headers_[ranks() + peer].count; }

  /// Groups `n` uint64 keys from `base` on, which are known to be in range.
  row_groups regroup(const std::uint64_t* keys, std::size_t n, std::uint64_t base) {
    if (n > max_indices) refuse("got ", n, " rows from all ranks; the limit is ", max_indices, " a call");
    const row_groups groups = fit_groups(regrouped_, n);
    engine_.group({keys, dtype::u64, rows_per_way(), 1, rows_per_way(), base}, n, groups);
    return groups;
  }

  /// Adds up the ranks' weights, and returns a merge of `values` at this rank's scale, with no range or target yet.
  row_merge weighted_merge(const row_groups& groups, const tensor_view& values, const weight_data& own) {
    auto* numbers = numbers_.template fit<row_weights>(device(), 1);
    const group& members = comm().group();
    device().run(offer_row_weight{numbers, own, members.job_rank().value(), members.job().sigterm_received()});
    comm().all_reduce(context_.with_tag(tag_ + (own.keeps_sum ? 1 : 0)), {numbers, row_weights::shared, dtype::f64},
                      reduce_op::sum);
    device().run(derive_row_scale{numbers, own});
    if (audit_.is_due(++steps_)) {
      const slice keys{groups.keys, count_of(groups), dtype::u64};
      const slice gradients = slice_of(values);
      audit_.start();
      audit_.look_at(only(keys));
      audit_.look_at(only(gradients));
      audit_.compare(&numbers->scale, context_.site);
    }
    return {groups, 0, 0, width_, values.data(), values.type(), &numbers->scale, nullptr, sum_type()};
  }

  /// Waits for the device.
  std::size_t count_of(const row_groups& groups) {
    std::uint64_t count = 0;
    device().load(&count, groups.count, sizeof count);
    return count;
  }

  /// Waits for the device.
  sparse_rows result(const row_groups& groups, std::size_t count, void* values, std::size_t rows_received) {
    row_weights numbers{};
    device().load(&numbers, numbers_.data(), sizeof numbers);
    if (numbers.bad_weights != 0) refuse_weights(numbers);
    stop_requested_ = numbers.ranks_stopping != 0;
    audit_.conclude();
    return {count, tensor_view(groups.keys, count, dtype::u64, Device::kind).as_read_only(),
            tensor_view(values, count * width_, sum_type(), Device::kind), numbers.total,
            rows_received * sum_row_bytes()};
  }

  /// The offsets of rows, as offsets of their elements.
  partition in_elements(const std::vector<std::size_t>& row_offsets, std::vector<std::size_t>& out) const {
    out = row_offsets;
    for (std::size_t& offset : out) offset *= width_;
    return partition(out);
  }

 private:
  row_groups fit_groups(growing_buffer<Device>& buffer, std::size_t n) {
    auto* wide = buffer.template fit<std::uint64_t>(device(), 1 + n + (3 * n + 2) / 2);
    auto* narrow = reinterpret_cast<std::uint32_t*>(wide + 1 + n);
    return {wide, wide + 1, narrow, narrow + n + 1, narrow + 2 * n + 1};
  }

  [[noreturn]] LOCKSTEP_DETAIL_COLD void refuse_weights(const row_weights& numbers) const {
    const std::string cause = concat("a weight for the table \"", name_,
                                     "\" that is not a count; pass the samples or tokens behind the gradients, or 0");
    if (numbers.bad_weights == 1)
      throw error(error_kind::usage, global_rank(static_cast<int>(numbers.bad_rank)), "gave " + cause);
    throw error(error_kind::usage, concat(numbers.bad_weights, " ranks gave ", cause));
  }

  void check_header(std::size_t peer) const {
    const row_header& header = headers_[ranks() + peer];
    require_same_form(peer, header, headers_[ranks()]);
    if (header.bad_position == row_header::none) return;
    const std::string index = static_cast<dtype>(header.index_type) == dtype::u64
                                  ? concat(header.bad_index)
                                  : concat(static_cast<std::int64_t>(header.bad_index));
    throw error(error_kind::usage, comm().group().job_rank(static_cast<int>(peer)),
                concat("the index ", index, " at position ", header.bad_position, " is outside the table \"", name_,
                       "\", which has ", counted(rows(), "row"), "; no rows were sent"));
  }

  std::shared_ptr<device_comm<Device>> comm_;
  row_engine<Device> engine_;
  input_audit<Device> audit_;
  std::uint64_t steps_ = 0;
  bool stop_requested_ = false;
  purpose reason_;
  std::string name_;
  std::uint64_t tag_;
  std::size_t width_;
  dtype type_;
  std::uint64_t ways_;
  std::shared_ptr<table_extent> extent_;
  call_context context_;
  std::vector<row_header> headers_;  // those sent, then those received
  std::vector<std::size_t> header_offsets_;
  growing_buffer<Device> device_headers_;
  growing_buffer<Device> groups_;
  growing_buffer<Device> regrouped_;
  growing_buffer<Device> numbers_;
};

}  // namespace lockstep::detail
