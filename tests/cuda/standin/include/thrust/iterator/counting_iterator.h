// Stands in for Thrust's, whose headers pull in the toolkit's own types and so clash with the other stand-ins.
#pragma once

namespace thrust {

template <class Number>
class counting_iterator {
 public:
  explicit counting_iterator(Number first) : first_(first) {}
  Number operator[](int offset) const { return first_ + static_cast<Number>(offset); }

 private:
  Number first_;
};

}  // namespace thrust
