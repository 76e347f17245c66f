// Makes Eigen's dense matrices and arrays tensors, and the maps, references and blocks of them that have no gaps.
#pragma once

#include <Eigen/Core>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "lockstep/detail/base/tensor_source.hpp"

namespace lockstep {

template <>
struct dtype_traits<Eigen::half> : std::integral_constant<dtype, dtype::f16> {};
template <>
struct dtype_traits<Eigen::bfloat16> : std::integral_constant<dtype, dtype::bf16> {};

namespace detail {

template <class Derived>
std::true_type derives_from_eigen_dense(const Eigen::DenseBase<Derived>*);
std::false_type derives_from_eigen_dense(...);

template <class T>
inline constexpr bool is_eigen_dense = decltype(derives_from_eigen_dense(std::declval<T*>()))::value;

template <class Derived>
std::true_type derives_from_eigen_plain(const Eigen::PlainObjectBase<Derived>*);
std::false_type derives_from_eigen_plain(...);

template <class T>
inline constexpr bool owns_eigen_storage = decltype(derives_from_eigen_plain(std::declval<T*>()))::value;

/// A map, a reference or a block only describes memory.
template <class T>
struct tensor_keeper<T, std::enable_if_t<is_eigen_dense<T> && !owns_eigen_storage<T>>> : view_keeper {};

}  // namespace detail

template <class T>
struct tensor_traits<T, std::enable_if_t<detail::is_eigen_dense<T>>> {  // NOLINT(modernize-avoid-c-arrays)
  static_assert((T::Flags & Eigen::DirectAccessBit) != 0,
                "an Eigen expression has no memory: evaluate it into a Matrix or an Array, and pass that");

  /// Throws for a block with gaps, such as a row of a column-major matrix.
  static tensor_view view(T& tensor) {
    const tensor_view flat = host_view(tensor.data(), static_cast<std::size_t>(tensor.size()));
    if constexpr (T::IsVectorAtCompileTime) {
      return flat.with_shape({tensor.size()}, {tensor.innerStride()});
    } else {
      return flat.with_shape({tensor.rows(), tensor.cols()}, {tensor.rowStride(), tensor.colStride()});
    }
  }

  /// Sizes an empty gradient that owns its memory.
  template <class Owner = T, class = std::enable_if_t<std::is_base_of_v<Eigen::PlainObjectBase<Owner>, Owner>>>
  static void create(Owner& gradient, const tensor_view& value) {
    if constexpr (T::IsVectorAtCompileTime) {
      gradient.setZero(static_cast<Eigen::Index>(value.size()));
    } else {
      const std::size_t rows = value.dimensions() == 0 ? 1 : value.extent(0);
      gradient.setZero(static_cast<Eigen::Index>(rows), static_cast<Eigen::Index>(rows == 0 ? 0 : value.size() / rows));
    }
  }
};

}  // namespace lockstep
