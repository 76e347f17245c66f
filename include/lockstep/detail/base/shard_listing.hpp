// Which parts of a model a rank holds, for checkpoints and weight files.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "lockstep/step.hpp"

namespace lockstep::detail {

inline constexpr int no_rank = -1;

/// A shard, with its parameter as it is now.
struct listed_shard {
  shard part;
  std::string name;
  tensor_view value;                   ///< The whole's shape, layout and dtype. Its data may be null.
  std::function<tensor_view()> own{};  ///< Only among `tensors`: the part's elements, flat.
  int copy_of = no_rank;               ///< The job's rank of an earlier replica that lists the same.
};

struct shard_listing {
  bool is_sharded = false;            ///< If not, every rank lists every parameter whole.
  std::vector<listed_shard> shards;   ///< What the optimizer updates.
  std::vector<listed_shard> tensors;  ///< The weights and buffers, of a model that is dealt to the ranks.
  std::vector<int> stages;            ///< The job's ranks that have a pipeline's other tensors.
  std::function<void()> after_load;   ///< If set, every rank calls it once `tensors` have been filled.
};

/// It and the views in its result throw a usage error once the model is gone.
using shard_lister = std::function<shard_listing()>;

template <class Engine>
std::shared_ptr<Engine> require_alive(const std::weak_ptr<Engine>& watched, const char* kind) {
  std::shared_ptr<Engine> engine = watched.lock();
  if (engine) return engine;
  throw error(error_kind::usage, concat("its ", kind, " has been destroyed; keep it as long as the checkpoint"));
}

/// From the engine's `list_shards`. `kind` names its public class.
template <class Engine>
shard_lister lister_of(const std::shared_ptr<Engine>& engine, const char* kind) {
  return [watched = std::weak_ptr<Engine>(engine), kind] {
    shard_listing listing = require_alive(watched, kind)->list_shards();
    for (listed_shard& each : listing.tensors) {
      each.own = [watched, kind, own = std::move(each.own)] {
        const std::shared_ptr<Engine> kept = require_alive(watched, kind);
        return own();
      };
    }
    if (listing.after_load) {
      listing.after_load = [watched, then = std::move(listing.after_load)] {
        if (const std::shared_ptr<Engine> kept = watched.lock()) then();
      };
    }
    return listing;
  };
}

/// The friend of the classes that have a `lister()`.
struct shard_access {
  template <class Model>
  static shard_lister lister(const Model& model) {
    return model.lister();
  }
};

/// Specialised for the classes that deal a model's weights to the ranks.
template <class Model>
inline constexpr bool is_dealt_model = false;

template <class Model>
using if_dealt_model = std::enable_if_t<is_dealt_model<Model>>;

}  // namespace lockstep::detail
