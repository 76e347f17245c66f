// A whole run, on any transport and device.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/epochs.hpp"
#include "common/launch.hpp"
#include "embedding/model.hpp"
#include "embedding/recommender.hpp"
#include "embedding/run_identity.hpp"
#include "embedding/starting_point.hpp"
#include "embedding/text.hpp"
#include "embedding/weight_file.hpp"
#include "lockstep/lockstep.hpp"

namespace embedding {

template <class Transport>
void require_same_settings(const lockstep::communicator<Transport>& world, const settings& chosen) {
  const trainer::options& shared = chosen.shared;
  trainer::require_same_flags(world, shared);
  world.require_same("--data", shared.data.empty() ? "left out" : "given");
  world.require_same("--init", shared.init.empty() ? "left out" : "given");
  world.require_same("--save", shared.save.empty() ? "left out" : "given");
  world.require_same("--weight-decay", chosen.weight_decay);  // its default depends on --optimizer
}

/// Ranks that read the same ratings in different orders would number their users and items differently.
template <class Transport>
std::shared_ptr<const data_set> agreed_data_set(const lockstep::communicator<Transport>& world, const settings& chosen,
                                                split_by split) {
  auto loaded = trainer::load_once(world.job(), [&] { return load_data_set(world.job(), chosen, split); });
  const data_set& data = *loaded;
  const auto bytes_of = [](const std::vector<rating>& rows) {
    return lockstep::host_view(rows.data(), rows.size() * sizeof(rating), lockstep::dtype::u8);
  };
  world.require_same("the number of ratings", data.train.size() + data.valid.size());
  world.require_same("the list of training ratings, in its order", bytes_of(data.train));
  world.require_same("the list of held-out ratings, in its order", bytes_of(data.valid));
  world.require_same("the list of users' ids", view_of(data.all.user_ids));
  world.require_same("the list of items' ids", view_of(data.all.item_ids));
  return loaded;
}

/// Takes `origin` by value, so that its copy of the weights is freed before training.
template <class Transport, class Model>
void start(const lockstep::communicator<Transport>& world, Model& net, starting_point origin, const data_set& data) {
  for (const lockstep::named_view& tensor : origin.match(data))
    world.require_same(tensor.name + " of --init", tensor.view);
  net.set_rows([&](std::size_t row, float* out) { origin.get(row, out); });
  net.set_range(origin.range());
}

template <class Model>
void save(const lockstep::job& job, Model& net, const settings& chosen, const data_set& data) {
  const bool writes = job.rank() == 0;
  weight_tables tables(writes ? data.all.users : 0, writes ? data.all.items : 0, chosen.factors);
  net.get_rows(0, std::size_t{data.all.users} + data.all.items,
               [&](std::size_t row, const float* values) { tables.set(row, values); });
  if (writes) write_weight_file(chosen, data, net.range(), tables);
}

inline void compare_with_mean(const lockstep::job& job, const settings& chosen, const data_set& data,
                              rating_range range, double valid_loss) {
  const double plain = data.loss_of_mean();
  if (data.valid.empty() || valid_loss <= plain) return;
  trainer::say(job, chosen.shared,
               concat("always predicting the mean would do better, with a valid_loss of ", plain, "; try ",
                      range.is_set() ? "" : "--y-range, without which predictions start at 0, or ",
                      "other --epochs, --lr or --weight-decay"));
}

/// Returns the exit status.
template <class Math, class Transport>
int train(const lockstep::communicator<Transport>& world, const settings& chosen) {
  const trainer::options& shared = chosen.shared;
  require_same_settings(world, chosen);
  lockstep::checkpoint state = trainer::open_checkpoint(world, shared);
  starting_point origin(world.job(), chosen, shared.checkpoint.empty() ? std::nullopt : state.contents());
  world.require_same("the range of --init", origin.range().text());
  const std::shared_ptr<const data_set> ratings = agreed_data_set(world, chosen, origin.split());
  const data_set& data = *ratings;
  data.require_within(origin.range(), chosen);
  recommender picks(world.job(), chosen, data);
  model<Transport, Math> net(world, chosen, data);
  start(world, net, std::move(origin), data);
  net.add_to(state);
  run_identity identity(chosen, data, net.range());
  identity.add_to(state);

  const bool adam = shared.optimizer == "adam";
  const double total_steps =
      static_cast<double>(shared.epochs) *
      static_cast<double>(lockstep::batch_sampler(world, data.train.size(), shared.batch_size).steps_per_epoch());
  bool trained = false;
  double valid_loss = 0;
  trainer::training_hooks hooks;
  hooks.resumed = [&] {
    for (const std::string& note : identity.resume(state)) trainer::say(world.job(), shared, note);
    net.set_range(identity.range());
  };
  hooks.step = [&](const lockstep::batch_sampler::batch& batch, std::uint64_t steps_done) {
    trained = true;
    net.train(data.train, batch,
              adam ? update_rule::one_cycle(shared.learning_rate, chosen.weight_decay, steps_done, total_steps,
                                            !chosen.sparse)
                   : update_rule::sgd(shared.learning_rate, chosen.weight_decay, !chosen.sparse));
  };
  hooks.stop_requested = [&] { return net.stop_requested(); };
  hooks.take_loss = [&] {
    net.wait();
    const auto [sum, samples] = net.take_squared_error();
    if (!std::isfinite(sum)) throw trainer::diverged("the loss is not finite");
    return trainer::loss_total{sum, samples};
  };
  hooks.evaluate = [&] {
    valid_loss = net.loss_on(data.valid);
    // A loss over no ratings is NaN too.
    if (!data.valid.empty() && !std::isfinite(valid_loss)) throw trainer::diverged("the loss is not finite");
    return trainer::figures{{"valid_loss", valid_loss},
                            {"valid_samples", std::uint64_t{data.valid.size()}},
                            {"users", std::uint64_t{data.all.users}},
                            {"items", std::uint64_t{data.all.items}},
                            {"ratings", std::uint64_t{data.train.size() + data.valid.size()}},
                            {"mean_rating", data.mean_rating}};
  };
  world.barrier();  // so that a rank's slower start is not counted as training
  if (!trainer::run_epochs(world.job(), shared, data.train.size(), state, hooks)) return trainer::stopped_status;
  if (trained) {
    trainer::say(world.job(), shared, lockstep::report(world).summary());
    compare_with_mean(world.job(), chosen, data, net.range(), valid_loss);
  }

  if (!shared.save.empty()) save(world.job(), net, chosen, data);
  picks.run(net);
  return 0;
}

}  // namespace embedding
