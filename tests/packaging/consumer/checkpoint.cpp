// Saves a checkpoint and a weight file in the current folder, and reads both back.
#include <lockstep/checkpoint/checkpoint.hpp>
#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/lockstep.hpp>
#include <stdexcept>
#include <vector>

int main(int argc, char** argv) {
  return lockstep::run(argc, argv, lockstep::job_options{}, [](lockstep::job& job) {
    auto world = lockstep::host::connect(job);
    std::vector<float> weight{1, 2};
    std::vector<float> copy(2);
    lockstep::checkpoint state(world, "saved");
    state.add({"weight", weight});
    state.save();
    lockstep::save_safetensors("weights.safetensors", {{"weight", weight}});
    lockstep::load_safetensors("weights.safetensors", {{"weight", copy}});
    if (!state.load() || copy != weight) throw std::runtime_error("what was saved did not come back");
  });
}
