// All that a `shared_batch_norm` does, once for each device. batch_norm.hpp gives the contract of each call.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "lockstep/detail/engine/weight_check.hpp"
#include "lockstep/detail/engine/working_alone.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

/// Each rank's row holds its count, its means, then its variances.
struct merge_moments_program {
  const double* rows;
  double* merged;
  std::size_t ranks;
  std::size_t channels;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()(std::size_t channel) const {
    const std::size_t length = 1 + 2 * channels;
    double count = 0;
    double sum = 0;
    for (const double* row = rows; row != rows + ranks * length; row += length) {
      if (row[0] == 0) continue;
      count += row[0];
      sum += row[0] * row[1 + channel];
    }
    const double mean = count == 0 ? 0 : sum / count;
    // Around the global mean, so that a large mean cannot swamp a small variance.
    double squares = 0;
    for (const double* row = rows; row != rows + ranks * length; row += length) {
      const double distance = row[1 + channel] - mean;
      if (row[0] != 0) squares += row[0] * (row[1 + channels + channel] + distance * distance);
    }
    merged[1 + channel] = mean;
    merged[1 + channels + channel] = count == 0 ? 0 : squares / count;
    if (channel == 0) merged[0] = count;
  }
};

struct offer_sums_program {
  weight_data own;
  double own_count;
  double* count;
  double* scale;  // into the sum over the ranks

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    *count = own_count;
    *scale = own.to_sum();
  }
};

struct take_means_program {
  weight_data own;
  const double* total_count;
  double* scale;  // back to this rank's units

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    const double units = own.is_mean ? own.read() : 1;
    *scale = units == 0 || *total_count == 0 ? 0 : 1 / (units * *total_count);
  }
};

template <class Device>
class batch_statistics {
 public:
  using stream_type = typename Device::stream_type;

  batch_statistics(std::shared_ptr<device_comm<Device>> comm, std::size_t channels)
      : comm_(std::move(comm)), channels_(channels), alone_(working_alone::of(*comm_)) {
    if (channels == 0) comm_->refuse("shared_batch_norm needs at least one channel");
    memory_ = comm_->device().allocate((1 + (1 + ranks()) * row_length()) * sizeof(double));
  }

  void forward(std::size_t count, const tensor_view& mean, const tensor_view& variance, stream_type stream,
               call_site site) {
    const std::array<slice, 2> moments{checked(mean, channels_), checked(variance, channels_)};
    const bool is_alone = alone_->is_this_thread();
    Device& device = comm_->device();
    device.enqueue(stream, [&] {
      double* const own = rows() + static_cast<std::size_t>(comm_->rank()) * row_length();
      const auto samples = static_cast<double>(count);
      device.store(own, &samples, sizeof samples);
      device.pack(moments, {own + 1, 2 * channels_, dtype::f64}, nullptr, pack_mode::assign);
      if (!is_alone) {
        const slice all{rows(), ranks() * row_length(), dtype::f64};
        comm_->all_gather({purpose::batch_norm, site}, own, all,
                          strided(row_length(), comm_->size(), all.count, offsets_));
      }
      device.run_each(channels_,
                      merge_moments_program{is_alone ? own : rows(), merged(), is_alone ? 1 : ranks(), channels_});
      device.unpack({merged() + 1, 2 * channels_, dtype::f64}, moments, {});
    });
    // A forward for evaluation has no backward. None is open across a step, and the oldest of many are let go.
    if (const std::uint64_t steps = comm_->record().timer().steps(); std::exchange(steps_at_forward_, steps) != steps)
      open_counts_.clear();
    if (open_counts_.size() == most_open_uses)
      open_counts_.erase(open_counts_.begin(), open_counts_.begin() + most_open_uses / 2);
    open_counts_.push_back(count);
    last_count_ = count;
    has_forward_ = true;
  }

