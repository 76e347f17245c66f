// The fields of a plain struct, found without any help from its author.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>

namespace lockstep::detail::rpc {

inline constexpr std::size_t most_fields = 16;

template <std::size_t Count>
struct up_to : up_to<Count - 1> {};
template <>
struct up_to<0> {};

template <std::size_t Count, class /*Built*/>
using if_built = std::integral_constant<std::size_t, Count>;

// A struct takes as many `{}` as it has fields. Unlike any expression, `{}` counts an array as one, and so no pack can
// stand for these lists.
// clang-format off
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
template <class T> if_built<0, T> count_fields(up_to<0>);
template <class T> if_built<1, decltype(T{{}})> count_fields(up_to<1>);
template <class T> if_built<2, decltype(T{{},{}})> count_fields(up_to<2>);
template <class T> if_built<3, decltype(T{{},{},{}})> count_fields(up_to<3>);
template <class T> if_built<4, decltype(T{{},{},{},{}})> count_fields(up_to<4>);
template <class T> if_built<5, decltype(T{{},{},{},{},{}})> count_fields(up_to<5>);
template <class T> if_built<6, decltype(T{{},{},{},{},{},{}})> count_fields(up_to<6>);
template <class T> if_built<7, decltype(T{{},{},{},{},{},{},{}})> count_fields(up_to<7>);
template <class T> if_built<8, decltype(T{{},{},{},{},{},{},{},{}})> count_fields(up_to<8>);
template <class T> if_built<9, decltype(T{{},{},{},{},{},{},{},{},{}})> count_fields(up_to<9>);
template <class T> if_built<10, decltype(T{{},{},{},{},{},{},{},{},{},{}})> count_fields(up_to<10>);
template <class T> if_built<11, decltype(T{{},{},{},{},{},{},{},{},{},{},{}})> count_fields(up_to<11>);
template <class T> if_built<12, decltype(T{{},{},{},{},{},{},{},{},{},{},{},{}})> count_fields(up_to<12>);
template <class T> if_built<13, decltype(T{{},{},{},{},{},{},{},{},{},{},{},{},{}})> count_fields(up_to<13>);
template <class T> if_built<14, decltype(T{{},{},{},{},{},{},{},{},{},{},{},{},{},{}})> count_fields(up_to<14>);
template <class T> if_built<15, decltype(T{{},{},{},{},{},{},{},{},{},{},{},{},{},{},{}})> count_fields(up_to<15>);
template <class T> if_built<16, decltype(T{{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{}})> count_fields(up_to<16>);
template <class T> if_built<17, decltype(T{{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{}})> count_fields(up_to<17>);
#pragma GCC diagnostic pop
// clang-format on

template <class T>
inline constexpr std::size_t field_count = decltype(count_fields<T>(up_to<most_fields + 1>{}))::value;

template <class Derived>
struct any_base_of {
  template <class Base, class = std::enable_if_t<std::is_base_of_v<Base, Derived> && !std::is_same_v<Base, Derived>>>
  operator Base() const;
};

template <class T, class = void>
inline constexpr bool has_base = false;
template <class T>
inline constexpr bool has_base<T, std::void_t<decltype(T{any_base_of<T>{}})>> = true;

template <class T>
constexpr bool has_known_fields() noexcept {
  if constexpr (std::is_class_v<T> && std::is_aggregate_v<T>) {
    return field_count<T> >= 1 && field_count<T> <= most_fields && !has_base<T>;
  } else {
    return false;
  }
}

/// A tuple of references. If the compiler stops here, the struct has a bit-field, or a member with no default
/// constructor.
template <class T>
auto fields_of(T& value) noexcept {
  constexpr std::size_t count = field_count<std::remove_const_t<T>>;
  // clang-format off
  if constexpr (count == 1) { auto& [a] = value; return std::tie(a); }
  else if constexpr (count == 2) { auto& [a,b] = value; return std::tie(a,b); }
  else if constexpr (count == 3) { auto& [a,b,c] = value; return std::tie(a,b,c); }
  else if constexpr (count == 4) { auto& [a,b,c,d] = value; return std::tie(a,b,c,d); }
  else if constexpr (count == 5) { auto& [a,b,c,d,e] = value; return std::tie(a,b,c,d,e); }
  else if constexpr (count == 6) { auto& [a,b,c,d,e,f] = value; return std::tie(a,b,c,d,e,f); }
  else if constexpr (count == 7) { auto& [a,b,c,d,e,f,g] = value; return std::tie(a,b,c,d,e,f,g); }
  else if constexpr (count == 8) { auto& [a,b,c,d,e,f,g,h] = value; return std::tie(a,b,c,d,e,f,g,h); }
  else if constexpr (count == 9) { auto& [a,b,c,d,e,f,g,h,i] = value; return std::tie(a,b,c,d,e,f,g,h,i); }
  else if constexpr (count == 10) { auto& [a,b,c,d,e,f,g,h,i,j] = value; return std::tie(a,b,c,d,e,f,g,h,i,j); }
  else if constexpr (count == 11) { auto& [a,b,c,d,e,f,g,h,i,j,k] = value; return std::tie(a,b,c,d,e,f,g,h,i,j,k); }
  else if constexpr (count == 12) { auto& [a,b,c,d,e,f,g,h,i,j,k,l] = value; return std::tie(a,b,c,d,e,f,g,h,i,j,k,l); }
  else if constexpr (count == 13) { auto& [a,b,c,d,e,f,g,h,i,j,k,l,m] = value; return std::tie(a,b,c,d,e,f,g,h,i,j,k,l,m); }
  else if constexpr (count == 14) { auto& [a,b,c,d,e,f,g,h,i,j,k,l,m,n] = value; return std::tie(a,b,c,d,e,f,g,h,i,j,k,l,m,n); }
  else if constexpr (count == 15) { auto& [a,b,c,d,e,f,g,h,i,j,k,l,m,n,o] = value; return std::tie(a,b,c,d,e,f,g,h,i,j,k,l,m,n,o); }
  else { auto& [a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p] = value; return std::tie(a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p); }
  // clang-format on
}

}  // namespace lockstep::detail::rpc
