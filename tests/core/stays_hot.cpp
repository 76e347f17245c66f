// Only compiled, by the `hot` stage of CI. GCC must not take the program's code after any set-up call for cold, and so
// optimise it for size; see LOCKSTEP_DETAIL_OPAQUE.
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"

extern "C" void training_loop();

void after_every_set_up_call(int argc, char** argv, lockstep::parameters& parameters) {
  lockstep::job_options options;
  options.ranks = lockstep::available_cores() + lockstep::available_gpus();
  lockstep::job job(argc, argv, options);
  const auto world = lockstep::host::connect(job);
  const auto group = world.split(job.rank().value());
  lockstep::data_parallel replica(group, parameters);
  replica.rebind(parameters);
  const lockstep::batch_sampler sampler(group, 1000, 10);
  const lockstep::sparse_reducer reducer(group, "rows", 10, 1);
  const lockstep::sharded_table table(group, "rows", 10, 1);
  const lockstep::shared_batch_norm layer(group, 1);
  lockstep::checkpoint state(group, "folder");
  state.load();
  state.save();
  replica.report();
  lockstep::shared_seed(group);
  lockstep::mark_step(world, 1);
  world.check();
  training_loop();
}