  /// Without a `count`, it belongs to the latest `forward` that has had no backward, as in any autograd.
  void backward(std::optional<std::size_t> count, const weight_data& own, const tensor_view& sum_dy,
                const tensor_view& sum_dy_centred, stream_type stream, call_site site) {
    require_forward("backward");
    require_valid(own, *comm_, Device::kind);
    const std::size_t values = count.value_or(open_counts_.empty() ? last_count_ : open_counts_.back());
    if (values != 0 && own.is_known_zero()) {
      comm_->refuse(
          "a weight of 0 would drop the gradient that this rank's values get through shared batch-norm; make the loss "
          "a sum, and give this call and the step sum_over(1e-30)");
    }
    const std::array<slice, 2> sums{checked(sum_dy, channels_), checked(sum_dy_centred, channels_)};
    if (!count && values != last_count_ && !std::exchange(has_warned_, true)) {
      comm_->warn(
          "the shared_batch_norm at ", site.file, ":", site.line, " is used on ", values, " and on ", last_count_,
          " values before backward, which is taken to go through them in reverse; if it goes in another order or "
          "twice through one, or to say that it is right, give `backward` the count as its first argument");
    }
    Device& device = comm_->device();
    device.enqueue(stream, [&] {
      const slice flat{rows() + 1, 2 * channels_, dtype::f64};
      device.run(offer_sums_program{own, static_cast<double>(values), rows(), scale()});
      device.pack(sums, flat, scale(), pack_mode::assign);
      if (!alone_->is_this_thread())
        comm_->all_reduce({purpose::batch_norm, site}, {rows(), row_length(), dtype::f64}, reduce_op::sum);
      device.run(take_means_program{own, rows(), scale()});
      device.unpack(flat, sums, {scale()});
    });
    if (!open_counts_.empty()) open_counts_.pop_back();
    if (open_counts_.empty()) last_count_ = values;
  }

  double total_count(stream_type stream) const {
    require_forward("total_count");
    double count = 0;
    comm_->device().enqueue(stream, [&] { comm_->device().load(&count, merged(), sizeof count); });
    return count;
  }

  void copy_total_count(const tensor_view& count, stream_type stream) const {
    require_forward("copy_total_count");
    const slice target = checked(count, 1);
    comm_->device().enqueue(stream, [&] { comm_->device().unpack({merged(), 1, dtype::f64}, only(target), {}); });
  }

  device_comm<Device>& comm() const noexcept { return *comm_; }

 private:
  static constexpr std::size_t most_open_uses = 1U << 16U;

  std::size_t ranks() const noexcept { return static_cast<std::size_t>(comm_->size()); }
  std::size_t row_length() const noexcept { return 1 + 2 * channels_; }
  double* scale() const noexcept { return static_cast<double*>(memory_.data()); }
  double* merged() const noexcept { return scale() + 1; }
  double* rows() const noexcept { return merged() + row_length(); }

  void require_forward(const char* name) const {
    if (!has_forward_) comm_->refuse("shared_batch_norm's `", name, "` needs a `forward` first");
  }

  slice checked(const tensor_view& view, std::size_t size) const {
    if (view.size() != size || !is_floating(view.type()) || view.memory() != Device::kind || view.read_only() ||
        view.data() == nullptr) {
      comm_->refuse("shared_batch_norm got ", describe(view), " in ", describe(view.memory()), "; pass ", size,
                    " writable floating elements in ", describe(Device::kind));
    }
    if (const std::string where = comm_->misplacement(view.data()); !where.empty())
      comm_->refuse("shared_batch_norm got a tensor that is ", where);
    return slice_of(view);
  }

  std::shared_ptr<device_comm<Device>> comm_;
  std::size_t channels_;
  std::shared_ptr<working_alone> alone_;
  typename Device::memory memory_;
  std::vector<std::size_t> offsets_;
  bool has_forward_ = false;
  bool has_warned_ = false;
  std::vector<std::size_t> open_counts_;  // this rank's, of each forward that has had no backward
  std::size_t last_count_ = 0;
  std::uint64_t steps_at_forward_ = 0;
};

}  // namespace lockstep::detail
