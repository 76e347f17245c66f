// Cuts concatenated documents into blocks of one length, before any sampler deals them out.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/error.hpp"

namespace lockstep {

/// The tokens that one document gives to one block.
struct block_piece {
  std::uint64_t document = 0;
  std::uint64_t offset = 0;  ///< In the document.
  std::uint64_t length = 0;
};

struct block_options {
  bool drop_last = false;  ///< Leaves out a last block that is short.
};

/// A block is a sample: give `size()` to a `batch_sampler`. It keeps 8 bytes per document, borrows nothing,
/// and may be read from many threads.
class document_blocks {
 public:
  /// `lengths` is a range of integers: each document's tokens, with any separator counted in.
  template <class Lengths>
  document_blocks(const Lengths& lengths, std::uint64_t block_length, const block_options& options = {})
      : block_length_(block_length) {
    if (block_length == 0) throw error(error_kind::usage, "the block length is 0; it must be at least 1");
    for (const auto& each : lengths) {
      const auto length = static_cast<std::uint64_t>(static_cast<std::int64_t>(each));
      if (length > INT64_MAX - starts_.back()) {
        throw error(error_kind::usage, detail::concat("the length of document ", starts_.size() - 1, " is ", each,
                                                      "; lengths must be at least 0, and total less than 2^63"));
      }
      starts_.push_back(starts_.back() + length);
    }
    size_ =
        options.drop_last ? starts_.back() / block_length : detail::divide_rounding_up(starts_.back(), block_length);
  }

  /// The number of blocks.
  std::uint64_t size() const noexcept { return size_; }

  /// Where a block begins in the concatenation, for tokens that are stored as one array.
  std::uint64_t first_token(std::uint64_t block) const {
    if (block >= size_) {
      throw error(error_kind::usage, detail::concat("there is no block ", block, " among ", size_));
    }
    return block * block_length_;
  }

  /// The block length, or less for the last block.
  std::uint64_t length(std::uint64_t block) const {
    return std::min(block_length_, starts_.back() - first_token(block));
  }

  /// The parts of a block, in order. Empty documents give none.
  std::vector<block_piece> pieces(std::uint64_t block) const {
    std::vector<block_piece> result;
    const std::uint64_t end = first_token(block) + length(block);
    for (std::uint64_t at = first_token(block); at < end; at += result.back().length) {
      const auto after = std::upper_bound(starts_.begin(), starts_.end(), at);
      result.push_back(
          {static_cast<std::uint64_t>(after - starts_.begin()) - 1, at - after[-1], std::min(end, *after) - at});
    }
    return result;
  }

 private:
  std::vector<std::uint64_t> starts_{0};
  std::uint64_t block_length_;
  std::uint64_t size_ = 0;
};

}  // namespace lockstep
