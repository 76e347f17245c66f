// What a program has added to a checkpoint.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/detail/base/shard_listing.hpp"
#include "lockstep/detail/base/tensor_source.hpp"
#include "lockstep/detail/checkpoint/byte_mover.hpp"
#include "lockstep/detail/checkpoint/part_layout.hpp"
#include "lockstep/detail/checkpoint/tensor_form.hpp"
#include "lockstep/detail/rows/table_extent.hpp"

namespace lockstep::detail {

struct checkpoint_extension;

/// A name, and a tensor that can be found again. It is written `{"w", tensor}`, as a `named_view` is.
struct named_source {
  template <class Tensor>
  named_source(std::string tensor_name, Tensor&& tensor) : name(std::move(tensor_name)) {
    using plain = plain_t<Tensor>;
    if constexpr (!is_tensor<plain> && std::is_invocable_v<plain&>) {
      source = source_of(std::forward<Tensor>(tensor));
    } else if constexpr (!is_tensor<plain> && std::is_convertible_v<Tensor, tensor_view>) {
      source = source_of(tensor_view(std::forward<Tensor>(tensor)));
    } else if constexpr (!std::is_lvalue_reference_v<Tensor>) {
      static_assert(std::is_const_v<Tensor> || std::is_base_of_v<view_keeper, tensor_keeper<plain>>,
                    "a checkpoint borrows its tensors, so a temporary would dangle: pass a tensor that outlives the "
                    "checkpoint, a view, or a callable that returns one");
      source = source_of(view_of(tensor));
    } else {
      source.view = tensor_keeper<plain>::keep(tensor);
      if constexpr (tensor_keeper<plain>::keeps_address) {
        source.create = source_of(tensor).create;
        address = &tensor;
        is_handle = std::is_nothrow_copy_constructible_v<plain>;
      }
    }
  }

  named_source(std::string tensor_name, const tensor_view& view)
      : name(std::move(tensor_name)), source(source_of(view)) {}

  template <class Named, class = std::enable_if_t<std::is_convertible_v<Named, named_view>>>
  named_source(Named&& named) {  // NOLINT(bugprone-forwarding-reference-overload): this type is no `named_view`
    const named_view& fixed = std::forward<Named>(named);
    name = fixed.name;
    source = source_of(fixed.view);
  }

  std::string name;
  tensor_source source;
  const void* address = nullptr;  ///< Of the object, if that is how it is found.
  bool is_handle = false;  ///< A copy of it allocates nothing, so the program may have added one that does not last.
};

enum class entry_kind : std::uint8_t { whole, range, rows, optimizer_state, shard };

/// One call of an `add` function.
struct state_entry {
  state_entry(named_source added, entry_kind added_as) : tensor(std::move(added)), kind(added_as) {}

  bool is_part() const noexcept { return kind != entry_kind::whole && kind != entry_kind::optimizer_state; }

  named_source tensor;
  entry_kind kind;
  tensor_view when_added;  ///< Only of a tensor that is found by its address.
  tensor_form whole;       ///< Of a part,
  part_layout place;       ///< and where that lies in it.
  tensor_shape strides;    ///< Of the layout in which a shard counts; empty if that is row-major.
  shard_lister shards;
  int copy_of = no_rank;              ///< As in `listed_shard`.
  std::weak_ptr<table_extent> table;  ///< If the part follows one, that gives its place,
  std::uint64_t row_size = 0;         ///< and this is above 0.
  bool may_have_padding = false;
  bool is_only_saved = false;  ///< `load` passes it over.
  bool was_asked_for = false;  ///< By the last `load`.
};

struct blob_entry {
  std::string* bytes = nullptr;
  bool was_asked_for = false;
};

/// For an adapter whose library keeps state where no entry can point: it stands in entries only during a call.
class state_broker {
 public:
  virtual ~state_broker() = default;
  /// Before the entries are asked for their views.
  virtual void lend() = 0;
  /// Afterwards, whatever has happened. `was_loaded` says that the entries were filled.
  virtual void take_back(bool was_loaded) = 0;
};

/// What one rank saves and loads. All of it is borrowed.
struct rank_state {
  std::vector<state_entry> entries;
  std::map<std::string, blob_entry> blobs;
  std::set<std::string> optional;
  std::vector<std::shared_ptr<state_broker>> brokers;
  /// The optimizer's state of models that are dealt to the ranks, and whether any such model's weights were added.
  std::set<std::string> dealt_states;
  bool has_dealt_model = false;
  /// Places in `entries`.
  std::map<std::string, std::size_t> first_by_name;
  std::multimap<const void*, std::size_t> by_address;
  /// Addresses that turned out to be a variable which stood for one tensor after another.
  std::set<const void*> reused_addresses;
  std::set<std::string> added_through_one_variable;
};

}  // namespace lockstep::detail
