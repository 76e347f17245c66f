// Training state in a folder: saved atomically, checked when loaded, resumable at any world size. Needs nlohmann/json.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/checkpoint/stored_tensor.hpp"
#include "lockstep/communicator.hpp"
#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/detail/checkpoint/byte_mover.hpp"
#include "lockstep/detail/checkpoint/state.hpp"

namespace lockstep {

template <class Transport>
class data_parallel;
template <class Transport>
class sharded_table;

namespace detail {
class checkpoint_session;
}  // namespace detail

/// Which rows of a table a rank holds: `first`, `first + step` and so on, as many as its part has.
struct row_layout {
  std::uint64_t rows = 0;      ///< Of the whole table.
  std::uint64_t row_size = 1;  ///< Elements in a row.
  std::uint64_t first = 0;
  std::uint64_t step = 1;  ///< 1 for a block of rows; the world size for rows dealt in turn.
};

/// The same on every rank.
struct checkpoint_options {
  /// How many saves stay in the folder. `load` falls back to an older one if the newest is damaged.
  std::size_t keep = 1;
  /// A save of NaN or infinity fails, and `load` passes over one that has them. Without this such a save warns, and the
  /// last finite one stays beside it.
  bool require_finite = false;
};

struct loaded_checkpoint {
  int world_size = 0;        ///< Of the communicator that saved it.
  bool from_commit = false;  ///< It came from memory, so the disk may have an older state, or none.
};

struct checkpoint_contents {
  int world_size = 0;                   ///< Of the communicator that saved it.
  std::vector<stored_tensor> tensors;   ///< Whole, however they were cut, and in the order of their names.
  std::vector<std::string> rank_state;  ///< The names given to `add_rank_state`.
};

/// Name the state once; then `prepare` and `load` at the start, and `save` at will.
///
/// A tensor is written `{"w", tensor}`. It is an object with `tensor_traits`, a `tensor_view`, or a callable that
/// returns either, on the host or on the communicator's GPU. It is borrowed, and asked for its view at each save and
/// load: an object must stay where it is, but its data may move. Adding is local, and throws a usage error for a name
/// that is taken or a part that does not fit. A tensor may be saved whole and loaded in parts, or the reverse.
///
/// Every rank must make each of the calls from `prepare` on, between steps. If one fails, every rank throws, the last
/// checkpoint stays, and training may go on. All but `commit` first wait for a save in the background, and throw its
/// failure.
class checkpoint {
 public:
  /// Local; it touches no file. Throws a usage error if `keep` is 0. Without a folder it can only commit and load.
  template <class Transport>
  checkpoint(const communicator<Transport>& world, std::string folder, const checkpoint_options& options = {})
      : session_(open(detail::access::state(world), detail::mover_of(world), detail::commit_calls_of(world),
                      std::move(folder), options)) {}

  /// A tensor that is the same on every rank. Rank 0's is saved, as it is then, with a warning if another rank's
  /// differs. `load` makes an empty one fit, if its traits have `create`.
  void add(detail::named_source tensor);

  /// A number or a plain struct that is the same on every rank, such as a `sampler_position` or a scaler's state.
  template <class Value>
  void add_value(const std::string& name, Value& value) {
    static_assert(std::is_trivially_copyable_v<Value> && !std::is_pointer_v<Value> && !std::is_const_v<Value>,
                  "add_value takes a mutable number or plain struct; use add for a tensor");
    detail::state_entry entry({name, detail::view_of_values(&value, 1)}, detail::entry_kind::whole);
    entry.may_have_padding = std::is_class_v<Value> && !std::has_unique_object_representations_v<Value>;
    insert(std::move(entry));
  }

  /// One of an optimizer's flat tensors, of `replica.shard_size()` elements in the order of `replica.shards()`. It is
  /// stored for each parameter as "NAME.PARAMETER", and loads with or without `shard_optimizer`, on any number of ranks
  /// and in any layout. It may be empty until the first step. The replica is borrowed, and followed through `rebind`.
  template <class Transport>
  void add_optimizer_state(const data_parallel<Transport>& replica, detail::named_source flat) {
    add_flat_state(detail::shard_access::lister(replica), std::move(flat));
  }

  /// The same for a `fully_sharded` or a `pipeline`. State that was saved from any of the three loads into any other.
  template <class Model, class = detail::if_dealt_model<Model>>
  void add_optimizer_state(const Model& model, detail::named_source flat) {
    state_.dealt_states.insert(flat.name);
    add_flat_state(detail::shard_access::lister(model), std::move(flat));
  }

