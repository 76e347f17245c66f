// How a pipeline and the program's functions call each other, whatever the device.
#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include "lockstep/detail/base/weight_data.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

/// What a `micro_batch` asks of its stage.
class stage_calls {
 public:
  virtual std::size_t index() const noexcept = 0;
  virtual std::size_t in_flight_index() const noexcept = 0;
  virtual std::size_t inputs() const noexcept = 0;
  virtual tensor_view input(std::size_t which) const = 0;
  virtual void add_output(const tensor_view& output) = 0;
  virtual void set_weight(const weight_data& own) = 0;
  virtual tensor_view output_gradient(std::size_t which) const = 0;
  virtual void set_input_gradient(const tensor_view& gradient, std::size_t which) = 0;
  virtual void ready(std::size_t parameter) = 0;
  virtual void skip(std::size_t parameter) = 0;

 protected:
  ~stage_calls() = default;
};

/// Borrows a callable for the length of a call. A `std::function` might allocate in every step.
template <class Argument>
class callback {
 public:
  template <class Callable, class = std::enable_if_t<!std::is_same_v<plain_t<Callable>, callback> &&
                                                     std::is_invocable_v<Callable&, Argument&>>>
  callback(Callable&& callable) noexcept {  // NOLINT(*-forwarding-reference-overload, *-missing-std-forward)
    using type = std::remove_reference_t<Callable>;
    if constexpr (std::is_function_v<type>) {
      function_ = callable;
    } else {
      object_ = std::addressof(callable);
      call_ = call_object<type>;
    }
  }

  void operator()(Argument& argument) const { function_ != nullptr ? function_(argument) : call_(object_, argument); }

 private:
  template <class Callable>
  static void call_object(const void* object, Argument& argument) {
    (*static_cast<Callable*>(const_cast<void*>(object)))(argument);
  }

  void (*function_)(Argument&) = nullptr;
  const void* object_ = nullptr;
  void (*call_)(const void*, Argument&) = nullptr;
};

}  // namespace lockstep::detail
