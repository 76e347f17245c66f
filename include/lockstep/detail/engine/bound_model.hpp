// A model's tensors as set-up found them. It checks each later view against that, by name.
#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/sort.hpp"
#include "lockstep/detail/engine/bucket_plan.hpp"
#include "lockstep/parameters.hpp"

namespace lockstep::detail {

class bound_model {
 public:
  LOCKSTEP_DETAIL_COLD bound_model(parameters list, global_rank rank, memory_kind memory)
      : entries_(std::move(access::state(list))), rank_(rank), memory_(memory) {
    for (const parameter_entry& entry : entries_.trained) {
      const tensor_view value = view_from(entry, entry.value);
      const tensor_view gradient = view_from(entry, entry.gradient);
      const dtype type = gradient.defined() ? gradient.type() : value.type();
      if (!is_floating(type))
        refuse(entry, concat("has a gradient of ", name_of(type), "; use a floating dtype, or add_buffer"));
      trained_.push_back({value.size(), type, value.type()});
    }
    for (const parameter_entry& entry : entries_.buffers) {
      const tensor_view value = view_from(entry, entry.value);
      buffers_.push_back({value.size(), value.type(), value.type()});
    }
    std::vector<slice> values;
    current_buffers(values);
    current_values(values);
    require_disjoint(values, "value");
    for (std::size_t index = 0; index < size(); ++index) {
      const slice value = std::exchange(values[index], gradient(index));
      if (value.data != nullptr && value.data == values[index].data)
        refuse(entry(index),
               "is its own gradient; pass two tensors, and check that the traits' `view` takes a reference");
    }
    require_disjoint(values, "gradient");
  }

  std::size_t size() const noexcept { return trained_.size(); }
  const std::vector<planned_tensor>& trained() const noexcept { return trained_; }
  const std::vector<planned_tensor>& buffers() const noexcept { return buffers_; }
  const parameter_entries& entries() const noexcept { return entries_; }
  const parameter_entry& entry(std::size_t index) const noexcept { return entries_.trained[index]; }

  /// A parameter's value as it is now.
  tensor_view value(std::size_t index) const {
    const tensor_view view = view_from(entry(index), entry(index).value);
    checked(entry(index), "value", view, trained_[index].count, trained_[index].value_type);
    return view;
  }

  /// Where a gradient is now. Its data is null if it does not exist.
  slice gradient(std::size_t index) const {
    const tensor_view view = view_from(entry(index), entry(index).gradient);
    for (const tensor_source& other : entry(index).tied) {
      if (view_from(entry(index), other).data() == view.data()) continue;
      refuse(entry(index), "was added under two names, as one tensor with two gradients; add both uses into one");
    }
    const planned_tensor& planned = trained_[index];
    if (view.data() == nullptr || view.size() == 0) return {nullptr, planned.count, planned.type};
    return checked(entry(index), "gradient", view, planned.count, planned.type);
  }

  /// Makes a gradient that is null here, through the traits.
  slice create_gradient(std::size_t index) const {
    if (entry(index).gradient.create) entry(index).gradient.create(entry(index).value.view());
    const slice made = gradient(index);
    if (made.data == nullptr) {
      refuse(entry(index),
             "has a null gradient here, but this step has one for it; allocate the gradient beforehand and `skip` "
             "it, or give its tensor_traits a `create`");
    }
    return made;
  }

  void current_values(std::vector<slice>& out) const { current(entries_.trained, trained_, out); }
  void current_buffers(std::vector<slice>& out) const { current(entries_.buffers, buffers_, out); }

  [[noreturn]] LOCKSTEP_DETAIL_COLD void refuse(const parameter_entry& about, const std::string& problem) const {
    throw error(error_kind::usage, rank_,
                concat(about.gradient.view ? "parameter '" : "buffer '", about.name, "' ", problem));
  }

 private:
  tensor_view view_from(const parameter_entry& about, const tensor_source& source) const {
    try {
      return source.view();
    } catch (const error& failure) {
      refuse(about, concat("cannot be viewed: ", failure.what()));
    }
  }

  void current(const std::vector<parameter_entry>& listed, const std::vector<planned_tensor>& planned,
               std::vector<slice>& out) const {
    out.resize(listed.size());
    for (std::size_t index = 0; index < listed.size(); ++index) {
      const tensor_view view = view_from(listed[index], listed[index].value);
      if (view.data() == nullptr && view.size() != 0)
        refuse(listed[index], "has a null value; allocate it before set-up");
      out[index] = checked(listed[index], "value", view, planned[index].count, planned[index].value_type);
    }
  }

  slice checked(const parameter_entry& about, const char* role, const tensor_view& view, std::size_t count,
                dtype type) const {
    if (view.size() != count || view.type() != type) {
      refuse(about, concat("has a ", role, " of ", view.size(), " x ", name_of(view.type()), ", but set-up expects ",
                           count, " x ", name_of(type),
                           "; a gradient is as large as its value, and after a change to either "
                           "every rank calls `rebind`"));
    }
    if (count == 0) return {nullptr, 0, type};
    if (view.memory() != memory_) {
      refuse(about,
             concat("has its ", role, " in ", describe(view.memory()), ", but the communicator works on ",
                    describe(memory_), "; check for host_view against device_view, and which connect was called"));
    }
    if (view.read_only()) refuse(about, concat("has a const ", role, ", which the library must write to"));
    return slice_of(view);
  }

  /// Overlapping gradients would be scaled twice, and overlapping values updated twice.
  LOCKSTEP_DETAIL_COLD void require_disjoint(const std::vector<slice>& tensors, const char* role) const {
    std::vector<keyed_index> starts;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      if (tensors[index].data != nullptr)
        starts.push_back({reinterpret_cast<std::uintptr_t>(tensors[index].data), index});
    }
    sort_for_set_up(starts);
    for (std::size_t i = 1; i < starts.size(); ++i) {
      const auto [start, index] = starts[i - 1];
      if (start + tensors[index].bytes() > starts[i].key) {
        refuse(entry(index), concat("overlaps '", entry(starts[i].index).name, "' in its ", role,
                                    "; add each element once, or tie the two by adding the same value and gradient"));
      }
    }
  }

  parameter_entries entries_;
  global_rank rank_;
  memory_kind memory_;
  std::vector<planned_tensor> trained_;
  std::vector<planned_tensor> buffers_;
};

}  // namespace lockstep::detail
