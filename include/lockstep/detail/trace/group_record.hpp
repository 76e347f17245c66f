// What the step report knows of one rank in one group: its timings, and the facts that other layers report.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "lockstep/detail/control/status.hpp"
#include "lockstep/detail/os/threads.hpp"
#include "lockstep/detail/os/topology.hpp"
#include "lockstep/detail/trace/step_timer.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

/// Plain data, which travels as it is.
struct rank_facts {
  std::uint64_t steps = 0;
  std::uint64_t replayed_steps = 0;  ///< Graph replays, inside which nothing is timed.
  std::uint64_t library_bytes = 0;   ///< The peaks of the library's buffers, the process and the device.
  std::uint64_t process_bytes = 0;
  std::uint64_t device_bytes = 0;
  std::uint64_t sparse_bytes = 0;  ///< Of the large gradients that were found nearly all zero.
  float zero_share = 0;            ///< Of the largest of those.
  float busy_cores = 0;            ///< The process's CPU time over the time that has passed.
  float queued_share = 0;          ///< Of that time, how much the stepping thread stood ready without a core.
  std::int32_t local_ranks = 1;
  std::int32_t host_cores = 1;
  std::int32_t threads = 1;
  std::int32_t gpus = 0;            ///< On this host; 0 when training on the CPU.
  std::int32_t gpu_node = -1;       ///< The NUMA node of this rank's GPU, where that is known.
  std::int32_t replicas = 1;        ///< How many groups like this one make each step together.
  std::uint32_t micro_batches = 0;  ///< In a pipeline's last step that had any; 0 where the group is no pipeline.
  bool has_replica = false;
  bool shards_optimizer = false;
  bool has_wire = false;    ///< Whether a narrower `wire_type` would shrink the traffic.
  bool overlaps = false;    ///< Whether the program calls `begin`.
  bool times_data = false;  ///< Whether it marks its waits for data. If not, they count as compute.
};

/// A copy of a `group_record`, which a report is made from.
struct rank_record {
  rank_facts facts;
  std::string host;
  std::string setting;  ///< Devices, transport and the program's note.
  std::string sparse_parameter;
  std::vector<step_sample> samples;
  std::vector<step_span> timeline;
  group_identity group{};
  std::string group_label{};
  int rank = 0;        ///< In the job.
  std::string cpus{};  ///< Those that the stepping thread may use, as "0-3,8".
  std::array<std::uint64_t, most_timed_models> steps_of_model{};  ///< It does not travel: each model gets a record.
};

/// Thread-safe.
class group_record {
 public:
  group_record(const group_identity& group, const std::string& label, int rank) {
    known_.group = group;
    known_.group_label = label;
    known_.rank = rank;
  }

  step_timer& timer() noexcept { return timer_; }
  /// Once steps are timed.
  memory_kind device() const noexcept { return device_; }
  std::uint64_t group_id() const noexcept { return known_.group.id; }

  /// `own_bytes` is this rank's share of the transport's buffers, where that is known.
  void note_transport(std::string setting, int gpus, std::uint64_t own_bytes) {
    const std::lock_guard lock(mutex_);
    known_.setting = std::move(setting);
    known_.facts.gpus = gpus;
    transport_bytes_ = own_bytes;
  }

  void note_gpu_node(int node) {
    const std::lock_guard lock(mutex_);
    known_.facts.gpu_node = node;
  }

  /// The calling thread is the one that will step.
  LOCKSTEP_DETAIL_COLD void note_start(memory_kind device, int local_ranks, int host_cores, int threads) {
    const std::lock_guard lock(mutex_);
    device_ = device;
    known_.facts.local_ranks = local_ranks;
    known_.facts.host_cores = host_cores;
    known_.facts.threads = threads;
    known_.cpus = format_cpu_list(cpu_mask::allowed());
    stepping_thread_ = this_thread_id();
    at_start_ = read_clocks(stepping_thread_);
  }

  /// `longest_name` is of the parameters that `note_sparse` may name, so that it need not allocate.
  void note_replica(bool shards_optimizer, bool has_wire, std::size_t longest_name) {
    const std::lock_guard lock(mutex_);
    known_.facts.has_replica = true;
    known_.facts.shards_optimizer = shards_optimizer;
    known_.facts.has_wire = has_wire;
    known_.facts.sparse_bytes = 0;
    if (longest_name > known_.sparse_parameter.capacity()) known_.sparse_parameter.reserve(longest_name);
  }

