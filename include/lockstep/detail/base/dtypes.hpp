// Questions about a dtype, and code that is chosen by one.
#pragma once

#include <cstdint>

#include "lockstep/dtype.hpp"

namespace lockstep::detail {

LOCKSTEP_DETAIL_HOST_DEVICE constexpr bool is_floating(dtype type) noexcept { return type <= dtype::bf16; }
LOCKSTEP_DETAIL_HOST_DEVICE constexpr bool is_half(dtype type) noexcept {
  return type == dtype::f16 || type == dtype::bf16;
}

/// The type in which elements are scaled and summed.
constexpr dtype arithmetic_type(dtype type) noexcept { return is_half(type) ? dtype::f32 : type; }

template <class T>
struct type_tag {
  using type = T;
};

/// Calls `visitor(type_tag<T>{})` for a floating dtype.
template <class Visitor>
decltype(auto) visit_floating(dtype type, const Visitor& visitor) {
  switch (type) {
    case dtype::f64: return visitor(type_tag<double>{});
    case dtype::f16: return visitor(type_tag<float16>{});
    case dtype::bf16: return visitor(type_tag<bfloat16>{});
    default: return visitor(type_tag<float>{});
  }
}

/// Calls `visitor(type_tag<T>{})` for an integer dtype.
template <class Visitor>
decltype(auto) visit_integer(dtype type, const Visitor& visitor) {
  switch (type) {
    case dtype::i8: return visitor(type_tag<std::int8_t>{});
    case dtype::u8: return visitor(type_tag<std::uint8_t>{});
    case dtype::i16: return visitor(type_tag<std::int16_t>{});
    case dtype::u16: return visitor(type_tag<std::uint16_t>{});
    case dtype::i32: return visitor(type_tag<std::int32_t>{});
    case dtype::u32: return visitor(type_tag<std::uint32_t>{});
    case dtype::i64: return visitor(type_tag<std::int64_t>{});
    default: return visitor(type_tag<std::uint64_t>{});
  }
}

}  // namespace lockstep::detail
