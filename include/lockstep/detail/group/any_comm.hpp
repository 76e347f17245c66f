// What a communicator points at, without the type of its device: all that checkpoints and the report need.
#pragma once

#include <memory>
#include <utility>

#include "lockstep/detail/base/sampler_record.hpp"
#include "lockstep/detail/group/group.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

/// What costs the report more than a few nanoseconds is measured in steps 1, 2, 4, 8 and so on.
constexpr bool is_spot_check(std::uint64_t step) noexcept { return (step & (step - 1)) == 0; }

/// A `stream` points at the device's stream type.
class any_comm {
 public:
  any_comm(const any_comm&) = delete;
  any_comm& operator=(const any_comm&) = delete;
  virtual ~any_comm() = default;

  detail::group& group() const noexcept { return *group_; }
  detail::monitor& monitor() const noexcept { return monitor_; }
  group_record& record() const noexcept { return record_; }
  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }

  template <class... Pieces>
  [[noreturn]] void refuse(const Pieces&... pieces) const {
    group_->refuse(pieces...);
  }

  /// From now on the group's steps are timed.
  LOCKSTEP_DETAIL_COLD void start_timing() {
    if (is_timed_) return;
    start_clock();
    const membership& own = group_->membership();
    record_.note_start(memory(), own.local_size(), own.host_cores(), own.threads());
    group_->job().recorder().keep(group_->record());
    is_timed_ = true;
  }
  bool is_timed() const noexcept { return is_timed_; }

  /// After the first step. A sampler on another communicator drops or repeats samples, and nothing else would show it.
  LOCKSTEP_DETAIL_COLD void check_samplers(const sampler_record& samplers) const {
    const int dealt_to = samplers.other_than(size_);
    if (dealt_to == 0 || rank_ != 0) return;
    monitor_.warn(concat("warning: rank ", group_->job_rank().value(), ": its sampler deals each batch to ",
                         counted(dealt_to, "rank"), ", but data_parallel has ", size_, group_->suffix(),
                         "; give both the same communicator, or samples are left out or repeated"));
  }

  void note_memory(std::size_t library_bytes) { record_.note_memory(library_bytes, device_bytes_in_use()); }

  /// Outside a task: blocks until all calls so far are done and known to have matched.
  virtual void check(call_site site) = 0;
  virtual memory_kind memory() const noexcept = 0;
  virtual bool capturing(const void* stream) const = 0;
  virtual std::size_t device_bytes_in_use() const = 0;
  /// Blocking copies from and to the device, in order on the communicator's stream.
  virtual void download(void* host_to, const void* from, std::size_t bytes) = 0;
  virtual void upload(void* to, const void* host_from, std::size_t bytes) = 0;

 protected:
  explicit any_comm(std::unique_ptr<detail::group> members) noexcept
      : group_(std::move(members)),
        monitor_(group_->monitor()),
        record_(*group_->record()),
        rank_(group_->rank()),
        size_(group_->size()) {}

  virtual void start_clock() = 0;

 private:
  std::unique_ptr<detail::group> group_;
  // Every call needs these.
  detail::monitor& monitor_;
  group_record& record_;
  int rank_;
  int size_;
  bool is_timed_ = false;
};

}  // namespace lockstep::detail
