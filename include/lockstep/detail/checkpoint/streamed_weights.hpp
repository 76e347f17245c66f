// Writes one weight file from the ranks' parts of a model. They pass through the first rank a chunk at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/safetensors_format.hpp"
#include "lockstep/detail/checkpoint/state_items.hpp"

namespace lockstep::detail {

class streamed_weights {
 public:
  /// Collective. It borrows all three.
  streamed_weights(const file_team& team, const byte_mover& mover, const shard_lister& model)
      : team_(team), mover_(mover) {
    team.all_do([&] { list_own(model()); });
  }

  /// Collective. If any rank fails, all throw, and `path` stays as it was.
  void save(const std::string& path, const file_metadata& metadata) {
    const std::vector<std::string> listed = team_.gather(encode_own());
    team_.all_do([&] {
      if (team_.rank() != 0) return;
      decode_all(listed);
      const std::string header = safetensors_header(path, tiled_tensors(), metadata);
      file_.emplace(path).append(header.data(), header.size());
    });
    for (const part& each : parts_) {
      if (each.member != team_.rank()) {
        receive(each);
      } else {
        append_tensor(*this, each.own, team_.gpu());
      }
    }
    team_.all_do([&] {
      if (failure_) std::rethrow_exception(failure_);
      if (file_) file_->commit();
    });
  }

  /// The next bytes of this rank's parts.
  void append(const void* data, std::size_t bytes) {
    if (team_.rank() == 0) return write(data, bytes);
    for (std::size_t done = 0; done < bytes; done += file_chunk_bytes) {
      mover_(host_view(static_cast<const std::byte*>(data) + done, std::min(file_chunk_bytes, bytes - done), dtype::u8),
             static_cast<int>(team_.rank()), 0);
    }
  }

 private:
  struct part {
    named_view whole;  ///< Without data.
    std::uint64_t offset = 0;
    std::uint64_t size = 0;
    std::size_t member = 0;
    tensor_view own{};
  };

  /// All ranks sort alike, so each sends its parts in the order in which the first asks for them.
  void sort_parts() {
    std::sort(parts_.begin(), parts_.end(), [](const part& a, const part& b) {
      if (is_stored_before(a.whole, b.whole)) return true;
      return !is_stored_before(b.whole, a.whole) && a.offset < b.offset;
    });
  }

  void list_own(const shard_listing& listing) {
    require_all_stages(team_.members(), listing);
    for (const listed_shard& each : listing.tensors) {
      if (team_.members().has_member(each.copy_of)) continue;
      tensor_view own = each.own();
      require_reachable(each.name, own, team_.gpu(), /*written=*/false);
      // Only a part that is the whole can have another layout than the file's.
      if (!is_row_major(each.value)) own = laid_out(own, tensor_form::of(each.value).shape, strides_of(each.value));
      parts_.push_back({{each.name, each.value}, each.part.offset, each.part.size, team_.rank(), own});
    }
    sort_parts();
  }

  std::string encode_own() const {
    wire_writer out;
    for (const part& each : parts_) {
      out.put_text(each.whole.name).put(each.whole.view.type()).put_list(tensor_form::of(each.whole.view).shape);
      out.put(each.offset).put(each.size);
    }
    return out.bytes();
  }

  void decode_all(const std::vector<std::string>& listed) {
    for (std::size_t member = 1; member < listed.size(); ++member) {
      for (wire_reader in(listed[member]); !in.done();) {
        const std::string name(in.get_text());
        const auto type = in.get<dtype>();
        const tensor_form form{{}, in.get_list<std::uint64_t>()};
        const tensor_view whole = host_view(static_cast<void*>(nullptr), form.size(), type).with_shape(form.shape);
        parts_.push_back({{name, whole}, in.get<std::uint64_t>(), in.get<std::uint64_t>(), member});
      }
    }
    sort_parts();
  }

  std::vector<named_view> tiled_tensors() const {
    std::vector<named_view> tensors;
    std::uint64_t covered = 0;
    for (std::size_t index = 0; index < parts_.size(); ++index) {
      const part& each = parts_[index];
      const bool is_last = index + 1 == parts_.size() || parts_[index + 1].whole.name != each.whole.name;
      if (each.offset != covered || (is_last && covered + each.size != each.whole.view.size())) {
        throw error(error_kind::usage, concat("the ranks' parts of \"", each.whole.name, "\" overlap or leave a gap; ",
                                              "pass a communicator that has all ranks of the model"));
      }
      covered = is_last ? 0 : covered + each.size;
      if (is_last) tensors.push_back(each.whole);
    }
    return tensors;
  }

  void receive(const part& from) {
    const std::size_t bytes = from.size * size_of(from.whole.view.type());
    for (std::size_t done = 0; done < bytes; done += file_chunk_bytes) {
      chunk_.resize(std::min(file_chunk_bytes, bytes - done));
      mover_(host_view(chunk_.data(), chunk_.size(), dtype::u8), static_cast<int>(from.member), 0);
      write(chunk_.data(), chunk_.size());
    }
  }

  /// After a failure the other ranks still send, so it is thrown only once they are done.
  void write(const void* data, std::size_t bytes) {
    try {
      if (!failure_) file_->append(data, bytes);
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  }

  const file_team& team_;
  const byte_mover& mover_;
  std::vector<part> parts_;  ///< This rank's, and on the first rank those of all.
  std::optional<output_file> file_;
  std::exception_ptr failure_;
  std::vector<std::byte> chunk_;
};

}  // namespace lockstep::detail
