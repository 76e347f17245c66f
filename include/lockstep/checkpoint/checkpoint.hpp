// Training state in a folder: saved atomically, checked when loaded, resumable at any world size. Needs nlohmann/json.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/checkpoint/state.hpp"

namespace lockstep {

/// Which rows of a table a rank holds: `first`, `first + step` and so on, as many as its part has.
struct row_layout {
  std::uint64_t rows = 0;      ///< Of the whole table.
  std::uint64_t row_size = 1;  ///< Elements in a row.
  std::uint64_t first = 0;
  std::uint64_t step = 1;  ///< 1 for a block of rows; the world size for rows dealt in turn.
};

struct loaded_checkpoint {
  int world_size = 0;  ///< Of the communicator that saved it.
};

/// Name the state once; then `load` at the start and `save` at will. It borrows all that is added, which must stay
/// where it is. Tensors may be on the host or on the communicator's GPU. Adding is local, and throws a usage error for
/// a name that is taken or a part that does not fit. A tensor may be saved whole and loaded in parts, or the reverse.
/// Every rank must see the same folder, and only one communicator of one job may use a folder at a time.
class checkpoint {
 public:
  template <class Transport>
  checkpoint(const communicator<Transport>& world, std::string folder)
      : comm_(detail::access::state(world)), folder_(std::move(folder)) {
    while (folder_.size() > 1 && folder_.back() == '/') folder_.pop_back();
  }

  /// A tensor that is the same on every rank. Rank 0's is saved.
  void add(const named_view& tensor);

  /// A number or a plain struct that is the same on every rank, such as a `sampler_position` or a scaler's state.
  template <class Value>
  void add_value(const std::string& name, Value& value) {
    static_assert(std::is_trivially_copyable_v<Value> && !std::is_pointer_v<Value> && !std::is_const_v<Value>,
                  "add_value takes a mutable number or plain struct; use add for a tensor");
    add({name, detail::view_of_values(&value, 1)});
  }

  /// This rank's part of a sharded tensor of `whole_size` elements, from element `offset` on. A rank may add any
  /// number of parts under a name, or none; over all ranks they must cover the tensor once.
  void add_part(const named_view& part, std::uint64_t whole_size, std::uint64_t offset);

  /// This rank's rows of a sharded table, packed. Over all ranks they must cover the table once.
  void add_rows(const named_view& part, const row_layout& layout);

  /// Bytes that differ between ranks, such as a random generator's state. Each rank gets back what the rank of its
  /// number saved; in a larger world, the new ranks keep what they have.
  void add_rank_state(const std::string& name, std::string& bytes);

  /// Replaces the folder's checkpoint, creating the folder if need be. Every rank must call it, between steps; it
  /// blocks until the files are on disk. If it fails, every rank throws, the last checkpoint stays, and training may go
  /// on.
  void save(detail::call_site site = detail::call_site::here());

  /// Fills all that was added, or returns nothing if the folder holds no checkpoint. Every rank must call it; it
  /// blocks. A checkpoint that is damaged or does not fit makes every rank throw, before anything is changed.
  std::optional<loaded_checkpoint> load(detail::call_site site = detail::call_site::here());

 private:
  [[noreturn]] void refuse(const std::string& name, const std::string& why) const;
  void insert(detail::state_item item);

  std::shared_ptr<detail::any_comm> comm_;
  std::string folder_;
  detail::rank_state state_;
  std::map<std::string, bool> sharded_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/checkpoint.ipp"
#endif
