// One of two shared libraries that both hold the kernels. Each can connect, and use the other's connection.
#include <array>

#include "lockstep/cuda/cuda.cuh"

using world_user = double (*)(void* world);

/// Doubles (3, 4) into bf16 and returns the sum of squares.
extern "C" double use_world(void* world) {
  using namespace lockstep::detail;
  cuda_device& device = comm_of(*static_cast<lockstep::cuda::communicator*>(world)).device();
  struct numbers {
    double scale_then_squares = 2;
    std::array<float, 2> tensor{3, 4};
    std::array<lockstep::bfloat16, 2> flat{};
  } on_host;
  const cuda_memory memory = device.allocate(sizeof on_host);
  auto* const on_gpu = static_cast<numbers*>(memory.data());
  const slice tensor{&on_gpu->tensor, 2, lockstep::dtype::f32};
  const slice flat{&on_gpu->flat, 2, lockstep::dtype::bf16};
  device.enqueue(nullptr, [&] {
    device.store(on_gpu, &on_host, sizeof on_host);
    device.pack(only(tensor), flat, &on_gpu->scale_then_squares, pack_mode::assign);
    device.sum_of_squares(only(flat), &on_gpu->scale_then_squares);
    device.load(&on_host, on_gpu, sizeof on_host);
  });
  return on_host.scale_then_squares;
}

extern "C" double with_world(world_user user) {
  lockstep::job_options options;
  options.quiet = true;
  lockstep::job job(options);
  lockstep::cuda::communicator world = lockstep::cuda::connect(job);
  return user(&world);
}
