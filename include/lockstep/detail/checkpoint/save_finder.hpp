// Finds the save to resume from: the newest that is sound, in whichever rank's folder it lies.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/detail/checkpoint/file_team.hpp"
#include "lockstep/detail/checkpoint/folder_history.hpp"
#include "lockstep/detail/checkpoint/saved_state.hpp"

namespace lockstep::detail {

/// A save that is ready to be read. All but `values` and `pin` is the same on every rank.
struct found_save {
  manifest saved;           ///< Only the source has every file's length and checksum.
  std::size_t source = 0;   ///< The rank in whose folder it lies.
  bool is_relayed = false;  ///< Some rank cannot read it, so the source reads for all.
  strides_by_name layouts;
  std::set<std::string> flat_parts;
  std::set<std::string> flat_wholes;
  std::set<std::string> blob_keys;
  std::unique_ptr<stored_values> values;  ///< On the ranks that read.
  unique_fd pin;
};

/// It writes nothing, and takes no lock that would stop a job from saving.
class save_finder {
 public:
  /// With `reads_all`, every checksum is verified; without, only the files' lengths.
  save_finder(const file_team& team, const folder_history& history, bool reads_all)
      : team_(team), history_(history), folder_(history.folder), reads_all_(reads_all) {}

  /// Collective. Calls `use` with the save, unless there is none. It starts again if a job that is saving removes the
  /// save meanwhile, which a pin prevents only where locks reach.
  void run(const std::function<void(found_save&)>& use) {
    for (int attempt = 1;; ++attempt) {
      try {
        if (std::optional<found_save> found = find()) use(*found);
        return;
      } catch (const error& failure) {
        if (failure.kind() != error_kind::data || attempt == most_attempts || !is_overtaken()) throw;
      }
    }
  }

  /// Of rank 0's folder.
  std::uint64_t newest_of_first() const noexcept { return newest_of_first_; }
  const std::set<std::uint64_t>& passed_over() const noexcept { return passed_over_; }
  /// Why the save is not simply the newest in rank 0's folder.
  const std::vector<std::string>& warnings() const noexcept { return warnings_; }

 private:
  static constexpr int most_attempts = 50;

  bool is_source() const noexcept { return team_.rank() == source_; }

  /// What another rank needs for `is_file`.
  static std::string identity_of(const std::string& path) {
    return wire_writer().put_text(this_host_name()).put_text(stamp_of(path)).put_text(stamp_of(path, false)).bytes();
  }

  static bool is_file(const std::string& path, std::string_view identity) {
    wire_reader in(identity);
    const bool same_host = in.get_text() == this_host_name();
    const std::string_view with_inode = in.get_text();
    const std::string own = stamp_of(path, same_host);
    return !own.empty() && own == (same_host ? with_inode : in.get_text());
  }

  bool is_overtaken() const {
    return !team_.ask(source_, [&] { return stamp_of(manifest::path_in(folder_)) == stamp_ ? "" : "y"; }).empty();
  }

  std::optional<found_save> find() {
    passed_over_.clear();
    warnings_.clear();
    choose_source();
    std::vector<std::string> troubles;
    const std::string listing = team_.ask(
        source_, [&] { return wire_writer().put_text(kept_->manifest_damage()).put_list(kept_->numbers()).bytes(); });
    wire_reader in(listing);
    if (const std::string_view text = in.get_text(); !text.empty()) troubles.emplace_back(text);
    for (const std::uint64_t save : in.get_list<std::uint64_t>()) {
      found_save found;
      const std::string trouble = open(save, found);
      if (trouble.empty()) {
        if (!troubles.empty() && is_overtaken()) break;
        for (const std::string& each : troubles) warnings_.push_back(concat(each, "; falling back to save-", save));
        return found;
      }
      troubles.push_back(trouble);
      passed_over_.insert(save);
    }
    if (troubles.empty()) return std::nullopt;
    const char* const others = troubles.size() > 1 ? ", and no older save can take its place" : "";
    throw error(error_kind::data, team_.job_rank(source_), concat(troubles.front(), others, damage_advice));
  }

