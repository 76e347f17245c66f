// What a communicator points at, without the type of its device: all that checkpoints and the report need.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <utility>

#include "lockstep/detail/base/sampler_record.hpp"
#include "lockstep/detail/group/argument_checks.hpp"
#include "lockstep/detail/group/thread_turns.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

class network;

/// What costs the report more than a few nanoseconds is measured in steps 1, 2, 4, 8 and so on.
constexpr bool is_spot_check(std::uint64_t step) noexcept { return (step & (step - 1)) == 0; }

/// What is said once for a communicator, however many models and tables it has.
enum class input_warning : std::uint8_t { samplers, same_gradients };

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
  memory_kind memory() const noexcept { return memory_; }
  argument_checks& arguments() noexcept { return arguments_; }

  template <class... Pieces>
  [[noreturn]] void refuse(const Pieces&... pieces) const {
    group_->refuse(pieces...);
  }

  template <class... Pieces>
  void warn(const Pieces&... pieces) const {
    warn_as(*group_, pieces...);
  }

  bool is_first_warning(input_warning about) noexcept {
    return !std::exchange(has_warned_[static_cast<std::size_t>(about)], true);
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

  thread_turns::turn take_turn(call_site site) { return {turns_, site}; }

  /// Of the samplers that deal to this group's ranks.
  const std::shared_ptr<sampler_record>& samplers() const noexcept { return samplers_; }
  /// Of all the rank's samplers.
  const std::shared_ptr<sampler_record>& job_samplers() const noexcept { return job_samplers_; }

  void note_memory(std::size_t library_bytes) { record_.note_memory(library_bytes, device_bytes_in_use()); }

  /// Outside a task: blocks until all calls so far are done and known to have matched.
  virtual void check(call_site site) = 0;
  virtual bool capturing(const void* stream) const = 0;
  virtual std::size_t device_bytes_in_use() const = 0;
  /// Its number in this process, or -1 for the host.
  virtual int gpu() const noexcept = 0;
  /// Makes that GPU the calling thread's current one.
  virtual void make_current() const = 0;
  /// Null on one host, and for GPUs.
  virtual network* network_between_hosts() const noexcept = 0;
  /// Empty if the device can use this memory. Otherwise it completes "the tensor is ...", with the fix.
  virtual std::string misplacement(const void* data) const = 0;
  /// Blocking copies from and to the device, in order on the communicator's stream.
  virtual void download(void* host_to, const void* from, std::size_t bytes) = 0;
  virtual void upload(void* to, const void* host_from, std::size_t bytes) = 0;

 protected:
  any_comm(std::unique_ptr<detail::group> members, memory_kind memory, std::shared_ptr<sampler_record> of_job,
           std::shared_ptr<sampler_record> of_group) noexcept
      : group_(std::move(members)),
        monitor_(group_->monitor()),
        record_(*group_->record()),
        rank_(group_->rank()),
        size_(group_->size()),
        memory_(memory),
        job_samplers_(std::move(of_job)),
        samplers_(std::move(of_group)) {}

  virtual void start_clock() = 0;

 private:
  std::unique_ptr<detail::group> group_;
  // Every call needs these.
  detail::monitor& monitor_;
  group_record& record_;
  int rank_;
  int size_;
  memory_kind memory_;
  argument_checks arguments_{*group_, memory_};
  bool is_timed_ = false;
  std::array<bool, 2> has_warned_{};
  thread_turns turns_{*group_};
  std::shared_ptr<sampler_record> job_samplers_;
  std::shared_ptr<sampler_record> samplers_;
};

}  // namespace lockstep::detail
