// What the step report knows of a rank besides its timings. The layers that learn each fact write it here.
#pragma once

#include <cstdint>
#include <string>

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
  std::int32_t gpus = 0;  ///< On this host; 0 when training on the CPU.
  bool has_replica = false;
  bool shards_optimizer = false;
  bool has_wire = false;  ///< Whether a narrower `wire_type` would shrink the traffic.
  bool overlaps = false;  ///< Whether the program calls `begin`.
};

/// Seconds so far, by three clocks.
struct clock_readings {
  double wall = 0;
  double process = 0;
  double queued = 0;
};

struct training_facts {
  rank_facts numbers;
  std::string devices;
  std::string transport;
  std::string sparse_parameter;
  std::uint64_t transport_bytes = 0;  ///< This rank's share of the transport's own buffers, where that is known.
  std::string scheduler_file;         ///< Of the thread that set training up.
  clock_readings at_start;
};

}  // namespace lockstep::detail