  /// Hosts with no shared disk may come back in another order. Rank 0 looks last, so that in a shared folder it finds
  /// the newest even while another job saves.
  void choose_source() {
    source_ = 0;
    const auto look = [&] {
      stamp_ = stamp_of(manifest::path_in(folder_));
      return std::to_string(kept_.emplace(folder_).newest());
    };
    const std::string of_first = team_.ask_first([&] { return identity_of(manifest::path_in(folder_)); });
    const auto look_if_own = [&] {
      try {
        return team_.rank() == 0 || is_file(manifest::path_in(folder_), of_first) ? "0" : look();
      } catch (const error&) {
        return std::string("0");  // A folder that this rank cannot read matters only if it is rank 0's too.
      }
    };
    const std::string choice = team_.decide(look_if_own, [&](std::vector<std::string>& newest) {
      newest[0] = look();
      std::size_t best = 0;
      for (std::size_t rank = 1; rank < newest.size(); ++rank) {
        if (std::stoull(newest[rank]) > std::stoull(newest[best])) best = rank;
      }
      return std::string(wire_writer().put(kept_->newest()).put(best).bytes());
    });
    wire_reader(choice).read(newest_of_first_).read(source_);
    if (source_ == 0) return;
    warnings_.push_back(concat("rank ", team_.job_rank(source_).value(),
                               " has a newer checkpoint in its folder than rank ", team_.job_rank(0).value(),
                               " has in ", folder_, ", so that one is taken"));
  }

  static std::string damage_in(const std::function<void()>& check) {
    try {
      check();
      return {};
    } catch (const damage& found) {
      return found.what();
    }
  }

  /// Gives what is wrong with the save, or nothing.
  std::string open(std::uint64_t save, found_save& found) {
    found.source = source_;
    std::string trouble = team_.ask(source_, [&] {
      return damage_in([&] {
        found.saved = kept_->manifest_of(save);
        found.pin = pin_save(folder_, found.saved);
        found.layouts = found.saved.read_layouts(folder_);
        if (!history_.require_finite || found.saved.non_finite.empty()) return;
        throw damage(concat("save-", save, " of the checkpoint ", folder_, " has NaN or infinity in ",
                            quote_names(found.saved.non_finite)));
      });
    });
    if (!trouble.empty()) return trouble;
    share_outline(found.saved);
    trouble = verify(found);
    if (trouble.empty()) index(found);
    return trouble;
  }

  /// Gives the other ranks the manifest without its list of files, which grows with the ranks.
  void share_outline(manifest& saved) const {
    const std::string told = team_.ask(source_, [&] {
      manifest outline = saved;
      outline.files.resize(1);
      return std::string(wire_writer().put_text(outline.text()).put(saved.files.size()).bytes());
    });
    if (is_source()) return;
    wire_reader in(told);
    saved = manifest::parse(std::string(in.get_text()), manifest::path_in(folder_));
    saved.files.resize(in.get<std::size_t>());
  }

  static std::string encode_files(const manifest& saved) {
    wire_writer out;
    for (const file_digest& file : saved.files) out.put(file.bytes).put(file.crc);
    return out.bytes();
  }

  /// Whether this rank's own folder has a sound copy of a save, whose list of files has this hash.
  bool has_copy(std::uint64_t save, std::uint64_t files_hash) const {
    try {
      const manifest own = kept_saves(folder_).manifest_of(save);
      if (fold_text(0, encode_files(own)) != files_hash) return false;
      for (std::size_t file = 0; file < own.files.size(); ++file) own.verify(folder_, file, reads_all_);
      return true;
    } catch (const error&) {
      return false;
    }
  }

  /// What a rank finds in its folder. In the source's answer, its list of files follows.
  enum class sight : std::uint8_t { same_files, copy, nothing };

