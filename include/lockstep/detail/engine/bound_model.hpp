// A model's tensors as set-up found them. It checks each later view against that, by name.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/engine/bucket_plan.hpp"
#include "lockstep/detail/engine/overlap_finder.hpp"
#include "lockstep/detail/group/any_comm.hpp"
#include "lockstep/parameters.hpp"

namespace lockstep::detail {

/// A gradient as it is now. Its data is null if it does not exist.
struct found_gradient : slice {
  axis_order order = any_order;
};

class bound_model {
 public:
  /// Borrows `comm`.
  LOCKSTEP_DETAIL_COLD bound_model(parameters list, const any_comm& comm)
      : entries_(std::move(access::state(list))), comm_(comm), value_overlaps_(entries_.trained.size()) {
    for (const parameter_entry& entry : entries_.trained) {
      const tensor_view value = view_from(entry, entry.value);
      const tensor_view gradient = view_from(entry, entry.gradient);
      const dtype type = gradient.defined() ? gradient.type() : value.type();
      if (!is_floating(type))
        refuse(entry, concat("has a gradient of ", name_of(type), "; use a floating dtype, or add_buffer"));
      trained_.push_back(
          {value.size(), type, value.type(), order_of(value), static_cast<std::uint8_t>(value.dimensions())});
    }
    for (const parameter_entry& entry : entries_.buffers) {
      const tensor_view value = view_from(entry, entry.value);
      buffers_.push_back(
          {value.size(), value.type(), value.type(), order_of(value), static_cast<std::uint8_t>(value.dimensions())});
    }
    std::vector<slice> values;
    current_buffers(values);
    writable_values(values);
    for (std::size_t index = 0; index < size(); ++index) {
      require_one_layout(entry(index));
      const slice value = std::exchange(values[index], gradient(index));
      if (value.data != nullptr && value.data == values[index].data)
        refuse(entry(index),
               "is its own gradient; pass two tensors, and check that the traits' `view` takes a reference");
    }
    if (const auto pair = overlap_finder(size()).find([&](std::size_t index) { return values[index]; }))
      throw overlap_error(*pair, "gradient");
  }

  std::size_t size() const noexcept { return trained_.size(); }
  const std::vector<planned_tensor>& trained() const noexcept { return trained_; }
  const std::vector<planned_tensor>& buffers() const noexcept { return buffers_; }
  const parameter_entries& entries() const noexcept { return entries_; }
  const parameter_entry& entry(std::size_t index) const noexcept { return entries_.trained[index]; }

  /// A parameter's value as it is now.
  tensor_view value(std::size_t index) const {
    const tensor_view view = view_from(entry(index), entry(index).value);
    checked(entry(index), "value", view, trained_[index].count, trained_[index].value_type, value_places_[index]);
    return view;
  }

  /// One that does not exist has its value's order, in which it would be made.
  found_gradient gradient(std::size_t index) const {
    const parameter_entry& about = entry(index);
    const tensor_view view = view_from(about, about.gradient);
    for (const tensor_source& other : about.tied) {
      if (view_from(about, other).data() == view.data()) continue;
      refuse(about, "was added under two names, as one tensor with two gradients; add both uses into one");
    }
    const planned_tensor& planned = trained_[index];
    if (view.data() == nullptr || view.size() == 0) {
      const bool may_be_permuted = planned.order != any_order;
      return {{nullptr, planned.count, planned.type},
              may_be_permuted ? order_now(about, "value", view_from(about, about.value), planned) : any_order};
    }
    return {checked(about, "gradient", view, planned.count, planned.type, gradient_places_[index]),
            order_now(about, "gradient", view, planned)};
  }

  /// Makes a gradient that is null here, for a result in this order.
  slice create_gradient(std::size_t index, axis_order order) const {
    if (entry(index).gradient.create) entry(index).gradient.create(entry(index).value.view());
    const found_gradient made = gradient(index);
    if (made.data == nullptr) {
      refuse(entry(index),
             "has a null gradient here, but this step has one for it; give `add` a fourth argument that allocates it, "
             "or its tensor_traits a `create`, or allocate it beforehand and `skip` it");
    }
    if (!orders_agree(made.order, order))
      refuse(entry(index), "got a new gradient in another layout than its value's; give both one layout");
    return made;
  }

  // These three give the order of all the tensors together, which ranks must compare before they exchange them.
  axis_order current_values(std::vector<slice>& out) const {
    return current(entries_.trained, trained_, value_places_, out);
  }
  axis_order current_buffers(std::vector<slice>& out) const {
    return current(entries_.buffers, buffers_, buffer_places_, out);
  }
  axis_order writable_values(std::vector<slice>& out) {
    const axis_order order = current_values(out);
    if (const auto pair = value_overlaps_.find([&](std::size_t index) { return out[index]; }))
      throw overlap_error(*pair, "value");
    return order;
  }

