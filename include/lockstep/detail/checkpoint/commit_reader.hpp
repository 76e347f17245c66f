// Gives each rank of a new job what it needs of a commit, and leaves every part with two ranks again.
#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/detail/checkpoint/commit_finder.hpp"
#include "lockstep/detail/checkpoint/commit_writer.hpp"
#include "lockstep/detail/checkpoint/save_finder.hpp"

namespace lockstep::detail {

/// Each bundle goes to all ranks in turn, which keep what they have announced. So a rank needs room for its own state
/// and one bundle more, however the tensors were cut.
class commit_reader final : public stored_values {
 public:
  commit_reader(const file_team& team, const byte_mover& mover, commit_store& store, found_commit found)
      : team_(team), mover_(mover), store_(store), found_(std::move(found)) {}

  /// Collective. Describes the commit as a save, but for the values.
  found_save outline() const {
    const std::string all = team_.decide([&] { return own_outline(); }, merge_outlines);
    found_save save;
    save.saved.files.resize(found_.part_bytes.size() + 1);
    for (wire_reader in(all); !in.done();) {
      const std::string name(in.get_text());
      wire_reader facts(in.get_text());
      if (facts.done()) {
        save.blob_keys.insert(name);
        continue;
      }
      const bool is_part = facts.get<bool>();
      const tensor_form& form =
          save.saved.tensors[name] = {std::string(facts.get_text()), facts.get_list<std::uint64_t>()};
      if (tensor_shape strides = facts.get_list<std::uint64_t>(); !strides.empty())
        save.saved.part_strides[name] = std::move(strides);
      if (form.shape.size() == 1) (is_part ? save.flat_parts : save.flat_wholes).insert(name);
    }
    return save;
  }

  /// Collective. Brings each rank the bytes that the rank of its number had.
  void fetch_blobs() {
    for (std::size_t rank = 0; rank < std::min(found_.part_bytes.size(), team_.size()); ++rank) {
      const int holder = found_.of_parts[rank].first;
      if (holder < 0 || (holder != own() && rank != team_.rank())) continue;
      wire_writer out;
      if (holder == own()) {
        for (const auto& blob : held()->parts.at(rank).read().blobs) out.put_text(blob.first).put_text(blob.second);
      }
      std::string bytes = out.bytes();
      if (holder != static_cast<int>(rank)) {
        std::uint64_t size = bytes.size();
        move_in_chunks(mover_, &size, sizeof size, holder, static_cast<int>(rank));
        bytes.resize(size);
        move_in_chunks(mover_, bytes.data(), size, holder, static_cast<int>(rank));
      }
      for (wire_reader in(bytes); rank == team_.rank() && !in.done();) {
        const std::string key(in.get_text());
        blobs_[key] = in.get_text();
      }
    }
  }

  /// The tensors that should be the same on every rank, and in which this rank's copy was not the one that is loaded.
  const std::set<std::string>& differing() const noexcept { return differing_; }

  std::map<std::string, std::string> blobs_of(std::size_t /*own rank*/, const std::set<std::string>& keys) override {
    std::map<std::string, std::string> found;
    for (const auto& blob : blobs_) {
      if (keys.count(blob.first) != 0) found.insert(blob);
    }
    return found;
  }

  void announce(const std::vector<wanted_part>& parts) override {
    for (const wanted_part& part : parts) {
      if (find(part.name, part.place) == nullptr) wanted_.emplace(part.name, staged_part{part.place, {}});
    }
    held_commit& kept = adopt();
    take_shared(kept);
    const partners ring(team_.members());
    bundle passing;
    for (std::size_t rank = 0; rank < found_.part_bytes.size(); ++rank) {
      const found_commit::holders holders = found_.of_parts[rank];
      if (holders.count == 0) continue;
      bundle& part = holders.first == own() ? kept.parts.at(rank) : passing;
      part.resize(found_.part_bytes[rank]);
      broadcast(part.data(), part.size(), holders.first);
      stage(part);
      if (holders.count == 1 && holders.first != own() && ring.keeper_for(holders.first) == own())
        kept.parts[rank] = std::exchange(passing, {});
    }
  }

  void read(const std::string& name, const part_layout& wanted, std::byte* to, std::size_t first,
            std::size_t count) override {
    const std::string& bytes = find(name, wanted)->bytes;
    const std::size_t width = bytes.size() / wanted.size();
    std::memcpy(to, &bytes[first * width], count * width);
  }

  std::string read_whole(const std::string& name) override {
    const staged_part* whole = nullptr;
    const auto [first, last] = wanted_.equal_range(name);
    for (auto each = first; each != last; ++each) {
      if (whole == nullptr || each->second.bytes.size() > whole->bytes.size()) whole = &each->second;
    }
    return whole == nullptr ? "" : whole->bytes;
  }

