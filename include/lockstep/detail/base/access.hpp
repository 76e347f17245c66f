// The one friend of the public classes, through which the library reaches what they keep private.
#pragma once

#include <memory>
#include <utility>

namespace lockstep::detail {

struct access {
  template <class Handle>
  static auto& state(Handle& handle) noexcept {
    return handle.state_;
  }

  template <class Handle, class... Arguments>
  static Handle make(Arguments&&... arguments) {
    return Handle(std::forward<Arguments>(arguments)...);
  }

  template <class Handle, class... Arguments>
  static std::unique_ptr<Handle> make_unique(Arguments&&... arguments) {
    return std::unique_ptr<Handle>(new Handle(std::forward<Arguments>(arguments)...));
  }
};

}  // namespace lockstep::detail
