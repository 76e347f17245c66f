// The commits that a rank holds. They outlive its job, for the job of the survivors.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/detail/checkpoint/manifest.hpp"
#include "lockstep/detail/checkpoint/state_items.hpp"
#include "lockstep/detail/checkpoint/tensor_bytes.hpp"
#include "lockstep/detail/control/wire.hpp"

namespace lockstep::detail {

/// Tensors, or parts of them, and a rank's own bytes, in one block that travels as it is. It begins with the length of
/// its header. It keeps its memory when it is filled again, since fresh pages would take longer than the copy.
class bundle {
 public:
  struct piece {
    std::string name;
    tensor_form whole;
    part_layout place;
    tensor_shape strides;  ///< Of the layout in which `place` counts.
    bool may_have_padding = false;
    std::string_view bytes;
  };

  struct contents {
    std::map<std::string, std::string> blobs;
    std::vector<piece> pieces;  ///< They borrow the bundle.
  };

  std::byte* data() noexcept { return bytes_.data(); }
  std::size_t size() const noexcept { return bytes_.size(); }
  std::string_view text() const noexcept { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

  /// The contents are lost.
  void resize(std::size_t size) {
    if (size > bytes_.capacity()) bytes_ = std::vector<std::byte>();
    bytes_.resize(size);
  }

  void fill(const std::vector<state_item>& items, const std::map<std::string, blob_entry>& blobs,
            const gpu_copies& gpu) {
    wire_writer header;
    header.put(blobs.size());
    for (const auto& blob : blobs) header.put_text(blob_key(blob.first)).put_text(*blob.second.bytes);
    std::size_t data_bytes = 0;
    for (const state_item& item : items) {
      require_reachable(item.name, item.view, gpu, /*written=*/false);
      header.put_text(item.name).put_text(item.whole.type).put_list(item.whole.shape).put(item.place);
      header.put_list(item.sharded ? item.strides : strides_of(item.view)).put(item.may_have_padding);
      header.put(item.view.size_bytes());
      data_bytes += item.view.size_bytes();
    }
    const std::string front = wire_writer().put_text(header.bytes()).bytes();
    resize(front.size() + data_bytes);
    cursor out{data()};
    out.append(front.data(), front.size());
    for (const state_item& item : items) {
      const tensor_view& view = item.view;
      if (item.sharded && !is_row_major(view)) {
        append_tensor(out, view, gpu);
      } else if (view.memory() == memory_kind::host) {
        out.append(view.data(), view.size_bytes());
      } else if (view.size() != 0) {
        gpu.download(std::exchange(out.next, out.next + view.size_bytes()), view.data(), view.size_bytes());
      }
    }
  }

  contents read() const {
    wire_reader in(wire_reader(text()).get_text());
    std::string_view rest = text().substr(sizeof(std::uint64_t) + wire_reader(text()).get<std::uint64_t>());
    contents found;
    for (auto left = in.get<std::size_t>(); left != 0; --left) {
      const std::string key(in.get_text());
      found.blobs[key] = in.get_text();
    }
    while (!in.done()) {
      found.pieces.push_back({std::string(in.get_text()),
                              {std::string(in.get_text()), in.get_list<std::uint64_t>()},
                              in.get<part_layout>(),
                              in.get_list<std::uint64_t>(),
                              in.get<bool>(),
                              rest.substr(0, in.get<std::size_t>())});
      rest.remove_prefix(found.pieces.back().bytes.size());
    }
    return found;
  }

 private:
  struct cursor {
    std::byte* next;
    void append(const void* from, std::size_t bytes) noexcept {
      if (bytes != 0) std::memcpy(std::exchange(next, next + bytes), from, bytes);
    }
  };

  std::vector<std::byte> bytes_;
};

/// Later commits compare greater.
struct commit_name {
  std::uint64_t job = 0;  ///< The job's number; 0 for no commit.
  std::uint64_t count = 0;

  bool operator<(const commit_name& other) const noexcept {
    return std::tie(job, count) < std::tie(other.job, other.count);
  }
  bool operator==(const commit_name& other) const noexcept { return job == other.job && count == other.count; }
};

/// What one rank has of a commit. A bundle stands here only once it is whole.
struct held_commit {
  commit_name name;
  std::vector<std::uint64_t> part_bytes;  ///< For each rank that made the commit; 0 if it had nothing of its own.
  bundle shared;                          ///< What is the same on every rank. Empty on a rank that lacks some of it.
  std::map<std::size_t, bundle> parts;    ///< By the rank that they are of.
};

/// For one checkpoint folder. A commit is written beside the last one, which stays until all ranks have the new one.
struct commit_store {
  std::array<held_commit, 2> commits;
  std::size_t last = 0;            ///< The one that all ranks were last known to have.
  commit_name newest;              ///< That this rank has begun to make.
  std::uint64_t asked_in_job = 0;  ///< The last job that called `load`.
  std::uint64_t used_in_job = 0;   ///< The last job that made a commit, or loaded one.
  std::uint64_t committer = 0;     ///< The checkpoint object that began `newest`.
  std::uint64_t objects = 0;       ///< So far.

  held_commit& spare() noexcept { return commits[1 - last]; }
};

}  // namespace lockstep::detail
