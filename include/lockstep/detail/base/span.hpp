// A borrowed run of elements: the part of C++20's std::span that C++17 lacks.
#pragma once

#include <cstddef>
#include <iterator>
#include <type_traits>
#include <utility>

namespace lockstep::detail {

template <class T>
class span {
 public:
  constexpr span() noexcept = default;
  constexpr span(T* data, std::size_t size) noexcept : data_(data), size_(size) {}

  template <class Container, class Element = std::remove_pointer_t<decltype(std::data(std::declval<Container&>()))>,
            class = std::enable_if_t<std::is_same_v<std::remove_const_t<Element>, std::remove_const_t<T>> &&
                                     std::is_convertible_v<Element*, T*>>>
  constexpr span(Container&& container) noexcept  // NOLINT(*-forwarding-reference-overload)
      : data_(std::data(container)), size_(std::size(container)) {}

  constexpr T* data() const noexcept { return data_; }
  constexpr std::size_t size() const noexcept { return size_; }
  constexpr bool empty() const noexcept { return size_ == 0; }
  constexpr T* begin() const noexcept { return data_; }
  constexpr T* end() const noexcept { return data_ + size_; }
  constexpr T& operator[](std::size_t index) const noexcept { return data_[index]; }
  constexpr T& back() const noexcept { return data_[size_ - 1]; }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace lockstep::detail
