// Element types, and the reductions over them. Everything here is local.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lockstep/detail/base/attributes.hpp"
#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/half.hpp"

namespace lockstep {

enum class dtype : std::uint8_t { f64, f32, f16, bf16, i8, u8, i16, u16, i32, u32, i64, u64 };

/// The mean of integers is their sum divided by the world size, rounded towards zero. Integer sums wrap.
enum class reduce_op : std::uint8_t { sum, mean, min, max };

/// IEEE binary16. Conversions are explicit and round to nearest even.
struct float16 {
  std::uint16_t bits;

  float16() = default;
  explicit float16(float value) noexcept : bits(detail::narrow_to_f16(detail::bit_cast<std::uint32_t>(value))) {}
  explicit operator float() const noexcept { return detail::bit_cast<float>(detail::widen_f16(bits)); }
};

/// The upper half of an IEEE binary32. Conversions are explicit and round to nearest even.
struct bfloat16 {
  std::uint16_t bits;

  bfloat16() = default;
  explicit bfloat16(float value) noexcept : bits(detail::narrow_to_bf16(detail::bit_cast<std::uint32_t>(value))) {}
  explicit operator float() const noexcept { return detail::bit_cast<float>(std::uint32_t{bits} << 16U); }
};

/// The bytes of one element.
LOCKSTEP_DETAIL_HOST_DEVICE constexpr std::size_t size_of(dtype type) noexcept {
  switch (type) {
    case dtype::i8:
    case dtype::u8: return 1;
    case dtype::f16:
    case dtype::bf16:
    case dtype::i16:
    case dtype::u16: return 2;
    case dtype::f32:
    case dtype::i32:
    case dtype::u32: return 4;
    default: return 8;
  }
}

/// "fp32", "bf16", "int64" and so on.
constexpr const char* name_of(dtype type) noexcept {
  switch (type) {
    case dtype::f64: return "fp64";
    case dtype::f32: return "fp32";
    case dtype::f16: return "fp16";
    case dtype::bf16: return "bf16";
    case dtype::i8: return "int8";
    case dtype::u8: return "uint8";
    case dtype::i16: return "int16";
    case dtype::u16: return "uint16";
    case dtype::i32: return "int32";
    case dtype::u32: return "uint32";
    case dtype::i64: return "int64";
    case dtype::u64: return "uint64";
  }
  return "an unknown dtype";
}

/// Maps an element type to its dtype. For a half type of your own:
/// `template <> struct lockstep::dtype_traits<my_half> { static constexpr dtype value = dtype::f16; };`
template <class T, class Enable = void>
struct dtype_traits {};

template <>
struct dtype_traits<double> : std::integral_constant<dtype, dtype::f64> {};
template <>
struct dtype_traits<float> : std::integral_constant<dtype, dtype::f32> {};
template <>
struct dtype_traits<float16> : std::integral_constant<dtype, dtype::f16> {};
template <>
struct dtype_traits<bfloat16> : std::integral_constant<dtype, dtype::bf16> {};
template <>
struct dtype_traits<std::byte> : std::integral_constant<dtype, dtype::u8> {};

namespace detail {

constexpr dtype integer_dtype(std::size_t bytes, bool is_signed) noexcept {
  switch (bytes) {
    case 1: return is_signed ? dtype::i8 : dtype::u8;
    case 2: return is_signed ? dtype::i16 : dtype::u16;
    case 4: return is_signed ? dtype::i32 : dtype::u32;
    default: return is_signed ? dtype::i64 : dtype::u64;
  }
}

}  // namespace detail

template <class T>
struct dtype_traits<T, std::enable_if_t<std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) <= 8>>
    : std::integral_constant<dtype, detail::integer_dtype(sizeof(T), std::is_signed_v<T>)> {};

namespace detail {

template <class T, class = void>
inline constexpr bool has_dtype = false;
template <class T>
inline constexpr bool has_dtype<T, std::void_t<decltype(dtype_traits<std::remove_cv_t<T>>::value)>> = true;

template <class T>
constexpr dtype dtype_of() noexcept {
  static_assert(has_dtype<T>,
                "lockstep does not know this element type: specialise lockstep::dtype_traits for it, "
                "or pass a lockstep::dtype to host_view or device_view");
  if constexpr (has_dtype<T>) {
    constexpr dtype type = dtype_traits<std::remove_cv_t<T>>::value;
    static_assert(size_of(type) == sizeof(T), "lockstep::dtype_traits names a dtype of another size than the type's");
    return type;
  } else {
    return dtype::u8;
  }
}

}  // namespace detail
}  // namespace lockstep
