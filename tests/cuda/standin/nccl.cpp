// NCCL's host side. On a non-blocking communicator a helper thread does each call's work. It starts only at the first
// poll, so an event recorded too early never covers the work, and a second call before then is always refused.
#include <array>
#include <string_view>
#include <utility>

#include "cuda/standin/internals.hpp"
#include "cuda/standin/nccl_endpoint.hpp"

struct ncclComm {
  std::shared_ptr<standin::endpoint> peers;
  bool blocking = true;
  bool has_launch_thread = true;
  std::atomic<int> callers{0};
  std::atomic<bool> connects_inline{false};
  std::atomic<ncclResult_t> failure{ncclSuccess};
  bool in_progress = false;
  std::atomic<bool> helper_is_done{false};
  std::function<ncclResult_t()> helper_work;
  std::thread helper;
  std::map<const char*, std::size_t> registered;

  std::shared_ptr<int> work_token = std::make_shared<int>();  ///< Shared with queued work and with graphs.
  std::weak_ptr<int> work_left = work_token;
  std::deque<std::shared_ptr<standin::marker>> launches;  ///< The latest, outside graphs.
  std::weak_ptr<standin::capture> last_capture;
  std::set<std::size_t> last_nodes;
};

namespace standin {
namespace {

/// CUDA queues about a thousand operations, and a call of NCCL takes several with those around it.
constexpr std::size_t queued_launches = 128;
constexpr int first_version_with_launch_thread = 22300;
/// ncclMemAlloc's pointer lies this far into a block of CUDA's, so that cudaFree refuses it.
constexpr std::size_t own_memory_offset = 256;

struct nccl_state {
  std::mutex mutex;
  std::uint64_t ids_issued = 0;
  std::map<std::uint64_t, std::shared_ptr<fabric>> unused_ids;
  std::map<ncclComm_t, std::shared_ptr<ncclComm>> live;
  std::set<void*> own_memory;
  census ended;
};

/// Never destroyed, since a program may exit while a thread is inside NCCL.
nccl_state& nccl() {
  static auto* const state = new nccl_state;
  return *state;
}

std::shared_ptr<ncclComm> find_live(ncclComm_t handle) {
  const std::lock_guard lock(nccl().mutex);
  const auto found = nccl().live.find(handle);
  if (found == nccl().live.end()) stop_test("a communicator was used after its end");
  return found->second;
}

/// Lives as long as a thread is in a call on a communicator.
class handle_use {
 public:
  explicit handle_use(ncclComm_t handle) : used_(find_live(handle)) {
    if (++used_->callers > 1) stop_test("two threads are in calls on one communicator");
  }
  handle_use(const handle_use&) = delete;
  handle_use& operator=(const handle_use&) = delete;
  ~handle_use() { --used_->callers; }

