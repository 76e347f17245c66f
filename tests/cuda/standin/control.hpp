// What a test can ask of the stand-ins that it could not ask of CUDA or NCCL.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace standin {

/// The library's stream is the one of high priority.
enum class dropped_waits : std::uint8_t { none, by_library_stream, for_library_stream };

/// Whose calls of CUDA stand still while a call waits for a GPU.
enum class blocks : std::uint8_t { nobody, its_gpu, whole_process };

struct machine {
  int gpus = 4;            ///< With none, calls fail as they do without a driver.
  std::uint64_t seed = 1;  ///< Of the streams' delays, and the order within graphs.
  dropped_waits dropped = dropped_waits::none;
  int nccl_version = NCCL_VERSION_CODE;  ///< Before 2.23, NCCL launches on the calling thread.
  /// A kernel's first launch on a GPU waits for all of that GPU's work, and blocks the GPU meanwhile.
  /// CUDA_MODULE_LOADING=EAGER turns it off. Each `scoped_machine` starts with no kernel loaded.
  bool lazy_kernels = true;
  /// Unless `nobody`, cudaMalloc and cudaMallocHost wait for the current GPU's work.
  blocks allocations = blocks::its_gpu;
  /// cudaFree and cudaFreeHost always wait for the GPU.
  blocks frees = blocks::its_gpu;
  /// Frees wait for the process's other GPUs too, as when NCCL has mapped them.
  bool peers_mapped = false;
  /// A stream that holds this many operations blocks whoever adds one.
  std::size_t queue_depth = 1024;
  /// Whether the driver has cuStreamWriteValue32.
  bool stream_writes = true;
  /// By GPU. One beyond the list is "0000:<10 + its number>:00.0".
  std::vector<std::string> pci_bus_ids{};
};

/// Changes the machine while it lives. Make one only while no rank is running.
class scoped_machine {
 public:
  explicit scoped_machine(const machine& settings);
  ~scoped_machine();
  scoped_machine(const scoped_machine&) = delete;
  scoped_machine& operator=(const scoped_machine&) = delete;
};

/// What the calling thread has asked of CUDA and NCCL so far.
struct activity {
  std::size_t allocations = 0;              ///< Of memory, streams and events, and frees of memory.
  std::size_t host_waits = 0;               ///< Synchronisations of any kind, and queries of a stream.
  std::size_t device_waits = 0;             ///< Those that wait for the whole GPU.
  const void* largest_reduction = nullptr;  ///< The buffer of the largest all-reduce.
  std::size_t largest_reduction_bytes = 0;
  std::size_t kernels = 0;                 ///< Launches and memsets, without NCCL's own.
  std::size_t collectives = 0;             ///< Calls of NCCL that move data.
  std::size_t nccl_launches = 0;           ///< Outermost groups, and calls outside any.
  std::size_t registered_collectives = 0;  ///< Those whose buffer lies in registered memory.
  std::size_t unaligned_collectives = 0;   ///< Reductions with a buffer that is off a 16-byte boundary.
  std::size_t nccl_threads = 0;            ///< Those that NCCL made, each for one call or group.
  std::size_t lazy_loads = 0;              ///< Launches that had to load their kernel.
  std::size_t pointer_queries = 0;
  int open_ranges = 0;
  std::size_t ranges = 0;
};
activity& this_thread();

/// Over the whole process.
struct census {
  int allocations = 0;    ///< Live.
  int communicators = 0;  ///< Live.
  int aborted = 0;
  int destroyed = 0;
};
census take_census();

/// Connects the current GPU's communicators for collectives, so that not even the first waits on the host for peers.
void connect_ahead();

/// Gives the current GPU's communicators an asynchronous error, and stops their work.
void break_network(ncclResult_t result);

/// The process's next send ends in garbage, which its receiver takes for the message: an aborted kernel of NCCL's
/// copies nothing, and still tells its peers that it has. Once that launch is done, the process is killed.
void die_in_next_send();

/// While it lives, other threads' calls on the current GPU block, as they do behind a kernel that is being loaded.
/// So does a thread's first cudaSetDevice for that GPU.
class driver_lock {
 public:
  explicit driver_lock(blocks reach = blocks::its_gpu);
  ~driver_lock();
  driver_lock(const driver_lock&) = delete;
  driver_lock& operator=(const driver_lock&) = delete;
};

/// For a test to wait on: the calls that hold a driver lock, and those that stand behind one or behind a full queue.
int driver_locks_held();
int calls_blocked();

/// Gives the current GPU a sticky error, as a kernel's bad access does. The end of a `scoped_machine` clears it.
void fault_gpu();

}  // namespace standin
