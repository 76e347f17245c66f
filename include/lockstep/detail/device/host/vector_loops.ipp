// The bodies of `vector_loops`, for registers of any width. A template cannot choose its target, so each instruction
// set includes this in its own namespace, after its `floats`, `lanes` and conversions and the two target macros.

inline constexpr std::size_t width = sizeof(floats) / sizeof(float);
inline constexpr std::size_t stride = 4 * width;

/// Rounded by itself. Where the target has FMA, the compiler would otherwise fuse it with the next addition.
LOCKSTEP_DETAIL_TARGET_INLINE floats product(floats a, floats b) noexcept {
  floats rounded = a * b;
  __asm__("" : "+x"(rounded));
  return rounded;
}

template <dtype Type>
LOCKSTEP_DETAIL_TARGET bool sum_as(const weighted_sum& work) noexcept {
  using lane = lanes<Type>;
  constexpr std::size_t step = width * size_of(Type);
  // Copies, because the stores below may alias anything.
  const span<const reduce_source> sources = work.sources;
  const span<void* const> targets = work.targets;
  const std::size_t bytes = work.count * size_of(Type);
  const double factor = work.factor;
  const bool divides = work.divisor != 1;
  const floats divisor = broadcast(static_cast<float>(work.divisor));
  typename lane::stored_type seen{};
  for (std::size_t at = 0; at < bytes; at += 4 * step) {
    floats a = broadcast(-0.0F);
    floats b = a;
    floats c = a;
    floats d = a;
    for (const reduce_source& source : sources) {
      if (source.scale == 0) continue;
      const floats scale = broadcast(static_cast<float>(source.scale * factor));
      const std::byte* from = advance(source.data, at);
      if (source.cold) prefetch_ahead<4 * step>(source.data, at, bytes);
      a = a + product(lane::load(from), scale);
      b = b + product(lane::load(from + step), scale);
      c = c + product(lane::load(from + 2 * step), scale);
      d = d + product(lane::load(from + 3 * step), scale);
    }
    if (divides) {
      a = a / divisor;
      b = b / divisor;
      c = c / divisor;
      d = d / divisor;
    }
    const auto stored_a = lane::narrow(a);
    const auto stored_b = lane::narrow(b);
    const auto stored_c = lane::narrow(c);
    const auto stored_d = lane::narrow(d);
    seen = lane::watch(lane::watch(lane::watch(lane::watch(seen, stored_a), stored_b), stored_c), stored_d);
    for (void* target : targets) {
      std::byte* to = advance(target, at);
      lane::store(to, stored_a);
      lane::store(to + step, stored_b);
      lane::store(to + 2 * step, stored_c);
      lane::store(to + 3 * step, stored_d);
    }
  }
  return lane::saw_non_finite(seen);
}

inline bool sum(const weighted_sum& work, dtype type) noexcept {
  return visit_vector_dtype(type, [&](auto tag) { return sum_as<decltype(tag)::value>(work); });
}

template <dtype From, dtype To>
LOCKSTEP_DETAIL_TARGET bool convert_as(const conversion& work) noexcept {
  const std::byte* const from = work.from.at(0);
  std::byte* const to = work.to.at(0);
  const std::size_t count = work.to.count;
  const bool add = work.add;
  const floats scale = broadcast(static_cast<float>(work.scale));
  typename lanes<To>::stored_type seen{};
  for (std::size_t i = 0; i < count; i += width) {
    floats values = product(lanes<From>::load(from + i * size_of(From)), scale);
    if (add) values = values + lanes<To>::load(to + i * size_of(To));
    const auto stored = lanes<To>::narrow(values);
    seen = lanes<To>::watch(seen, stored);
    lanes<To>::store(to + i * size_of(To), stored);
  }
  return lanes<To>::saw_non_finite(seen);
}

inline bool convert(const conversion& work) noexcept {
  return visit_vector_dtype(work.from.type, [&](auto from) {
    using source = decltype(from);
    return visit_vector_dtype(work.to.type,
                              [&](auto to) { return convert_as<source::value, decltype(to)::value>(work); });
  });
}

template <dtype Type>
LOCKSTEP_DETAIL_TARGET bool any_non_finite_as(const slice& values) noexcept {
  using wide = lanes<dtype::f32>;
  wide::stored_type seen{};
  for (std::size_t i = 0; i < values.count; i += width) {
    seen = wide::watch(seen, wide::narrow(lanes<Type>::load(advance(values.data, i * size_of(Type)))));
  }
  return wide::saw_non_finite(seen);
}

inline bool any_non_finite(const slice& values) noexcept {
  return visit_vector_dtype(values.type, [&](auto tag) { return any_non_finite_as<decltype(tag)::value>(values); });
}

/// The square of a float is exact in fp64, so fusing it with the addition changes nothing.
template <dtype Type>
LOCKSTEP_DETAIL_TARGET void add_squares_as(const slice& values, portable::square_sums& sums) noexcept {
  // The partial sums fill two registers or four.
  constexpr bool takes_four = width < portable::square_lanes;
  struct {
    decltype(lower_doubles(floats{})) a, b, c, d;
  } held{};
  std::memcpy(&held, sums.data(), sizeof sums);
  for (std::size_t i = 0; i < values.count; i += portable::square_lanes) {
    const floats first = lanes<Type>::load(advance(values.data, i * size_of(Type)));
    held.a = held.a + lower_doubles(first) * lower_doubles(first);
    held.b = held.b + upper_doubles(first) * upper_doubles(first);
    if constexpr (takes_four) {
      const floats second = lanes<Type>::load(advance(values.data, (i + width) * size_of(Type)));
      held.c = held.c + lower_doubles(second) * lower_doubles(second);
      held.d = held.d + upper_doubles(second) * upper_doubles(second);
    }
  }
  std::memcpy(sums.data(), &held, sizeof sums);
}

inline void add_squares(const slice& values, portable::square_sums& sums) noexcept {
  visit_vector_dtype(values.type, [&](auto tag) { add_squares_as<decltype(tag)::value>(values, sums); });
}

LOCKSTEP_DETAIL_TARGET_INLINE void copy_line(std::byte* to, const std::byte* from) noexcept {
  using lane = lanes<dtype::f32>;
  for (std::size_t at = 0; at < cache_line_bytes; at += sizeof(floats)) {
    lane::store(to + at, lane::narrow(lane::load(from + at)));
  }
}

LOCKSTEP_DETAIL_TARGET inline void copy(std::byte* to, const std::byte* from, std::size_t bytes, bool cold) noexcept {
  for (std::size_t at = 0; at < bytes; at += cache_line_bytes) {
    if (cold) prefetch_ahead<cache_line_bytes>(from, at, bytes);
    copy_line(to + at, from + at);
  }
}

LOCKSTEP_DETAIL_TARGET inline void copy_and_refill(std::byte* to, std::byte* from, const std::byte* refill,
                                                   std::size_t bytes, bool cold) noexcept {
  using lane = lanes<dtype::f32>;
  for (std::size_t line = 0; line < bytes; line += cache_line_bytes) {
    if (cold) prefetch_ahead<cache_line_bytes>(refill, line, bytes);
    for (std::size_t at = line; at < line + cache_line_bytes; at += sizeof(floats)) {
      const floats taken = lane::load(from + at);
      lane::store(from + at, lane::narrow(lane::load(refill + at)));
      lane::store(to + at, lane::narrow(taken));
    }
  }
}

inline constexpr vector_loops loops{stride, sum, convert, any_non_finite, add_squares, copy, copy_and_refill};
