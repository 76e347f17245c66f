// Captures and replays the graphs of cuda/cuda.cuh. Steps are templates, so that only their users compile the engine.
#pragma once

#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/engine/trainer.hpp"
#include "lockstep/detail/transport/nccl/transport.cuh"

namespace lockstep::detail {

struct step_graph {
  cudaStream_t stream = nullptr;
  std::uint64_t binding = 0;
  std::uint64_t id = 0;
  bool has_norm = false;
  std::shared_ptr<void> kept_memory;
  cuda_owner<cudaGraphExec_t> executable;
  mutable std::vector<const void*> gradients;  // as they were captured; empty once one has been reported
  mutable std::size_t next_gradient = 0;
};

inline void replay_calls(device_comm<cuda_device>& comm, cudaGraphExec_t graph, std::uint64_t id,
                         const call_options<cudaStream_t>& options) {
  cudaStream_t stream = stream_of(comm, options);
  if (comm.device().capturing(stream))
    comm.refuse("a replay cannot itself be captured; capture the step's calls instead");
  const auto launch_graph = [&] { check_cuda(cudaGraphLaunch(graph, comm.device().queue()), "launch a graph"); };
  const auto launch_in_order = [&](const call& /*made*/) {
    static_cast<nccl_transport&>(comm.transport()).launch_call(launch_graph);
  };
  comm.device().enqueue(stream, [&] {
    if (!comm.make(comm.group().call_of({purpose::user, options.site, id}, operation::replay, {}), launch_in_order))
      launch_graph();
  });
}

template <class Device>
step_result replay_step(trainer<Device>& replica, cudaGraphExec_t graph, std::uint64_t id,
                        const call_options<cudaStream_t>& options) {
  replica.reducer().require_idle("replay");
  replica.reducer().require_undropped();
  replica.bound().totals().pass_on_sigterm(stream_of(replica.comm(), options));
  replica.bound().drop_stale_state(stream_of(replica.comm(), options));
  replay_calls(replica.comm(), graph, id, options);
  return replica.end_replayed_step(stream_of(replica.comm(), options), options.site);
}

/// It looks at a few in each replay, which is meant to cost the host little. A program may take turns between two
/// graphs with gradients of their own, so it only warns.
inline void watch_gradients(const step_graph& graph, const bound_model& model, const any_comm& comm) {
  for (std::size_t looks = std::min<std::size_t>(graph.gradients.size(), 16); looks > 0; --looks) {
    const std::size_t index = graph.next_gradient++ % graph.gradients.size();
    if (model.entry(index).gradient.view().data() == graph.gradients[index]) continue;
    comm.warn("parameter '", model.entry(index).name,
              "' has moved or freed its gradient since the capture, and a replay still uses the old memory; keep it "
              "there, or capture the step again");
    return graph.gradients.clear();
  }
}

template <class Device>
step_result replay_step(trainer<Device>& replica, const step_graph& graph, call_options<cudaStream_t> options) {
  if (replica.bindings() != graph.binding)
    replica.comm().refuse("this step was captured before `rebind`; capture it again");
  watch_gradients(graph, replica.bound().model(), replica.comm());
  options.stream = options.stream.value_or(graph.stream);
  const step_result result = replay_step(replica, graph.executable.get(), graph.id, options);
  replica.current().has_norm = graph.has_norm;
  return result;
}

/// Ends a capture that has failed. CUDA promises nothing of a stream that has not been joined by then.
inline void discard_capture(cuda_device& device, cudaStream_t stream) noexcept {
  try {
    device.join(stream);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): an invalid capture takes no join, and needs none.
  }
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
  cudaGetLastError();
}

/// The library's stream is part of the capture from first to last, so that nothing runs on it meanwhile.
template <class Device>
cuda_owner<cudaGraph_t> capture(trainer<Device>& replica, cudaStream_t stream, const std::function<void()>& work) {
  device_comm<Device>& comm = replica.comm();
  make_current(comm.device().gpu());
  // Thread-local mode, because ranks may be threads, and must not spoil each other's captures.
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin a capture");
  cudaStream_t usual_stream = comm.stream();
  comm.set_stream(stream);
  try {
    comm.device().enqueue(stream, [] {});
    work();
    comm.device().join(stream);
  } catch (...) {
    discard_capture(comm.device(), stream);
    comm.set_stream(usual_stream);
    replica.reducer().abandon();
    throw;
  }
  comm.set_stream(usual_stream);
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamEndCapture(stream, &graph), "capture the step, which may neither wait for the GPU nor allocate");
  return cuda_owner<cudaGraph_t>(graph);
}

template <class Device>
step_graph capture_step(trainer<Device>& replica, cudaStream_t stream, const std::function<void()>& work) {
  device_comm<Device>& comm = replica.comm();
  if (stream == nullptr) comm.refuse("CUDA cannot capture the default stream; create a stream, and run the step on it");
  step_graph made{stream, replica.bindings(), 0, false, comm.device().keep_memory(), {}, {}, 0};
  replica.current().was_captured = false;
  const cuda_owner<cudaGraph_t> graph = capture(replica, stream, work);
  if (!replica.current().was_captured) {
    comm.refuse("captured_step saw no step; call `synchronize`, or `begin` and `finish`, inside it");
  }
  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaGraphInstantiateWithFlags(&executable, graph.get(), cudaGraphInstantiateFlagUseNodePriority),
             "instantiate a graph");
  made.executable.reset(executable);
  made.id = comm.group().log().last().running_hash;
  for (const parameter_entry& entry : replica.bound().model().entries().trained)
    made.gradients.push_back(entry.gradient.view().data());
  made.has_norm = replica.current().has_norm;
  return made;
}

}  // namespace lockstep::detail
