// A libtorch module, its optimizer and the random state in a checkpoint. It includes the rest of the adapter, and
// weight files. Needs nlohmann/json.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "lockstep/adapters/libtorch.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/checkpoint/safetensors.hpp"
#include "lockstep/detail/libtorch/optimizer_state.hpp"

namespace lockstep {
namespace libtorch {
template <class Transport>
class fully_sharded_module;
}  // namespace libtorch

namespace detail {

/// Adds libtorch's state to a checkpoint, under a prefix.
struct checkpoint_extension {
  checkpoint& state;
  const std::string& prefix;
  std::unordered_map<const void*, std::string> names{};

  /// Where the shard of a fully sharded parameter lies.
  struct shard_place {
    tensor_form whole;
    std::int64_t offset = 0;
  };

  std::unordered_map<const void*, shard_place> places{};
  std::unordered_set<const void*> frozen_shards{};
  int copy_of = no_rank;  ///< As in `listed_shard`.

  void add_tensor(const std::string& name, const at::Tensor& tensor) {
    names.emplace(tensor.unsafeGetTensorImpl(), name);
    state.add({prefix + name, [tensor] { return tensor; }});
  }

  template <class Transport>
  void add_sharded(const libtorch::fully_sharded_module<Transport>& sharded) {
    sharded.require_sharded();
    state.add_model(*sharded.model_, prefix);
    copy_of = sharded.first_replica_;
    for (const auto& each : sharded.parameters_) {
      names.emplace(each.shard.unsafeGetTensorImpl(), each.name);
      if (each.is_frozen) {
        frozen_shards.insert(each.shard.unsafeGetTensorImpl());
        continue;
      }
      const tensor_form whole{stored_name_of(sharded.options_.type),
                              tensor_shape(each.whole.sizes().begin(), each.whole.sizes().end())};
      places.emplace(each.shard.unsafeGetTensorImpl(), shard_place{whole, each.offset});
    }
    for (const auto& [name, buffer] : sharded.buffers_) add_tensor(name, buffer);
  }

  void add_optimizer(torch::optim::Optimizer& optimizer) {
    const auto broker = std::make_shared<optimizer_broker>(optimizer);
    const auto* const sharded = dynamic_cast<const parameter_pieces*>(&optimizer);
    std::unordered_set<const void*> seen;
    std::size_t outsiders = 0;
    for (const auto& group : optimizer.param_groups()) {
      const std::optional<state_recipe> recipe = state_recipe::of(group.options());
      if (!recipe) {
        state.refuse(prefix + "optimizer",
                     "it is not libtorch's SGD, Adam, AdamW, RMSprop or Adagrad; add its tensors with `add`");
      }
      for (const at::Tensor& parameter : group.params()) {
        const void* const key = parameter.unsafeGetTensorImpl();
        if (!seen.insert(key).second) continue;
        if (names.count(key) == 0) add_tensor(concat("optimizer.parameter.", outsiders++), parameter);
        if (!recipe->fields.empty())
          add_parameter(*broker, *recipe, parameter, sharded ? sharded->pieces_of(parameter) : nullptr);
      }
    }
    state.add({prefix + "optimizer.lr", [broker]() -> auto& { return broker->rates; }});
    state.state_.brokers.push_back(broker);
  }

  /// Every rank must have the same entries, and which shards are empty differs between them.
  template <class Transport>
  void require_empty_shards(const libtorch::fully_sharded_module<Transport>& sharded,
                            const torch::optim::Optimizer& optimizer) const {
    std::unordered_set<const void*> trained;
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) trained.insert(parameter.unsafeGetTensorImpl());
    }
    const std::string* left_out = nullptr;
    for (const auto& each : sharded.parameters_) {
      if (each.is_frozen) continue;
      const bool is_trained = trained.count(each.shard.unsafeGetTensorImpl()) != 0;
      if (is_trained == (each.shard.numel() == 0)) return;  // The optimizer's are chosen by something else.
      if (!is_trained) left_out = &each.name;
    }
    if (left_out != nullptr)
      state.refuse(prefix + *left_out,
                   "its shard is empty here and not in the optimizer; give that the empty shards too");
  }

  void require_free_prefix() const {
    if (state.state_.first_by_name.count(prefix + "optimizer.lr") != 0)
      state.refuse(prefix + "optimizer.lr",
                   "add_training_state has had that prefix; give a second model one of its own");
  }

  void add_generators() {
    add_generator("random.cpu", at::kCPU);
    const at::Device device = torch_device_of(state.comm());
    if (device.is_cpu()) return;
    add_generator("random.cuda", device);
    state.make_optional(prefix + "random.cuda");
  }

