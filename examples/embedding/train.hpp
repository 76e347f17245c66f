// A whole run, on any transport and device.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/epochs.hpp"
#include "common/launch.hpp"
#include "embedding/generate.hpp"
#include "embedding/model.hpp"
#include "embedding/recommender.hpp"
#include "embedding/run_identity.hpp"
#include "embedding/weight_file.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

/// Ranks that read the same ratings in different orders would number their users and items differently.
template <class Transport>
data_set agreed_data_set(const lockstep::communicator<Transport>& world, const settings& chosen) {
  const trainer::options& shared = chosen.shared;
  trainer::require_same_flags(world, shared);
  world.require_same("--data", shared.data.empty() ? "left out" : "given");
  world.require_same("--init", shared.init.empty() ? "left out" : "given");
  world.require_same("--save", shared.save.empty() ? "left out" : "given");
  data_set data = load_data_set(world.job(), chosen);
  const auto bytes_of = [](const std::vector<rating>& rows) {
    return lockstep::host_view(rows.data(), rows.size() * sizeof(rating), lockstep::dtype::u8);
  };
  world.require_same("the number of ratings", data.train.size() + data.valid.size());
  world.require_same("the list of training ratings, in its order", bytes_of(data.train));
  world.require_same("the list of held-out ratings, in its order", bytes_of(data.valid));
  return data;
}

template <class Transport, class Model>
void start(const lockstep::communicator<Transport>& world, Model& net, const settings& chosen, const data_set& data) {
  if (chosen.shared.init.empty()) {
    return net.set_rows([&](std::size_t row, float* out) { starting_row(chosen.shared.seed, row, out, net.width()); });
  }
  weight_file file(data.all.users, data.all.items, chosen.factors);
  trainer::load_weights(chosen.shared, file.tensors());
  for (const lockstep::named_view& tensor : file.tensors()) world.require_same(tensor.name + " of --init", tensor.view);
  net.set_rows([&](std::size_t row, float* out) { file.get(row, out); });
}

template <class Model>
void save(const lockstep::job& job, Model& net, const settings& chosen, const data_set& data) {
  const bool writes = job.rank() == 0;
  weight_file file(writes ? data.all.users : 0, writes ? data.all.items : 0, chosen.factors);
  net.get_rows(0, std::size_t{data.all.users} + data.all.items,
               [&](std::size_t row, const float* values) { file.set(row, values); });
  trainer::save_weights(job, chosen.shared, file.tensors());
}

template <class Model>
void recommend(const lockstep::job& job, Model& net, const settings& chosen, const data_set& data) {
  recommender picks(data);
  const std::size_t users = data.all.users;
  net.get_rows(0, picks.users(),
               [&](std::size_t row, const float* values) { picks.set_user(row, values, net.width()); });
  net.get_rows(users, users + data.all.items, [&](std::size_t row, const float* values) {
    picks.consider(static_cast<std::uint32_t>(row - users), values);
  });
  for (std::uint32_t user = 0; user < picks.users(); ++user) trainer::say(job, chosen.shared, picks.line_for(user));
}

/// Returns the exit status.
template <class Math, class Transport>
int train(const lockstep::communicator<Transport>& world, const settings& chosen) {
  const trainer::options& shared = chosen.shared;
  const data_set data = agreed_data_set(world, chosen);
  model<Transport, Math> net(world, chosen, data);
  start(world, net, chosen, data);
  lockstep::checkpoint state = trainer::open_checkpoint(world, shared);
  net.add_to(state);
  run_identity identity(chosen, data);
  identity.add_to(state);

  const bool adam = shared.optimizer == "adam";
  const double total_steps =
      static_cast<double>(shared.epochs) *
      static_cast<double>(lockstep::batch_sampler(world, data.train.size(), shared.batch_size).steps_per_epoch());
  bool stepped = false;
  trainer::training_hooks hooks;
  hooks.resumed = [&] { identity.check(); };
  hooks.step = [&](const lockstep::batch_sampler::batch& batch, std::uint64_t steps_done) {
    stepped = true;
    net.train(data.train, batch,
              adam ? update_rule::one_cycle(shared.learning_rate, steps_done, total_steps, !chosen.sparse)
                   : update_rule::sgd(shared.learning_rate));
  };
  hooks.stop_requested = [&] { return net.stop_requested(); };
  hooks.wait = [&] { net.wait(); };
  hooks.evaluate = [&] {
    const double train_loss = net.take_loss();
    const double valid_loss = net.loss_on(data.valid);
    // A loss over no ratings is NaN too.
    if ((std::exchange(stepped, false) && !std::isfinite(train_loss)) ||
        (!data.valid.empty() && !std::isfinite(valid_loss))) {
      throw trainer::diverged("the loss is not finite");
    }
    return trainer::figures{{"train_loss", train_loss},
                            {"valid_loss", valid_loss},
                            {"valid_samples", std::uint64_t{data.valid.size()}},
                            {"users", std::uint64_t{data.all.users}},
                            {"items", std::uint64_t{data.all.items}},
                            {"ratings", std::uint64_t{data.train.size() + data.valid.size()}},
                            {"mean_rating", data.mean_rating}};
  };
  world.barrier();  // so that a rank's slower start is not counted as training
  if (!trainer::run_epochs(world.job(), shared, data.train.size(), state, hooks)) return trainer::stopped_status;
  trainer::say(world.job(), shared, lockstep::report(world).summary());

  if (!shared.save.empty()) save(world.job(), net, chosen, data);
  recommend(world.job(), net, chosen, data);
  return 0;
}

}  // namespace embedding
