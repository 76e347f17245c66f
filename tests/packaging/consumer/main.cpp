// Someone else's program: its own tensor type, and one step on two ranks that it starts itself.
#include <cstdio>
#include <lockstep/lockstep.hpp>

struct pair_tensor {
  std::array<float, 2> values;
};

template <>
struct lockstep::tensor_traits<pair_tensor> {
  static auto view(pair_tensor& t) { return lockstep::host_view(t.values.data(), t.values.size()); }
};

int main(int argc, char** argv) {
  lockstep::job_options options;
  options.ranks = 2;
  return lockstep::run(argc, argv, options, [](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    const float mine = world.rank() == 0 ? 1 : 5;
    pair_tensor weight{{mine, mine}};
    pair_tensor gradient{{mine, -mine}};
    lockstep::parameters parameters;
    parameters.add("weight", weight, gradient);
    lockstep::data_parallel replica(world, parameters);
    replica.synchronize(lockstep::mean_over(world.rank() == 0 ? 3 : 1));
    if (world.rank() == 1) {
      std::printf("%d ranks: weight %g, gradient %g\n", world.size(), weight.values[0], gradient.values[0]);
    }
  });
}