 private:
  void add_parameter(optimizer_broker& broker, const state_recipe& recipe, const at::Tensor& parameter,
                     const std::vector<parameter_piece>* pieces) {
    const std::string& name = names.at(parameter.unsafeGetTensorImpl());
    const auto found = places.find(parameter.unsafeGetTensorImpl());
    const shard_place* const place = found == places.end() ? nullptr : &found->second;
    const bool is_cut = pieces != nullptr || place != nullptr;
    optimizer_broker::tracked& tracked =
        broker.track(recipe, pieces ? *pieces : std::vector<parameter_piece>{{parameter, place ? place->offset : 0}});
    tracked.is_frozen = !parameter.requires_grad() && !is_cut;
    state.add_value(concat(prefix, "optimizer.step.", name), tracked.steps);
    // Moments from a run that trained it would be loaded whole on every rank.
    const bool is_only_saved = frozen_shards.count(parameter.unsafeGetTensorImpl()) != 0;
    state.state_.entries.back().is_only_saved = is_only_saved;
    const tensor_view whole = view_of(parameter);
    for (const state_recipe::field& field : recipe.fields) {
      for (const parameter_piece& piece : tracked.pieces) {
        named_source source(concat(prefix, "optimizer.", field.name, ".", name),
                            [&broker, field, of = piece.tensor]() -> auto& { return broker.tensor(of, field); });
        state_entry entry(std::move(source), is_cut ? entry_kind::shard : entry_kind::whole);
        entry.whole = place ? place->whole : tensor_form::of(whole);
        entry.strides = strides_of(whole);
        entry.place = part_layout::range(static_cast<std::uint64_t>(piece.offset),
                                         static_cast<std::uint64_t>(piece.tensor.numel()));
        entry.is_only_saved = is_only_saved;
        if (place != nullptr) entry.copy_of = copy_of;
        state.insert(std::move(entry));
      }
    }
  }

  void add_generator(const char* name, at::Device device) {
    const auto broker = std::make_shared<generator_broker>(device);
    state.add_rank_state(prefix + name, broker->bytes);
    state.state_.brokers.push_back(broker);
  }
};

}  // namespace detail

namespace libtorch {

/// Adds all that a libtorch trainer needs to resume, on any number of ranks and with the optimizer sharded or not:
///
/// - the module's parameters and buffers, under PyTorch's names;
/// - the optimizer's state and each group's learning rate, and any tensor that it trains outside the module;
/// - each rank's default random generators.
///
/// The optimizer is SGD, Adam, AdamW, RMSprop, Adagrad or a `sharded_optimizer`; another throws a usage error. It is
/// borrowed, and must have all its groups by now. A second model needs a `prefix` for its names. Local.
inline void add_training_state(checkpoint& state, const torch::nn::Module& module, torch::optim::Optimizer& optimizer,
                               const std::string& prefix = {}) {
  detail::checkpoint_extension extension{state, prefix};
  extension.require_free_prefix();
  for (const auto& [name, tensor] : detail::tensors_of(module)) extension.add_tensor(name, tensor);
  extension.add_optimizer(optimizer);
  extension.add_generators();
}

/// The same for a fully sharded module, whose `parameters()` the optimizer has. The entries are those of the module
/// itself, so a run of either kind resumes the other's.
template <class Transport>
void add_training_state(checkpoint& state, const fully_sharded_module<Transport>& sharded,
                        torch::optim::Optimizer& optimizer, const std::string& prefix = {}) {
  detail::checkpoint_extension extension{state, prefix};
  extension.require_free_prefix();
  extension.require_empty_shards(sharded, optimizer);
  extension.add_sharded(sharded);
  extension.add_optimizer(optimizer);
  extension.add_generators();
}

/// `lockstep::load_safetensors(world, path, sharded)` for weights with other names: `stored_name` gives the file's name
/// for each of the module's, or an empty one to leave that tensor as it is. Every rank must call it, between steps, and
/// it blocks.
template <class Transport>
void load_renamed(const communicator<Transport>& world, const std::string& path,
                  fully_sharded_module<Transport>& sharded,
                  const std::function<std::string(const std::string&)>& stored_name,
                  detail::call_site site = detail::call_site::here()) {
  detail::shard_listing listing = detail::shard_access::lister(sharded)();
  for (detail::listed_shard& each : listing.tensors) each.name = stored_name(each.name);
  const auto is_left = [](const detail::listed_shard& each) { return each.name.empty(); };
  listing.tensors.erase(std::remove_if(listing.tensors.begin(), listing.tensors.end(), is_left), listing.tensors.end());
  detail::load_together(*detail::access::state(world), path, detail::shard_lister([&] { return listing; }), site);
}

}  // namespace libtorch
}  // namespace lockstep
