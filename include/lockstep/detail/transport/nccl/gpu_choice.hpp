// Which GPU a rank takes, and which processors with it.
#pragma once

#include <nccl.h>

#include <array>
#include <map>
#include <string>
#include <vector>

#include "lockstep/cuda/options.hpp"
#include "lockstep/detail/device/cuda/runtime.hpp"
#include "lockstep/detail/group/group.hpp"
#include "lockstep/detail/launch/gpu_placement.hpp"
#include "lockstep/detail/launch/rank_affinity.hpp"
#include "lockstep/detail/transport/nccl/gpu_survivor.hpp"

namespace lockstep::detail {

inline int count_visible_gpus(const group& ranks) {
  int count = 0;  // Left unwritten when there is no driver.
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  throw error(error_kind::system, ranks.job_rank(),
              concat("no GPU is usable (", status == cudaSuccess ? "none is visible" : cudaGetErrorString(status),
                     "); check the driver and CUDA_VISIBLE_DEVICES, or train on the CPU"));
}

/// The GPU of a communicator that is fit to be borrowed.
inline int gpu_of_borrowed(const group& ranks, const cuda::options& options) {
  int size = 0;
  int rank = 0;
  int gpu = 0;
  if (ncclCommCount(options.nccl, &size) != ncclSuccess || ncclCommUserRank(options.nccl, &rank) != ncclSuccess ||
      ncclCommCuDevice(options.nccl, &gpu) != ncclSuccess) {
    throw error(error_kind::usage, ranks.job_rank(),
                "the borrowed NCCL communicator is not ready; finish its initialisation first");
  }
  if (size != ranks.size() || ranks.rank() != rank) {
    throw error(error_kind::usage, ranks.job_rank(),
                concat("the borrowed NCCL communicator is rank ", rank, " of ", size, ", but this is rank ",
                       ranks.rank(), " of ", ranks.size(), "; lend one with the job's ranks, or none"));
  }
  if (options.device >= 0 && options.device != gpu) {
    throw error(error_kind::usage, ranks.job_rank(),
                concat("the borrowed NCCL communicator is on GPU ", gpu, ", not ", options.device,
                       "; leave options.device unset"));
  }
  return gpu;
}

inline int choose_gpu(const group& ranks, const cuda::options& options) {
  const int visible = count_visible_gpus(ranks);
  if (options.nccl != nullptr) return gpu_of_borrowed(ranks, options);
  // Processes that see one GPU each may see different ones. Threads cannot.
  if (options.device < 0 && visible == 1 && !ranks.membership().ranks_are_threads()) return 0;
  const int gpu = options.device >= 0 ? options.device : ranks.membership().device_slot();
  if (gpu < visible) return gpu;
  throw error(
      error_kind::launch, ranks.job_rank(),
      concat("needs GPU ", gpu, " but sees ", counted(visible, "GPU"),
             options.device >= 0 ? "; lower options.device" : "; start at most one rank for each GPU of a host"));
}

/// `choose_gpu` for a job's own communicator, in a process that may have been in other jobs.
LOCKSTEP_DETAIL_COLD inline int take_gpu(const group& ranks, const cuda::options& options) {
  const auto survival = gpu_survivor::of(ranks);
  if (!survival) return choose_gpu(ranks, options);
  if (options.nccl != nullptr) {
    ranks.refuse(
        "a job with a borrowed NCCL communicator cannot go on without a rank, since the ranks that remain need a new "
        "one; leave options.nccl unset, or leave out --min-ranks");
  }
  survival->clear_last_job(ranks);
  const int gpu = choose_gpu(ranks, options);
  survival->note_choice(ranks, gpu);
  return gpu;
}

/// By its PCI address, which neither CUDA_VISIBLE_DEVICES nor CUDA's order of GPUs changes. -1 if unknown.
inline int node_of_gpu(int gpu) {
  std::array<char, 32> address{};
  if (cudaDeviceGetPCIBusId(address.data(), static_cast<int>(address.size()) - 1, gpu) == cudaSuccess) {
    return node_of_device(address.data());
  }
  cudaGetLastError();
  return -1;
}

/// Two exchanges. Fills `host` with the ranks on this one, and returns which of them this is.
LOCKSTEP_DETAIL_COLD inline std::size_t gather_host(group& ranks, const gpu_rank& own, std::vector<gpu_rank>& host) {
  const std::uint64_t here = introduce(ranks.membership().launch()).host;
  wire_writer out;
  out.put(here)
      .put(ranks.rank())
      .put_text(format_cpu_list(own.usable))
      .put(own.node)
      .put(own.cores)
      .put(own.chosen_threads);
  dealt_texts by_host;
  std::map<std::uint64_t, std::size_t> place_of_host;
  for (const std::string& part : ranks.gather(operation::connect, {}, out.bytes())) {
    const std::size_t place =
        place_of_host.emplace(wire_reader(part).get<std::uint64_t>(), place_of_host.size()).first->second;
    by_host.texts.resize(place_of_host.size());
    by_host.texts[place].append(part, sizeof here);
    by_host.of_member.push_back(place);
  }
  const std::string neighbours = ranks.scatter(operation::connect, {}, by_host);
  std::size_t self = 0;
  for (wire_reader in(neighbours); !in.done();) {
    if (in.get<int>() == ranks.rank()) self = host.size();
    host.push_back({parse_cpu_list(in.get_text()), in.get<int>(), in.get<int>(), in.get<int>()});
  }
  return self;
}

/// On every rank of the job. The first call blocks, and moves the rank until it leaves the job. Call it before CUDA and
/// NCCL start their threads and pin memory, so that those lie on the GPU's node too.
LOCKSTEP_DETAIL_COLD inline void move_near_gpu(group& ranks, int gpu) {
  const int node = node_of_gpu(gpu);
  ranks.record()->note_gpu_node(node);
  const membership& member = ranks.membership();
  const auto affinity =
      ranks.job().shared<rank_affinity>("affinity", member.launch().launcher, member.ranks_are_threads());
  if (!affinity->take_turn()) return;
  ranks.job().exit_hooks().keep(affinity);
  const gpu_rank own{affinity->usable(), may_bind() ? node : -1, member.cores(), affinity->chosen_threads()};
  std::vector<gpu_rank> host;
  const std::size_t self = gather_host(ranks, own, host);
  const std::vector<int> cpus = place_near_gpu(read_topology(own.usable), host, self);
  if (cpus.empty() || !affinity->move_to(cpus)) return;
  ranks.job().membership().note_move(node, std::max(static_cast<int>(cpus.size()), own.chosen_threads));
}

}  // namespace lockstep::detail