  bool has_replica() const {
    const std::lock_guard lock(mutex_);
    return known_.facts.has_replica;
  }

  void note_sharded_table() {
    const std::lock_guard lock(mutex_);
    known_.facts.shards_optimizer |= !known_.facts.has_replica;
  }

  void note_overlap() {
    const std::lock_guard lock(mutex_);
    known_.facts.overlaps = true;
  }

  void note_replicas(int count) {
    const std::lock_guard lock(mutex_);
    known_.facts.replicas = count;
  }

  void note_micro_batches(std::size_t count) {
    const std::lock_guard lock(mutex_);
    known_.facts.micro_batches = static_cast<std::uint32_t>(count);
  }

  void note_replay() {
    const std::lock_guard lock(mutex_);
    ++known_.facts.replayed_steps;
  }

  void note_memory(std::uint64_t library_bytes, std::uint64_t device_bytes) {
    const std::lock_guard lock(mutex_);
    known_.facts.library_bytes = std::max(known_.facts.library_bytes, library_bytes);
    known_.facts.device_bytes = std::max(known_.facts.device_bytes, device_bytes);
  }

  /// `bytes` of gradients are nearly all zero. The largest of them is named, with its share of zeros.
  void note_sparse(std::uint64_t bytes, std::string_view largest, float zero_share) {
    const std::lock_guard lock(mutex_);
    known_.facts.sparse_bytes = bytes;
    if (bytes == 0) return;
    known_.sparse_parameter = largest;
    known_.facts.zero_share = zero_share;
  }

  /// With all steps that the device has finished.
  LOCKSTEP_DETAIL_COLD rank_record copy() {
    rank_record record;
    complete(record, timer_.read(record.samples, record.timeline));
    return record;
  }

  /// With the steps that the timer has read. Nothing while a step is in the way.
  LOCKSTEP_DETAIL_COLD std::optional<rank_record> glance() {
    rank_record record;
    const std::optional<step_counts> counts = timer_.glance(record.samples, record.timeline);
    if (!counts) return std::nullopt;
    complete(record, *counts);
    return record;
  }

 private:
  /// Seconds so far, by three clocks.
  struct clock_readings {
    double wall = 0;
    double process = 0;
    double queued = 0;
  };

  /// Adds the rest to a record that has its timings. Steps take the lock too, so no system call is made under it.
  LOCKSTEP_DETAIL_COLD void complete(rank_record& record, const step_counts& counts) const {
    std::unique_lock lock(mutex_);
    rank_record known = known_;
    known.facts.library_bytes += transport_bytes_;
    const int thread = stepping_thread_;
    const clock_readings start = at_start_;
    lock.unlock();
    known.samples.swap(record.samples);
    known.timeline.swap(record.timeline);
    record = std::move(known);
    record.host = this_host_name();
    record.steps_of_model = counts.of_model;
    rank_facts& facts = record.facts;
    facts.steps = counts.steps;
    facts.times_data = counts.times_data;
    const clock_readings now = thread != 0 ? read_clocks(thread) : start;
    const double passed = std::max(now.wall - start.wall, 1e-9);
    facts.busy_cores = static_cast<float>((now.process - start.process) / passed);
    facts.queued_share = static_cast<float>(std::max(now.queued - start.queued, 0.0) / passed);
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    facts.process_bytes = static_cast<std::uint64_t>(usage.ru_maxrss) * 1024;
  }

  LOCKSTEP_DETAIL_COLD static clock_readings read_clocks(int thread) {
    clock_readings now{monotonic_seconds()};
    timespec used{};
    ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    now.process = static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
    // Nanoseconds on a core, nanoseconds queued for one, and turns. Not every kernel has the file.
    const std::string line = read_system_file(concat("/proc/self/task/", thread, "/schedstat"));
    const std::vector<std::string_view> fields = split_text(line, ' ');
    if (fields.size() == 3) now.queued = static_cast<double>(parse_integer(fields[1]).value_or(0)) / 1e9;
    return now;
  }

  step_timer timer_;
  mutable std::mutex mutex_;
  rank_record known_;
  std::uint64_t transport_bytes_ = 0;
  memory_kind device_ = memory_kind::host;
  int stepping_thread_ = 0;
  clock_readings at_start_;
  /// The report's thread may hold the lock at a fork.
  fork_hook on_fork_{[this] { renew(mutex_); }};
};

}  // namespace lockstep::detail
