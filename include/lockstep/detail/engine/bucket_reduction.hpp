// What turns one bucket of each rank's gradients into the step's result. leaf_tree.hpp,
// wave_reduction.hpp and int8_reduction.hpp have further kinds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "lockstep/detail/engine/bucket_exchange.hpp"
#include "lockstep/detail/engine/step_totals.hpp"

namespace lockstep::detail {

/// A reduction that sends the step's totals with its buckets, in place of `step_totals`' two collectives. Both are
/// called inside a task.
class totals_carrier {
 public:
  /// Before the first bucket. Any earlier micro-batches' weights have been added. If the step `overlaps`, the program
  /// goes on before that bucket comes.
  virtual void begin(reduced_from source, const weight_data& last, bool overlaps, call_site site) = 0;
  /// Before the last bucket, with what `step_totals::share_usage` would take.
  virtual void note_usage(const std::vector<std::uint8_t>& used_here, bool drops, axis_order order) = 0;

 protected:
  ~totals_carrier() = default;
};

class bucket_reduction {
 public:
  bucket_reduction() = default;
  bucket_reduction(const bucket_reduction&) = delete;
  bucket_reduction& operator=(const bucket_reduction&) = delete;
  virtual ~bucket_reduction() = default;

  /// Inside a task, for each bucket in plan order. `gradients` hold this rank's term, and get the result, by the
  /// time that the last bucket has been reduced. One that is not finite sets the step's overflow flag.
  virtual void reduce(const call_context& context, std::size_t bucket_index, slice_list gradients) = 0;

  /// What this rank adds to a bucket, just before `reduce`.
  virtual slice_list own_term(std::size_t /*bucket_index*/, slice_list gradients) { return gradients; }

  /// Whether it carries something into the next step from before a checkpoint was loaded.
  virtual bool carries_stale_state() const noexcept { return false; }
  /// Inside a task.
  virtual void drop_carried_state() {}

  /// Whether gradients of this weight are the result already.
  virtual bool changes_nothing(const weight_data& /*weight*/) const noexcept { return false; }
  /// Whether a rank gets only its shard of the result.
  virtual bool scatters() const noexcept { return false; }
  /// Null if it needs the step's scale on the device before the first bucket.
  virtual totals_carrier* carrier() noexcept { return nullptr; }
  /// Whether a bucket can be reduced only in the memory that its gradients had at set-up.
  virtual bool is_anchored(std::size_t /*bucket_index*/) const noexcept { return false; }
  /// Whether steps need the exchange's buffer.
  virtual bool uses_exchange() const noexcept { return true; }
  /// What it holds on the device, beyond the exchange's buffer.
  virtual std::size_t memory_bytes() const noexcept { return 0; }
};

/// For a group of one. It only reads gradients that it need not scale.
template <class Device>
class local_reduction final : public bucket_reduction {
 public:
  local_reduction(Device& device, step_numbers* numbers) noexcept : device_(device), numbers_(numbers) {}

  void reduce(const call_context& /*context*/, std::size_t /*bucket_index*/, slice_list gradients) override {
    device_.scale(gradients, &numbers_->scale, &numbers_->non_finite);
  }

  bool changes_nothing(const weight_data& weight) const noexcept override {
    return weight.is_mean && weight.amount > 0 && weight.loss_scale == 1 && !weight.keeps_sum;
  }

 private:
  Device& device_;
  step_numbers* numbers_;
};

/// An all-reduce, or a reduce-scatter if it `scatters`.
template <class Device>
class collective_reduction final : public bucket_reduction {
 public:
  collective_reduction(bucket_exchange<Device>& exchange, const bucket_plan& plan, std::optional<dtype> wire_type,
                       bool scatters, step_numbers* numbers)
      : exchange_(exchange), wire_type_(wire_type), scatters_(scatters), numbers_(numbers) {
    for (const bucket& each : plan) exchange.prepare(each.count, wire_for(each.type));
  }

  void reduce(const call_context& context, std::size_t /*bucket_index*/, slice_list gradients) override {
    const dtype wire = wire_for(gradients[0].type);
    if (scatters_) return exchange_.reduce_shard(context, gradients, wire, &numbers_->scale, &numbers_->non_finite);
    exchange_.all_reduce(context, gradients, wire, &numbers_->scale, &numbers_->non_finite);
  }

  bool scatters() const noexcept override { return scatters_; }

 private:
  dtype wire_for(dtype type) const noexcept { return wire_type_for(type, wire_type_, Device::kind); }

  bucket_exchange<Device>& exchange_;
  std::optional<dtype> wire_type_;
  bool scatters_;
  step_numbers* numbers_;
};

}  // namespace lockstep::detail