 private:
  struct staged_part {
    part_layout place;
    std::string bytes;
  };

  int own() const noexcept { return static_cast<int>(team_.rank()); }

  /// What arrives may replace a sound copy, and on a GPU it is garbage if any rank has aborted. That rank would not
  /// join the exchange.
  void broadcast(void* bytes, std::size_t size, int from) const {
    move_in_chunks(mover_, bytes, size, from, to_all_members);
    if (team_.gpu().download) team_.all_do([] {});
  }

  held_commit* held() const noexcept {
    for (held_commit& each : store_.commits) {
      if (each.name == found_.name) return &each;
    }
    return nullptr;
  }

  /// From now on it is this rank's last commit. The other stays, in case a further loss makes that the only whole one.
  held_commit& adopt() {
    if (held() == nullptr) store_.spare() = {found_.name, found_.part_bytes, {}, {}};
    store_.last = static_cast<std::size_t>(held() - store_.commits.data());
    return *held();
  }

  const staged_part* find(const std::string& name, const part_layout& place) const {
    const auto numbers = [](const part_layout& of) { return std::tie(of.first, of.length, of.stride, of.runs); };
    const auto [first, last] = wanted_.equal_range(name);
    for (auto each = first; each != last; ++each) {
      if (numbers(each->second.place) == numbers(place)) return &each->second;
    }
    return nullptr;
  }

  /// Names, each with its facts. A rank's own bytes have none.
  std::string own_outline() const {
    wire_writer out;
    const auto describe = [&](const bundle& from, bool is_part) {
      const bundle::contents inside = from.read();
      for (const auto& blob : inside.blobs) out.put_text(blob.first).put_text("");
      for (const bundle::piece& each : inside.pieces) {
        out.put_text(each.name).put_text(wire_writer()
                                             .put(is_part)
                                             .put_text(each.whole.type)
                                             .put_list(each.whole.shape)
                                             .put_list(each.strides)
                                             .bytes());
      }
    };
    if (found_.of_shared.first == own()) describe(held()->shared, false);
    for (std::size_t rank = 0; rank < found_.of_parts.size(); ++rank) {
      if (found_.of_parts[rank].first == own()) describe(held()->parts.at(rank), true);
    }
    return out.bytes();
  }

  static std::string merge_outlines(std::vector<std::string>& outlines) {
    std::set<std::string_view> known;
    wire_writer out;
    for (const std::string& outline : outlines) {
      for (wire_reader in(outline); !in.done();) {
        const std::string_view name = in.get_text();
        const std::string_view facts = in.get_text();
        if (known.insert(name).second) out.put_text(name).put_text(facts);
      }
    }
    return out.bytes();
  }

  /// All take one rank's, as they would from a save.
  void take_shared(held_commit& kept) {
    const int source = found_.of_shared.first;
    std::uint64_t size = kept.shared.size();
    broadcast(&size, sizeof size, source);
    bundle arriving;
    if (source != own()) arriving.resize(size);
    broadcast(source == own() ? kept.shared.data() : arriving.data(), size, source);
    if (source != own()) {
      if (kept.shared.size() != 0) compare(kept.shared, arriving);
      kept.shared = std::move(arriving);
    }
    stage(kept.shared);
  }

  void compare(const bundle& mine, const bundle& theirs) {
    const bundle::contents taken = theirs.read();
    std::map<std::string_view, const bundle::piece*> by_name;
    for (const bundle::piece& each : taken.pieces) by_name[each.name] = &each;
    for (const bundle::piece& each : mine.read().pieces) {
      const bundle::piece* const other = by_name.count(each.name) == 0 ? nullptr : by_name[each.name];
      if (other == nullptr || (!each.may_have_padding && each.strides == other->strides && each.bytes != other->bytes))
        differing_.insert(each.name);
    }
  }

  void stage(const bundle& from) {
    for (const bundle::piece& each : from.read().pieces) {
      const std::size_t width = each.whole.width();
      const auto [first, last] = wanted_.equal_range(each.name);
      for (auto wanted = first; wanted != last; ++wanted) {
        staged_part& part = wanted->second;
        part.bytes.resize(part.place.size() * width);
        if (!may_overlap(each.place, part.place)) continue;
        for_each_overlap(each.place, 0, each.place.size(), part.place,
                         [&](std::uint64_t source, std::uint64_t target, std::uint64_t count) {
                           each.bytes.copy(&part.bytes[target * width], count * width, source * width);
                         });
      }
    }
  }

  const file_team& team_;
  const byte_mover& mover_;
  commit_store& store_;
  const found_commit found_;
  std::map<std::string, std::string> blobs_;
  std::multimap<std::string, staged_part> wanted_;
  std::set<std::string> differing_;
};

}  // namespace lockstep::detail