  /// This rank's part of the weights of a `fully_sharded`, or of the weights and buffers of a `pipeline`. Each is
  /// stored under `prefix` and its name, as `add` would store it. The model is borrowed. The checkpoint's communicator
  /// must hold the whole model: all sharers, or all stages of a pipeline, and any of their replicas.
  template <class Model, class = detail::if_dealt_model<Model>>
  void add_model(const Model& model, const std::string& prefix = {}) {
    add_listed(detail::shard_access::lister(model)(), prefix);
  }

  /// This rank's part of a sharded tensor of `whole_size` elements, from element `offset` on in the order of memory. A
  /// rank may add any number of parts under a name, or none. Over all ranks they must cover the tensor once, unless
  /// every rank has all of it. A part keeps its size.
  void add_part(detail::named_source part, std::uint64_t whole_size, std::uint64_t offset);

  /// This rank's rows of a sharded table, packed. Over all ranks they must cover the table once.
  void add_rows(detail::named_source part, const row_layout& layout);

  /// An array beside the rows of a table, with `row_size` elements a row, or by default the table's width. The table is
  /// borrowed, and followed through `resize`; so the array cannot be a plain view. If the table has 0 rows, `load`
  /// gives it the saved size, and makes its empty arrays fit if their traits have `create`.
  template <class Transport>
  void add_rows(detail::named_source part, sharded_table<Transport>& table, std::size_t row_size = 0) {
    follow_rows(std::move(part), table.extent_, row_size);
  }

  /// Bytes that differ between ranks, such as a random generator's state. Each rank gets back what the rank of its
  /// number saved; in a larger world, the new ranks keep what they have.
  void add_rank_state(const std::string& name, std::string& bytes);

  /// If the checkpoint lacks what is added under this name, `load` leaves it as it is. Local.
  void make_optional(const std::string& name);

  /// Whether the last `load` filled all that was added under this name. Local.
  bool was_loaded(const std::string& name) const;

  /// Finds out whether what has been added can be saved, so call it before `load` and training. It creates the folder,
  /// takes its lock until the job ends, and removes what killed saves have left. Blocks. Throws a data error if another
  /// job has the lock, if the folder cannot be written or is too small, or if a rank with state of its own cannot see
  /// it.
  void prepare(detail::call_site site = detail::call_site::here());

  /// Adds a save to the folder, and removes those that are no longer kept. It takes the lock as `prepare` does, and
  /// blocks until the files are on disk.
  void save(detail::call_site site = detail::call_site::here());

  /// The same, but it blocks only to copy the state to host memory, which it keeps for the next time. The save then
  /// completes by itself. The destructor or the end of the job waits for it, and fails the job if it failed.
  void save_async(detail::call_site site = detail::call_site::here());

  /// Keeps the state in host memory, for `load` in the next job if this one loses a rank; a partner keeps what only
  /// this rank has. It does nothing unless `job::can_survive`. Blocks, on a GPU too, but not for a save in the
  /// background. From then on each save is a commit as well. Throws a usage error unless the communicator has all the
  /// job's ranks.
  void commit(detail::call_site site = detail::call_site::here());

  /// Blocks until the save in the background, if there is one, is on disk.
  void wait();

  /// Fills all that was added, or returns nothing if the folder holds no checkpoint. Blocks. It passes over damaged
  /// saves with a warning. If none is sound, or it does not fit, nothing is changed. It needs no lock and no write
  /// access, and another job may be saving. After a job has lost a rank, it takes the last commit instead, until this
  /// job has made one. If that has lost a part and there is no save, it throws a data error.
  std::optional<loaded_checkpoint> load(detail::call_site site = detail::call_site::here());

  /// What that commit or the newest complete save holds, or nothing. Blocks, but reads only the files' headers.
  std::optional<checkpoint_contents> contents(detail::call_site site = detail::call_site::here());

 private:
  friend struct detail::checkpoint_extension;

  static std::shared_ptr<detail::checkpoint_session> open(std::shared_ptr<detail::any_comm> comm,
                                                          detail::byte_mover mover, detail::commit_calls calls,
                                                          std::string folder, const checkpoint_options& options);
  [[noreturn]] void refuse(const std::string& name, const std::string& why) const;
  void add_flat_state(detail::shard_lister shards, detail::named_source flat);
  void add_listed(const detail::shard_listing& listing, const std::string& prefix);
  void insert(detail::state_entry entry);
  void follow_rows(detail::named_source part, const std::shared_ptr<detail::table_extent>& table, std::size_t row_size);
  const detail::any_comm& comm() const noexcept;

  std::shared_ptr<detail::checkpoint_session> session_;
  detail::rank_state state_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/checkpoint.ipp"
#endif