 private:
  runtime_scope scope_;
  std::shared_ptr<ncclComm> used_;
};

struct open_group {
  int depth = 0;
  ncclComm_t handle = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<transfer> transfers;
};
thread_local open_group group;

std::string_view nccl_variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

ncclResult_t readiness_of(const ncclComm& comm) {
  return comm.in_progress && comm.failure == ncclSuccess ? ncclInvalidArgument : comm.failure.load();
}

ncclResult_t run_on_gpu_of(const ncclComm& comm, const std::function<ncclResult_t()>& step) {
  const int callers_gpu = std::exchange(current_gpu, comm.peers->gpu());
  const ncclResult_t result = step();
  current_gpu = callers_gpu;
  return result;
}

ncclResult_t start(ncclComm& comm, bool is_inline, std::function<ncclResult_t()> step) {
  if (is_inline) return run_on_gpu_of(comm, step);
  ++this_thread().nccl_threads;
  comm.helper_work = std::move(step);
  comm.in_progress = true;
  return ncclInProgress;
}

ncclResult_t poll(ncclComm& comm) {
  if (comm.helper_work) {
    comm.helper = std::thread([&comm, step = std::exchange(comm.helper_work, nullptr)] {
      if (const ncclResult_t result = run_on_gpu_of(comm, step); result != ncclSuccess) comm.failure = result;
      comm.helper_is_done = true;
    });
    return ncclInProgress;
  }
  if (comm.helper_is_done.exchange(false)) {
    comm.helper.join();
    comm.in_progress = false;
  }
  return comm.in_progress && comm.failure == ncclSuccess ? ncclInProgress : comm.failure.load();
}

/// Runs after the communicator's earlier launches, on whatever stream they are.
ncclResult_t put_on_stream(ncclComm& comm, cudaStream_t stream, const std::vector<transfer>& transfers) {
  work run = [peers = comm.peers, transfers, token = comm.work_token] { peers->run(transfers); };
  api_call call;
  if (stream->capture) {
    if (comm.last_capture.lock() == stream->capture)
      stream->last_nodes.insert(comm.last_nodes.begin(), comm.last_nodes.end());
    if (enqueue(stream, std::move(run)) != cudaSuccess) return ncclUnhandledCudaError;
    comm.last_capture = stream->capture;
    comm.last_nodes = stream->last_nodes;
    return ncclSuccess;
  }
  if (comm.launches.size() == queued_launches) {
    call.lock.unlock();
    comm.launches.front()->wait();
    comm.launches.pop_front();
    call.lock.lock();
  }
  const auto before = comm.launches.empty() ? nullptr : comm.launches.back();
  const auto end = std::make_shared<marker>();
  const cudaError_t status = enqueue(stream, [before, run = std::move(run), end] {
    if (before) before->wait();
    run();
    end->reach();
  });
  if (status != cudaSuccess) return ncclUnhandledCudaError;
  comm.launches.push_back(end);
  return ncclSuccess;
}

ncclResult_t launch_group(ncclComm& comm) {
  const open_group closed = std::exchange(group, {});
  if (closed.transfers.empty()) return ncclSuccess;
  ++this_thread().nccl_launches;
  const bool connects = !comm.peers->is_connected(closed.transfers);
  return start(comm, comm.blocking || (!comm.has_launch_thread && !connects), [&comm, closed, connects] {
    comm.connects_inline = connects && comm.blocking;
    if (!comm.peers->connect(closed.transfers)) return ncclInternalError;
    comm.connects_inline = false;
    return put_on_stream(comm, closed.stream, closed.transfers);
  });
}

lockstep::dtype dtype_from(ncclDataType_t type) {
  using lockstep::dtype;
  constexpr std::array types{dtype::i8,  dtype::u8,  dtype::i32, dtype::u32, dtype::i64,
                             dtype::u64, dtype::f16, dtype::f32, dtype::f64, dtype::bf16};
  return types.at(type);
}

bool is_registered(const ncclComm& comm, const void* data) {
  const auto* const address = static_cast<const char*>(data);
  const auto after = comm.registered.upper_bound(address);
  return after != comm.registered.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

/// Checks the buffers that this rank uses, and counts the call.
ncclResult_t accept(const ncclComm& comm, transfer& next) {
  const int rank = comm.peers->rank();
  const int ranks = comm.peers->size();
  if (next.root >= ranks) return ncclInvalidArgument;
  bool is_aligned = true;
  next.registered = true;
  for (const auto& [data, bytes] : {std::pair<const void*, std::size_t>(next.from, next.bytes_read(rank, ranks)),
                                    std::pair<const void*, std::size_t>(next.to, next.bytes_written(rank, ranks))}) {
    if (bytes == 0) continue;
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    if (!is_reachable(data, bytes) || address % size_of(next.type) != 0) return ncclInvalidArgument;
    is_aligned = is_aligned && address % 16 == 0;
    next.registered = next.registered && is_registered(comm, data);
  }
  ++this_thread().collectives;
  if (next.registered) ++this_thread().registered_collectives;
  if (next.is_reduction() && !is_aligned) ++this_thread().unaligned_collectives;
  return ncclSuccess;
}

cudaStream_t stream_named(cudaStream_t stream) {
  const api_call call;
  return resolve(stream);
}

ncclResult_t add(ncclComm_t handle, cudaStream_t stream, transfer next) {
  const handle_use use(handle);
  if (next.kind == transfer_kind::all_reduce && next.bytes() >= this_thread().largest_reduction_bytes) {
    this_thread().largest_reduction = next.to;
    this_thread().largest_reduction_bytes = next.bytes();
  }
  if (const ncclResult_t state = readiness_of(*handle); state != ncclSuccess) return state;
  stream = stream_named(stream);
  if (!handle->work_token || stream->gpu != handle->peers->gpu()) return ncclInvalidArgument;
  if (next.count != 0) {
    const ncclResult_t result = run_on_gpu_of(*handle, [&] { return accept(*handle, next); });
    if (result != ncclSuccess) return result;
    if (group.handle != nullptr && (group.handle != handle || group.stream != stream))
      stop_test("a group over several communicators or streams is not modelled");
    group.handle = handle;
    group.stream = stream;
    group.transfers.push_back(next);
  }
  return group.depth > 0 ? ncclSuccess : launch_group(*handle);
}

/// Waits for the communicator's work, and for the end of every graph that captured some.
ncclResult_t flush(const ncclComm& comm) {
  while (!comm.work_left.expired()) std::this_thread::sleep_for(std::chrono::microseconds(200));
  comm.peers->close();
  return ncclSuccess;
}

/// Within one process NCCL leaves all of this to the last rank. Here every rank waits, as processes do.
ncclResult_t release(ncclComm& comm) {
  comm.work_token.reset();
  flush(comm);
  comm.peers->wait_for_peers_to_close();
  return ncclSuccess;
}

void forget_handle(ncclComm_t handle, int census::* tally) {
  const std::lock_guard lock(nccl().mutex);
  nccl().live.erase(handle);
  ++(nccl().ended.*tally);
}

std::shared_ptr<fabric> fabric_of(const fabric::address& place) {
  if (place.process != ::getpid()) return fabric::open(place);
  const std::lock_guard lock(nccl().mutex);
  const auto found = nccl().unused_ids.find(place.serial);
  return found == nccl().unused_ids.end() ? nullptr : found->second;
}

ncclResult_t meet_peers(ncclComm& comm, const fabric::address& place) {
  const bool met = comm.peers->wait_for_all_to_join();
  const std::lock_guard lock(nccl().mutex);
  if (place.process == ::getpid()) nccl().unused_ids.erase(place.serial);
  if (!met) return ncclInternalError;
  return comm.peers->finds_a_shared_gpu() ? ncclInvalidUsage : ncclSuccess;
}

}  // namespace

census take_census() {
  const api_call call;
  const std::lock_guard lock(nccl().mutex);
  census now = nccl().ended;
  now.allocations = static_cast<int>(runtime().allocations.size());
  now.communicators = static_cast<int>(nccl().live.size());
  return now;
}

void connect_ahead() {
  const std::lock_guard lock(nccl().mutex);
  for (const auto& [handle, comm] : nccl().live) {
    if (comm->peers->gpu() == current_gpu) comm->peers->connect_ahead();
  }
}

void die_in_next_send() { endpoint::spoils_sends = true; }

void break_network(ncclResult_t result) {
  const std::lock_guard lock(nccl().mutex);
  for (const auto& [handle, comm] : nccl().live) {
    if (comm->peers->gpu() != current_gpu) continue;
    comm->failure = result;
    comm->peers->cut();
  }
}

}  // namespace standin

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array names{"ncclSuccess",         "ncclUnhandledCudaError", "ncclSystemError", "ncclInternalError",
                             "ncclInvalidArgument", "ncclInvalidUsage",       "ncclRemoteError", "ncclInProgress"};
  return names.at(result);
}

