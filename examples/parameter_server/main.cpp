// Trains mlp's model with its first layer on a server. server.hpp and worker.hpp have the remote calls; this file has
// the loop round them, and the files.
#include <array>
#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

#include "common/connect.hpp"
#include "common/epochs.hpp"
#include "common/launch.hpp"
#include "mlp/shared_dataset.hpp"
#include "parameter_server/server.hpp"
#include "parameter_server/worker.hpp"
#ifdef TRAINER_HAS_MPI
#include "lockstep/mpi/communicator.hpp"
#endif

namespace parameter_server {
namespace {

/// Returns the exit status. Every rank must call it.
template <class Transport>
int train(const lockstep::communicator<Transport>& world, const mlp::settings& chosen, autograd::device& cpu) {
  const trainer::options& shared = chosen.shared;
  trainer::require_same_flags(world, shared);
  const bool is_server = world.rank() == server_rank;
  const auto peers = world.split(is_server ? 0 : 1);  // the server alone, or all workers

  // Rank 0 reads --init and writes --save, so it has room for the workers' layers too.
  mlp::network model(cpu, mlp::architecture(chosen.hidden), *mlp::shared_dataset(world, shared), chosen.precision);
  const mlp::range rest{1, model.layers()};
  const auto copy_rest_from = [&](lockstep::global_rank root) {
    for (const lockstep::named_view& each : mlp::weights_of(model, rest)) world.broadcast(each.view, root);
  };
  mlp::draw_weights(model, is_server ? mlp::range{0, model.layers()} : rest, shared.seed);
  if (is_server) mlp::require_no_further_layer(chosen);
  mlp::load_network(world.job(), chosen, model);
  copy_rest_from(server_rank);
  model_part own(model, is_server ? mlp::range{0, 1} : rest, shared);

  // From here on the server answers calls, on threads of the service.
  const remote::service service(world, is_server ? server_functions(cpu, own) : remote::registry());
  std::optional<worker<Transport>> work;
  if (!is_server) work.emplace(service, peers, model, own, chosen.step);

  // The first of the peers saves and loads for all of them, so a checkpoint suits any number of ranks.
  trainer::training_hooks hooks;
  lockstep::checkpoint state = trainer::open_checkpoint(world, shared);
  if (own.optimizer().rule() == autograd::method::adam) state.add_value("adam.steps", own.optimizer().steps());
  if (peers.rank() == 0) {
    for (const lockstep::named_view& each : own.state()) state.add_part(each, each.view.size(), 0);
  }
  hooks.resumed = [&] {
    for (const lockstep::named_view& each : own.state()) peers.broadcast(each.view, lockstep::global_rank(0));
  };

  // The server follows the loop too, to print and to save. The ranks meet after each step, when no call is under way.
  bool stops = false;
  hooks.step = [&](const mlp::batch& samples, std::uint64_t steps_done) {
    const bool has_diverged = work && !work->step(samples);
    std::array<int, 2> on_any_rank{has_diverged, world.job().sigterm_received()};
    world.all_reduce(on_any_rank, lockstep::reduce_op::max);
    if (on_any_rank[0] != 0) throw mlp::gradients_not_finite(steps_done);
    stops = on_any_rank[1] != 0;
  };
  hooks.stop_requested = [&] { return stops; };
  hooks.take_loss = [&] { return mlp::take_training_loss(world, model); };
  hooks.evaluate = [&] {
    const mlp::range all{0, model.samples_in(mlp::split::test)};
    if (work)
      work->test(all.part(static_cast<std::size_t>(peers.rank().value()), static_cast<std::size_t>(peers.size())));
    return mlp::epoch_figures(world, model, own.weights());
  };
  const auto sampler = trainer::make_sampler(peers, shared, model.samples_in(mlp::split::train));
  if (!trainer::run_epochs(world.job(), shared, sampler, state, hooks)) return trainer::stopped_status;

  copy_rest_from(lockstep::global_rank(1));
  mlp::save_network(world.job(), chosen, model);
  return 0;
}

template <class Connect>
int run(lockstep::job& job, const mlp::settings& chosen, Connect connect) {
  if (job.size() < 2) {
    throw lockstep::error(
        lockstep::error_kind::usage,
        "parameter-server needs at least 2 ranks, as rank 0 only serves fc1; give --nproc-per-node 2 or more");
  }
  const auto cpu = mlp::open_cpu(job, chosen);
  try {
    return train(connect(job), chosen, *cpu);
  } catch (const std::bad_alloc& failure) {
    throw std::runtime_error(std::string("out of memory (") + failure.what() +
                             "); use a smaller --hidden or --batch-size");
  }
}

}  // namespace
}  // namespace parameter_server

int main(int argc, char** argv) {
  mlp::settings chosen;
  chosen.shared.device = "cpu";
  chosen.shared.servers = 1;
  trainer::command_line flags("parameter-server", "Trains mlp's model on CPUs, with its first layer on rank 0.",
                              chosen.shared);
  chosen.add_hidden_to(flags);
  chosen.step.add_basics_to(flags);
  flags.may_differ("--accumulate");

  trainer::backends built;
  built.host = [&](lockstep::job& job) { return parameter_server::run(job, chosen, trainer::connect_cpus); };
#ifdef TRAINER_HAS_MPI
  built.mpi = [&](lockstep::job& job) {
    return parameter_server::run(job, chosen, [](lockstep::job& own) { return lockstep::mpi::connect(own); });
  };
#endif

  return trainer::launch(argc, argv, flags, chosen.shared, built, [&] {
    if (chosen.shared.device != "cpu")
      throw std::invalid_argument("--device cuda: parameter-server runs on CPUs only; leave the flag out, or use mlp");
  });
}
