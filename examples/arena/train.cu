// Trains the arena model on a GPU for each rank. The kernels and the library's calls share the default stream.
#include <cstdio>
#include <lockstep/cuda/cuda.cuh>
#include <lockstep/lockstep.hpp>
#include <memory>
#include <stdexcept>
#include <vector>

#include "model.hpp"

namespace {

using namespace arena;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class Kernel>
__global__ void for_each_element(int count, Kernel kernel) {
  const auto i = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (i < count) kernel(i);
}

class gpu {
 public:
  float* allocate(std::size_t count) {
    float* data = nullptr;
    check(cudaMalloc(&data, count * sizeof(float)));
    return arrays_.emplace_back(data, cudaFree).get();
  }

  template <class Kernel>
  void launch(int count, const Kernel& kernel) {
    for_each_element<<<static_cast<unsigned>(count) / 256 + 1, 256>>>(count, kernel);
    check(cudaGetLastError());
  }

  std::vector<float> to_host(const float* data, std::size_t count) {
    std::vector<float> copy(count);
    check(cudaMemcpy(copy.data(), data, count * sizeof(float), cudaMemcpyDeviceToHost));
    return copy;
  }

 private:
  std::vector<std::unique_ptr<float, cudaError_t (*)(void*)>> arrays_;
};

void train(lockstep::job& job) {
  auto world = lockstep::cuda::connect(job);  // chooses the GPU, so it comes before any allocation
  model<gpu> m;
  lockstep::parameters list;
  for (std::size_t i = 0; i < tensors; ++i) {
    list.add(name(i), lockstep::device_view(m.w[i], size(i)),
             [&, i] { return lockstep::device_view(m.dw[i], size(i)); });
  }
  lockstep::data_parallel replica(world, list);
  const int rank = job.rank().value();
  for (int step = 0; step < steps; ++step) {
    m.forward(step, batch * rank / job.size(), batch * (rank + 1) / job.size());
    replica.begin(lockstep::mean_over(m.rows));
    for (std::size_t layer = layers; layer-- > 0;) {
      m.backward(layer);
      replica.ready(lockstep::slot(layer));
      replica.ready(lockstep::slot(layers + layer));
    }
    replica.finish();
    m.update(learning_rate);
  }
  world.check();
  if (rank == 0) std::printf("validation loss %.6g\n", m.validation_loss());
}

}  // namespace

int main(int argc, char** argv) { return lockstep::run(argc, argv, train); }