const char* ncclGetLastError(ncclComm_t /*handle*/) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  const standin::api_call call;
  *version = standin::runtime().settings.nccl_version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  using namespace standin;
  const runtime_scope scope;
  const std::lock_guard lock(nccl().mutex);
  const std::uint64_t serial = ++nccl().ids_issued;
  const auto& made = nccl().unused_ids[serial] = fabric::create(serial);
  *id = {};
  lockstep::detail::store_unaligned(id, fabric::address{::getpid(), made->descriptor(), serial});
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  using namespace standin;
  const runtime_scope scope;
  if (rank < 0 || rank >= ranks || ranks > fabric::max_ranks) return ncclInvalidArgument;
  const auto place = lockstep::detail::load_unaligned<fabric::address>(&id);
  const std::shared_ptr<fabric> links = fabric_of(place);
  if (!links) return ncclSystemError;
  int version = 0;
  ncclGetVersion(&version);
  const std::string_view blocking = nccl_variable("NCCL_COMM_BLOCKING");
  const std::uint64_t host = std::hash<std::string_view>()(nccl_variable("NCCL_HOSTID"));
  const auto made = std::make_shared<ncclComm>();
  made->peers = std::make_shared<endpoint>(links, rank, ranks, host, current_gpu);
  made->blocking = blocking == "1" || (blocking != "0" && (config == nullptr || config->blocking != 0));
  made->has_launch_thread = version >= first_version_with_launch_thread;
  {
    const std::lock_guard lock(nccl().mutex);
    nccl().live[made.get()] = made;
  }
  *handle = made.get();
  return start(*made, made->blocking, [&comm = *made, place] { return meet_peers(comm, place); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* ranks) {
  const standin::handle_use use(handle);
  *ranks = handle->peers->size();
  return standin::readiness_of(*handle);
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  const standin::handle_use use(handle);
  *rank = handle->peers->rank();
  return standin::readiness_of(*handle);
}

ncclResult_t ncclCommCuDevice(ncclComm_t handle, int* gpu) {
  const standin::handle_use use(handle);
  *gpu = handle->peers->gpu();
  return standin::readiness_of(*handle);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* status) {
  const standin::handle_use use(handle);
  *status = standin::poll(*handle);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  const standin::handle_use use(handle);
  if (const ncclResult_t state = standin::readiness_of(*handle); state != ncclSuccess) return state;
  if (!std::exchange(handle->work_token, nullptr)) return ncclInvalidArgument;
  return standin::start(*handle, handle->blocking, [handle] { return standin::flush(*handle); });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  using namespace standin;
  const handle_use use(handle);
  if (const ncclResult_t state = readiness_of(*handle); state != ncclSuccess) return state;
  forget_handle(handle, &census::destroyed);
  return release(*handle);
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  using namespace standin;
  const runtime_scope scope;
  const std::shared_ptr<ncclComm> comm = find_live(handle);
  // NCCL promises nothing here either, but an abort is the only way out of a blocking connect.
  if (comm->callers > 0 && !comm->connects_inline) stop_test("an abort freed a communicator under a thread's call");
  forget_handle(handle, &census::aborted);
  comm->peers->abort();
  while (comm->callers > 0) std::this_thread::yield();
  if (comm->helper.joinable()) comm->helper.join();
  return release(*comm);
}

ncclResult_t ncclMemAlloc(void** data, std::size_t bytes) {
  using namespace standin;
  const runtime_scope scope;
  char* block = nullptr;
  if (cudaMalloc(&block, own_memory_offset + bytes) != cudaSuccess) return ncclUnhandledCudaError;
  *data = block + own_memory_offset;
  const std::lock_guard lock(nccl().mutex);
  nccl().own_memory.insert(*data);
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* data) {
  using namespace standin;
  if (data == nullptr) return ncclSuccess;
  {
    const std::lock_guard lock(nccl().mutex);
    if (nccl().own_memory.erase(data) == 0) stop_test("ncclMemFree got memory that is not ncclMemAlloc's");
  }
  return unmap(static_cast<char*>(data) - own_memory_offset) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclCommRegister(ncclComm_t handle, void* data, std::size_t bytes, void** registration) {
  using namespace standin;
  const handle_use use(handle);
  if (const ncclResult_t state = readiness_of(*handle); state != ncclSuccess) return state;
  return run_on_gpu_of(*handle, [&] {
    if (!is_reachable(data, bytes)) return ncclInvalidArgument;
    handle->registered[static_cast<const char*>(data)] = bytes;
    *registration = data;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t handle, void* registration) {
  const standin::handle_use use(handle);
  return handle->registered.erase(static_cast<const char*>(registration)) == 1 ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclGroupStart() {
  ++standin::group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  using namespace standin;
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0 || group.handle == nullptr) return ncclSuccess;
  const handle_use use(group.handle);
  return launch_group(*group.handle);
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t handle, cudaStream_t stream) {
  return standin::add(handle, stream,
                      {standin::transfer_kind::all_reduce, from, to, count, standin::dtype_from(type), op});
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t handle, cudaStream_t stream) {
  return standin::add(handle, stream,
                      {standin::transfer_kind::reduce, from, to, count, standin::dtype_from(type), op, root});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t handle, cudaStream_t stream) {
  return standin::add(handle, stream,
                      {standin::transfer_kind::reduce_scatter, from, to, count, standin::dtype_from(type), op});
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return standin::add(handle, stream,
                      {standin::transfer_kind::broadcast, from, to, count, standin::dtype_from(type), ncclSum, root});
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t handle,
                           cudaStream_t stream) {
  return standin::add(handle, stream, {standin::transfer_kind::all_gather, from, to, count, standin::dtype_from(type)});
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return standin::add(handle, stream,
                      {standin::transfer_kind::send, from, nullptr, count, standin::dtype_from(type), ncclSum, peer});
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return standin::add(handle, stream,
                      {standin::transfer_kind::receive, nullptr, to, count, standin::dtype_from(type), ncclSum, peer});
}
