// Finds a handler whose own types would lose a part of the numbers that its function's signature declares.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

#include "lockstep/tensor.hpp"

namespace lockstep::detail::rpc {

template <class From, class To>
constexpr bool narrows() noexcept {
  if constexpr (std::is_arithmetic_v<From> && std::is_arithmetic_v<To>) {
    return std::is_integral_v<To> && (std::is_floating_point_v<From> || sizeof(To) < sizeof(From));
  } else {
    return false;
  }
}

template <class Result, class... Parameters>
std::tuple<plain_t<Parameters>...>* parameters_of(Result (*)(Parameters...));
template <class Result, class Class, class... Parameters>
std::tuple<plain_t<Parameters>...>* parameters_of(Result (Class::*)(Parameters...));
template <class Result, class Class, class... Parameters>
std::tuple<plain_t<Parameters>...>* parameters_of(Result (Class::*)(Parameters...) const);
template <class Callable>
auto parameters_of(const Callable&) -> decltype(parameters_of(&Callable::operator()));

template <class Taken, class... Declared, std::size_t... Index>
constexpr bool last_ones_narrow(std::index_sequence<Index...> /*places*/) noexcept {
  constexpr std::size_t taken = std::tuple_size_v<Taken>;
  if constexpr (taken >= sizeof...(Declared)) {
    return (narrows<Declared, std::tuple_element_t<taken - sizeof...(Declared) + Index, Taken>>() || ...);
  } else {
    return false;
  }
}

/// False for a handler that is a template.
template <class Handler, class Declared, class = void>
inline constexpr bool narrows_arguments = false;
template <class Handler, class... Declared>
inline constexpr bool narrows_arguments<Handler, std::tuple<Declared...>,
                                        std::void_t<decltype(parameters_of(std::declval<Handler&>()))>> =
    last_ones_narrow<std::remove_pointer_t<decltype(parameters_of(std::declval<Handler&>()))>, Declared...>(
        std::index_sequence_for<Declared...>{});

}  // namespace lockstep::detail::rpc