  /// On rank 0. Tells each rank whether the save must be relayed, and which files it is to check against what.
  dealt_texts deal_files(const std::vector<std::string>& sights) const {
    dealt_texts dealt;
    if (sights.empty()) return dealt;
    bool is_relayed = false;
    std::vector<std::size_t> checkers;
    for (std::size_t rank = 0; rank < sights.size(); ++rank) {
      const auto seen = wire_reader(sights[rank]).get<sight>();
      is_relayed = is_relayed || seen == sight::nothing;
      if (seen == sight::same_files) checkers.push_back(rank);
      dealt.of_member.push_back(rank);
    }
    dealt.texts.assign(sights.size(), wire_writer().put(is_relayed).bytes());
    wire_reader files(std::string_view(sights[source_]).substr(sizeof(sight)));
    for (std::size_t file = 0; !files.done(); ++file) {
      const file_digest listed{files.get<std::uint64_t>(), files.get<std::uint32_t>()};
      dealt.texts[checkers[file % checkers.size()]] +=
          wire_writer().put(file).put(listed.bytes).put(listed.crc).bytes();
    }
    return dealt;
  }

  /// The ranks that see the source's very files share the work. Another rank may have a copy, which it checks alone.
  std::string verify(found_save& found) const {
    manifest& saved = found.saved;
    const std::string path = saved.file_path(folder_, 0);
    const std::string files = is_source() ? encode_files(saved) : "";
    const std::string source = team_.ask(source_, [&] {
      return std::string(wire_writer().put(fold_text(0, files)).put_text(identity_of(path)).bytes());
    });
    wire_reader of_source(source);
    const auto files_hash = of_source.get<std::uint64_t>();
    sight seen = sight::same_files;
    if (!is_source() && !is_file(path, of_source.get_text())) {
      seen = has_copy(saved.save, files_hash) ? sight::copy : sight::nothing;
    }
    const std::string share = team_.scatter(deal_files(team_.gather(wire_writer().put(seen).bytes() + files)));
    wire_reader in(share);
    found.is_relayed = in.get<bool>();
    const auto trouble = team_.first_answer([&] {
      return damage_in([&] {
        while (!in.done()) {
          const auto file = in.get<std::size_t>();
          saved.files.at(file) = {in.get<std::uint64_t>(), in.get<std::uint32_t>()};
          saved.verify(folder_, file, reads_all_);
        }
      });
    });
    return trouble ? trouble->text : "";
  }

  void index(found_save& found) const {
    std::unique_ptr<saved_state> files;
    team_.all_do([&] {
      if (is_source() || (reads_all_ && !found.is_relayed))
        files = std::make_unique<saved_state>(found.saved, folder_, team_.rank(), team_.size());
      if (is_source()) files->check_all();
    });
    const std::string facts = team_.ask(source_, [&] {
      wire_writer out;
      for (const bool as_parts : {true, false}) out.put_text(encode_names(files->flat_tensors(as_parts)));
      out.put_text(encode_names(files->blob_keys()));
      for (const auto& each : found.layouts) out.put_text(each.first).put_list(each.second);
      return out.bytes();
    });
    found.values = std::move(files);
    wire_reader in(facts);
    found.flat_parts = decode_names(in.get_text());
    found.flat_wholes = decode_names(in.get_text());
    found.blob_keys = decode_names(in.get_text());
    while (!in.done()) {
      const std::string name(in.get_text());
      found.layouts[name] = in.get_list<std::uint64_t>();
    }
  }

  const file_team& team_;
  const folder_history& history_;
  const std::string& folder_;
  const bool reads_all_;
  std::size_t source_ = 0;
  std::optional<kept_saves> kept_;
  std::string stamp_;
  std::uint64_t newest_of_first_ = 0;
  std::set<std::uint64_t> passed_over_;
  std::vector<std::string> warnings_;
};

}  // namespace lockstep::detail
