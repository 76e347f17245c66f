// Stands in for Thrust's, as far as the stand-ins for CUB read it.
#pragma once

namespace thrust {

template <class Function, class Iterator>
struct transform_iterator {
  Iterator base;
  Function function;

  auto operator[](int offset) const { return function(base[offset]); }
};

template <class Function, class Iterator>
transform_iterator<Function, Iterator> make_transform_iterator(Iterator base, Function function) {
  return {base, function};
}

}  // namespace thrust
