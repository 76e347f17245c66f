// Lists of slices that take several pieces to pass through the slots.
#include <doctest/doctest.h>

#include "support/host_backend.hpp"
#include "support/tensor.hpp"

namespace {

/// Floats in slices with gaps between them. There are too many slices to list, so that threads stage them too.
class scattered_floats {
 public:
  scattered_floats() {
    test::random_stream random(1);
    std::size_t at = 0;
    for (std::size_t index = 0; index < 8300; ++index) {
      const std::size_t count = index % 2000 == 7 ? 70'001 : random.below(index % 16 == 0 ? 400 : 40);
      slices.push_back({&memory_.at(at), count, lockstep::dtype::f32});
      at += count + 1;
      total += count;
    }
  }

  template <class Value>
  void fill(const Value& value) {
    for_each([&](float& element, std::size_t i) { element = static_cast<float>(value(i)); });
  }

  /// Counts the gaps that were written, too.
  template <class Value>
  std::size_t differences_from(const Value& value) {
    std::size_t wrong = 0;
    for_each([&](float& element, std::size_t i) { wrong += element != static_cast<float>(value(i)) ? 1U : 0U; });
    for (const auto& each : slices) wrong += static_cast<float*>(each.data)[each.count] != gap ? 1U : 0U;
    return wrong;
  }

  std::vector<lockstep::detail::slice> slices;
  std::size_t total = 0;

 private:
  static constexpr float gap = -1;

  template <class Visit>
  void for_each(const Visit& visit) {
    std::size_t i = 0;
    for (const auto& each : slices) {
      for (std::size_t k = 0; k < each.count; ++k) visit(static_cast<float*>(each.data)[k], i++);
    }
  }

  std::vector<float> memory_ = std::vector<float>(700'000, gap);
};

}  // namespace

TEST_CASE("slices are reduced and gathered in several pieces, with uneven owners <test::shared_memory>") {
  namespace detail = lockstep::detail;
  for (const int ranks : {2, 3}) {
    test::shared_memory::run(ranks, [](lockstep::host::communicator& world) {
      auto& comm = detail::comm_of(world);
      detail::fused_collectives& fused = *comm.transport().fused();
      scattered_floats data;
      const auto make = [&](detail::operation kind, const auto& perform) {
        comm.device().enqueue(comm.stream(), [&] {
          comm.make(comm.group().call_of({}, kind, {nullptr, data.total, lockstep::dtype::f32}), perform);
        });
      };
      const auto rank = static_cast<std::size_t>(world.rank().value());
      const auto size = static_cast<std::size_t>(world.size());
      const auto own = [&](std::size_t i) { return i + rank; };
      const auto sum = [&](std::size_t i) { return i * size + size * (size - 1) / 2; };

      data.fill(own);
      make(detail::operation::all_reduce,
           [&](const detail::call& made) { fused.all_reduce_slices(made, data.slices, 1, made.signature.type); });
      CHECK(data.differences_from(sum) == 0);

      std::vector<std::size_t> offsets{0, 150'003, 150'020};
      offsets.resize(size);
      offsets.push_back(data.total);
      const detail::partition owners(offsets);
      data.fill(own);
      make(detail::operation::reduce_scatter, [&](const detail::call& made) {
        fused.reduce_scatter_slices(made, data.slices, owners, 1, made.signature.type);
      });
      CHECK(data.differences_from(
                [&](std::size_t i) { return i >= offsets[rank] && i < offsets[rank + 1] ? sum(i) : own(i); }) == 0);
      make(detail::operation::all_gather,
           [&](const detail::call& made) { fused.all_gather_slices(made, data.slices, owners); });
      CHECK(data.differences_from(sum) == 0);
    });
  }
}
