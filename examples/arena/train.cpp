// Trains the arena model on the CPU. Ten of these lines make it data-parallel; docs/arena.md shows which.
#include <cstdio>
#include <lockstep/lockstep.hpp>
#include <vector>

#include "model.hpp"

using namespace arena;

class cpu {
 public:
  float* allocate(std::size_t count) { return arrays_.emplace_back(count).data(); }

  template <class Kernel>
  void launch(int count, const Kernel& kernel) {
    for (int i = 0; i < count; ++i) kernel(i);
  }

  std::vector<float> to_host(const float* data, std::size_t count) { return {data, data + count}; }

 private:
  std::vector<std::vector<float>> arrays_;
};

int main() {
  lockstep::job job;
  model<cpu> m;
  lockstep::parameters list;
  for (std::size_t i = 0; i < tensors; ++i)
    list.add(name(i), lockstep::host_view(m.w[i], size(i)), [&, i] { return lockstep::host_view(m.dw[i], size(i)); });
  lockstep::data_parallel replica(lockstep::host::connect(job), list);
  const double before = m.validation_loss();
  for (int step = 0; step < steps; ++step) {
    m.forward(step, batch * job.rank().value() / job.size(), batch * (job.rank().value() + 1) / job.size());
    replica.begin(lockstep::mean_over(m.rows));
    for (std::size_t layer = layers; layer-- > 0;) {
      m.backward(layer);
      for (const std::size_t i : {layer, layers + layer}) replica.ready(lockstep::slot(i));
    }
    replica.finish();
    m.update(learning_rate);
  }
  std::printf("validation loss %.6g, then %.6g\n", before, m.validation_loss());
}
