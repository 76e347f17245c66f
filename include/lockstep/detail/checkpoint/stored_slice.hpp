// Reads a stored tensor, or a range of it along one axis, without reading the rest.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/safetensors_format.hpp"

namespace lockstep::detail {

struct axis_range {
  /// In place of an axis: the tensor is taken as flat.
  static constexpr std::size_t flat = SIZE_MAX;
  static axis_range of_elements(std::uint64_t first, std::uint64_t count) noexcept {
    return {flat, first, first + count};
  }

  std::size_t axis = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint64_t step = 1;
};

/// It borrows the reader. Elements are counted in the row-major order of the slice.
class stored_slice {
 public:
  /// With no range, the whole tensor. Throws a data error if the range leaves it.
  stored_slice(const safetensors_reader& reader, const std::string& name, const std::optional<axis_range>& range)
      : reader_(reader), entry_(reader.entries().at(name)), form_(entry_.form), run_(form_.size()) {
    if (!range) return;
    if (range->axis == axis_range::flat && range->end <= form_.size()) {
      form_.shape = {run_ = range->end - range->begin};
      start_ = range->begin;
      return;
    }
    if (range->axis >= form_.shape.size() || range->end > form_.shape[range->axis]) {
      throw error(error_kind::data,
                  concat(reader.path(), " does not fit this model: its \"", name, "\" is ", form_.text(),
                         ", which has no slice from ", range->begin, " to ", range->end, " along axis ", range->axis));
    }
    const std::uint64_t extent = form_.shape[range->axis];
    const std::uint64_t taken = range->end == range->begin ? 0 : (range->end - range->begin - 1) / range->step + 1;
    form_.shape[range->axis] = taken;
    if (taken == extent) return;
    std::uint64_t inner = 1;
    for (std::size_t axis = range->axis + 1; axis < form_.shape.size(); ++axis) inner *= form_.shape[axis];
    const bool adjoin = range->step == 1 || taken == 1;
    start_ = range->begin * inner;
    run_ = adjoin ? taken * inner : inner;
    runs_in_block_ = adjoin ? 1 : taken;
    block_stride_ = extent * inner;
    run_stride_ = adjoin ? block_stride_ : range->step * inner;
  }

  const tensor_form& form() const noexcept { return form_; }

  void read(std::byte* to, std::uint64_t first, std::size_t count) {
    const std::size_t width = form_.width();
    const bool runs_are_close = run_stride_ != 0 && run_stride_ * width <= close_bytes;
    for (const std::uint64_t end = first + count; first < end;) {
      const std::uint64_t place = place_of(first);
      const std::size_t length = std::min(end - first, run_ - first % run_);
      if (!runs_are_close) {
        reader_.read(entry_, to, place, length);
      } else {
        if (place < window_start_ || place + length > window_start_ + window_.size() / width) {
          window_start_ = place;
          window_.resize(std::min<std::uint64_t>(place_of(end - 1) + 1 - place, window_bytes / width) * width);
          reader_.read(entry_, window_.data(), place, window_.size() / width);
        }
        std::memcpy(to, &window_[(place - window_start_) * width], length * width);
      }
      to += length * width;
      first += length;
    }
  }

 private:
  /// Runs that start this near each other are read together, as a call for each would cost more than the gaps do.
  static constexpr std::size_t close_bytes = 256;
  static constexpr std::size_t window_bytes = 4096;

  std::uint64_t place_of(std::uint64_t element) const noexcept {
    const std::uint64_t run = element / run_;
    return start_ + run / runs_in_block_ * block_stride_ + run % runs_in_block_ * run_stride_ + element % run_;
  }

  const safetensors_reader& reader_;
  const safetensors_reader::entry& entry_;
  tensor_form form_;
  // The slice is runs of adjoining elements. A block is the runs that share their indices before the axis.
  std::uint64_t run_;
  std::uint64_t start_ = 0;
  std::uint64_t runs_in_block_ = 1;
  std::uint64_t run_stride_ = 0;
  std::uint64_t block_stride_ = 0;
  std::vector<std::byte> window_;
  std::uint64_t window_start_ = 0;
};

}  // namespace lockstep::detail
