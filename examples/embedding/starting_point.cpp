#include "embedding/starting_point.hpp"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/epochs.hpp"
#include "common/progress.hpp"
#include "embedding/generate.hpp"
#include "embedding/run_identity.hpp"
#include "embedding/text.hpp"

namespace embedding {

starting_point::starting_point(const lockstep::job& job, const settings& chosen,
                               const std::optional<lockstep::checkpoint_contents>& saved)
    : job_(job), chosen_(chosen), split_(split_by::ids), range_(rating_range::parse(chosen.y_range)) {
  if (saved) {
    split_ = run_identity::split_of(*saved);
  } else if (!chosen.shared.init.empty()) {
    adopt(labels_.emplace(weight_labels::read(chosen)));
  }
  // Generated ratings have no ids, and always come in one order.
  if (chosen.shared.data.empty()) split_ = split_by::position;
}

void starting_point::say(const std::string& text) const { trainer::say(job_, chosen_.shared, about_init(text)); }

void starting_point::adopt(const weight_labels& labels) {
  const bool has_ids = !labels.user_ids.empty();
  if (has_ids && chosen_.shared.data.empty()) {
    throw std::invalid_argument(about_init("was trained on a file of ratings; name that or a later one with --data"));
  }
  split_ = labels.held_out_seed ? split_by::ids : split_by::position;
  if (!has_ids) {
    say(concat("has no ids, so rows", labels.held_out_seed ? "" : " and held-out ratings",
               " go by position; it is right only for the ratings that it was trained on, in their order"));
  } else if (!labels.held_out_seed) {
    say("its ratings were held out by position, and so are these; valid_loss is fair only for the same ratings in the "
        "same order");
  }
  if (labels.held_out_seed.value_or(chosen_.shared.seed) != chosen_.shared.seed) {
    say(concat("another --seed holds out ratings that it was trained on, so valid_loss is too good; pass --seed ",
               labels.held_out_seed.value_or(0)));
  }

  if (!range_.is_set()) {
    range_ = labels.range;
    if (range_.is_set()) say("took its " + range_.text());
  } else if (!labels.range.is_set()) {
    // Not refused, because weights from fastai have a range and do not record it.
    say("records no --y-range; unless it was trained with " + range_.text() + ", its predictions change");
  } else if (labels.range != range_) {
    throw std::invalid_argument(about_init(concat("was trained with ", labels.range.text(), ", and this run has ",
                                                  range_.text(), "; leave the flag out, or train without --init")));
  }
}

std::vector<lockstep::named_view> starting_point::match(const data_set& data) {
  if (!labels_) return {};
  weight_labels& labels = *labels_;
  const ratings& all = data.all;
  const bool has_ids = !labels.user_ids.empty();
  if (!has_ids && (labels.users != all.users || labels.items != all.items)) {
    throw std::runtime_error(about_init(concat(
        R"(its "u_weight.weight" and "i_weight.weight" have )", labels.users, " and ", labels.items,
        " rows, and this run has ", counted(all.users, "user"), " and ", counted(all.items, "item"),
        all.has_ids() ? "; to give it ids, run it on the ratings that it was trained on with --epochs 0 --save FILE"
                      : "; give the --data or --generate that it was trained on")));
  }
  std::vector<lockstep::named_view> tensors = tables_.emplace(labels.users, labels.items, chosen_.factors).tensors();
  trainer::load_weights(chosen_.shared, tensors);
  if (has_ids) {
    stored_rows_.assign(std::size_t{all.users} + all.items, new_row);
    const std::string users = match_ids(labels.user_ids, 0, all.user_ids, 0);
    say("users: " + users + "; items: " + match_ids(labels.item_ids, labels.users, all.item_ids, all.users));
  }
  tensors.push_back({"the match of ids to the rows", lockstep::host_view(stored_rows_.data(), stored_rows_.size())});
  return tensors;
}

/// Returns the counts in words.
std::string starting_point::match_ids(const std::string& stored, std::size_t first_stored, const id_table& ids,
                                      std::size_t first) {
  std::size_t matched = 0;
  std::size_t count = 0;
  for (std::size_t at = 0; at < stored.size(); ++count) {
    const std::string_view id(&stored[at]);
    at += id.size() + 1;
    const std::optional<std::uint32_t> number = ids.find(id);
    if (!number) continue;
    std::size_t& row = stored_rows_[first + *number];
    if (row != new_row) {
      throw std::runtime_error(about_init("has two rows for the id \"" + printable(id) + "\"; remove one"));
    }
    row = first_stored + count;
    ++matched;
  }
  return concat(matched, " matched, ", ids.size() - matched, " new, ", count - matched, " gone");
}

void starting_point::get(std::size_t row, float* out) const {
  const std::size_t stored = stored_rows_.empty() ? row : stored_rows_[row];
  if (tables_ && stored != new_row) return tables_->get(stored, out);
  starting_row(chosen_.shared.seed, row, out, chosen_.factors + 1);
}

}  // namespace embedding