  LOCKSTEP_DETAIL_COLD error usage_error(const parameter_entry& about, const std::string& problem) const {
    return {error_kind::usage, comm_.group().job_rank(), concat(title_of(about), " ", problem)};
  }

  /// Overlapping gradients would be scaled twice, and overlapping values updated twice.
  LOCKSTEP_DETAIL_COLD error overlap_error(std::pair<std::size_t, std::size_t> pair, const char* role) const {
    return usage_error(entry(pair.first),
                       concat("overlaps '", entry(pair.second).name, "' in its ", role,
                              "; give each its own memory, or tie the two by adding the same value and gradient"));
  }

  [[noreturn]] LOCKSTEP_DETAIL_COLD void refuse(const parameter_entry& about, const std::string& problem) const {
    throw usage_error(about, problem);
  }

 private:
  static std::string title_of(const parameter_entry& about) {
    return concat(about.gradient.view ? "parameter '" : "buffer '", about.name, "'");
  }

  tensor_view view_from(const parameter_entry& about, const tensor_source& source) const {
    try {
      return source.view();
    } catch (const error& failure) {
      refuse(about, concat("cannot be viewed: ", failure.what()));
    }
  }

  axis_order current(const std::vector<parameter_entry>& listed, const std::vector<planned_tensor>& planned,
                     std::vector<const void*>& places, std::vector<slice>& out) const {
    out.resize(listed.size());
    order_digest orders;
    for (std::size_t index = 0; index < listed.size(); ++index) {
      const tensor_view view = view_from(listed[index], listed[index].value);
      if (view.data() == nullptr && view.size() != 0)
        refuse(listed[index], "has a null value; allocate it before set-up");
      out[index] =
          checked(listed[index], "value", view, planned[index].count, planned[index].value_type, places[index]);
      orders.add(index, order_now(listed[index], "value", view, planned[index]));
    }
    return orders.value();
  }

  slice checked(const parameter_entry& about, const char* role, const tensor_view& view, std::size_t count, dtype type,
                const void*& last_place) const {
    if (view.size() != count || view.type() != type) {
      refuse(about, concat("has a ", role, " of ", view.size(), " x ", name_of(view.type()), ", but set-up expects ",
                           count, " x ", name_of(type),
                           "; a gradient is as large as its value, and after a change to either "
                           "every rank calls `rebind` or `resize`"));
    }
    if (count == 0) return {nullptr, 0, type};
    if (view.memory() != comm_.memory()) {
      refuse(about, concat("has its ", role, " in ", describe(view.memory()), ", but the communicator works on ",
                           describe(comm_.memory()),
                           "; check for host_view against device_view, and which connect was called"));
    }
    if (view.read_only()) refuse(about, concat("has a const ", role, ", which the library must write to"));
    if (view.data() != last_place && view.data() != nullptr) {
      if (const std::string where = comm_.misplacement(view.data()); !where.empty())
        refuse(about, concat("has its ", role, " ", where));
      last_place = view.data();
    }
    return slice_of(view);
  }

  /// A flat view is taken to lie as the value did at set-up. A change is right if all ranks make it, and the update
  /// follows it; ranks compare the first, and only the program knows the second.
  axis_order order_now(const parameter_entry& about, const char* role, const tensor_view& view,
                       const planned_tensor& planned) const {
    const axis_order order = order_of(view);
    if (order == any_order) return planned.order;
    if (!orders_agree(order, planned.order) && view.dimensions() == planned.dimensions &&
        !std::exchange(has_warned_, true)) {
      comm_.warn(title_of(about), " now has a ", role, " of ", describe(view),
                 ", in another layout than at set-up; keep one layout for a value, its gradient and its optimizer "
                 "state, and after a change call `rebind` on every rank");
    }
    return order;
  }

  /// A value and a gradient that both state a shape must lie in memory in the same order.
  LOCKSTEP_DETAIL_COLD void require_one_layout(const parameter_entry& about) const {
    const tensor_view value = about.value.view();
    const tensor_view gradient = about.gradient.view();
    if (gradient.data() == nullptr || gradient.dimensions() != value.dimensions()) return;
    for (std::size_t i = 0; i < value.dimensions(); ++i) {
      if (value.extent(i) > 1 && value.extent(i) == gradient.extent(i) && value.stride(i) != gradient.stride(i)) {
        refuse(about,
               concat("is ", describe(value), ", but its gradient is ", describe(gradient), "; give both one layout"));
      }
    }
  }

  parameter_entries entries_;
  const any_comm& comm_;
  // Where each tensor was when it was last found to be in the device's memory.
  mutable std::vector<const void*> value_places_ = std::vector<const void*>(entries_.trained.size());
  mutable std::vector<const void*> gradient_places_ = value_places_;
  mutable std::vector<const void*> buffer_places_ = std::vector<const void*>(entries_.buffers.size());
  std::vector<planned_tensor> trained_;
  std::vector<planned_tensor> buffers_;
  overlap_finder value_overlaps_;
  mutable bool has_warned_ = false;
};

}  // namespace lockstep::detail
