#include "embedding/recommender.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common/progress.hpp"
#include "embedding/read_titles.hpp"
#include "embedding/text.hpp"

namespace embedding {
namespace {

/// Of equal scores, the earlier item's is the better.
bool is_better(const std::pair<float, std::uint32_t>& a, const std::pair<float, std::uint32_t>& b) {
  return a.first > b.first || (a.first == b.first && a.second < b.second);
}

std::string two_decimals(float number) {
  std::array<char, 64> digits{};
  std::snprintf(digits.data(), digits.size(), "%.2f", static_cast<double>(number));
  return digits.data();
}

}  // namespace

recommender::recommender(const lockstep::job& job, const settings& chosen, const data_set& data)
    : job_(job), chosen_(chosen), all_(data.all), users_(chosen.recommend.empty() ? std::min(3U, all_.users) : 1) {
  if (!chosen.recommend.empty()) {
    std::string spaced;
    const std::optional<std::uint32_t> found = all_.find_user(with_plain_spaces(trimmed(chosen.recommend), spaced));
    if (!found) {
      throw std::invalid_argument(concat("--recommend ", printable(chosen.recommend), ": no such user has a rating in ",
                                         all_.has_ids() ? chosen.shared.data : "the generated ratings",
                                         "; give an id as it is written there, such as ", printable(all_.user_id(0))));
    }
    first_user_ = *found;
    count_ = chosen.top;
  }
  if (job.rank() != 0) return;
  if (!chosen.items.empty()) read_titles();
  for (user& each : users_) each.rated.resize(all_.items);
  for (const std::vector<rating>* part : {&data.train, &data.valid}) {
    for (const rating& row : *part) {
      if (row.user - first_user_ < users_.size()) users_[row.user - first_user_].rated[row.item] = true;
    }
  }
}

void recommender::read_titles() {
  titles_ = titles_reader(chosen_.items, all_).read();
  const auto missing = std::count(titles_.begin(), titles_.end(), "");
  if (missing == 0) return;
  const auto first = static_cast<std::uint32_t>(std::find(titles_.begin(), titles_.end(), "") - titles_.begin());
  trainer::say(job_, chosen_.shared,
               concat(chosen_.items, ": has no title for ", missing, " of the ", counted(all_.items, "item"),
                      ", such as ", printable(all_.item_id(first))));
}

void recommender::consider(std::uint32_t item, const float* row) {
  for (user& each : users_) {
    if (each.rated[item]) continue;
    const float biases = each.row.back() + row[each.row.size() - 1];
    each.best.emplace_back(std::inner_product(each.row.begin(), each.row.end() - 1, row, biases), item);
    std::push_heap(each.best.begin(), each.best.end(), is_better);
    if (each.best.size() <= count_) continue;
    std::pop_heap(each.best.begin(), each.best.end(), is_better);
    each.best.pop_back();
  }
}

void recommender::print(rating_range range) {
  std::uint32_t number = first_user_;
  for (user& each : users_) {
    std::sort_heap(each.best.begin(), each.best.end(), is_better);
    if (chosen_.shared.json && !chosen_.recommend.empty()) {
      std::puts(as_json(each.best, range).c_str());
      std::fflush(stdout);
    } else {
      trainer::say(job_, chosen_.shared, as_text(number++, each.best, range));
    }
  }
}

/// Ids alone fit on a line. Titles, and the longer list of --recommend, get a line each.
std::string recommender::as_text(std::uint32_t number, const std::vector<pick>& best, rating_range range) const {
  std::string text = "user " + printable(all_.user_id(number));
  if (best.empty()) return text + " has rated every item";
  const bool one_line = chosen_.recommend.empty() && titles_.empty();
  text += one_line ? " may like item " : " may like:";
  const char* joint = "";
  for (const auto& [score, item] : best) {
    const std::string id = printable(all_.item_id(item));
    const std::string predicted = two_decimals(range.predict(score).rating);
    const std::string title = printable(title_of(item));
    text += one_line ? concat(std::exchange(joint, ", "), id, " (", predicted, ")")
                     : concat("\n  ", predicted, "  item ", id, title.empty() ? "" : "  ", title);
  }
  return text;
}

std::string recommender::as_json(const std::vector<pick>& best, rating_range range) const {
  using json = nlohmann::ordered_json;
  json line{{"user", all_.user_id(first_user_)}, {"recommendations", json::array()}};
  for (const auto& [score, item] : best) {
    const std::string title = title_of(item);
    line["recommendations"].push_back({{"item", all_.item_id(item)},
                                       {"rating", range.predict(score).rating},
                                       {"title", title.empty() ? json() : json(title)}});
  }
  return line.dump(-1, ' ', /*ensure_ascii=*/true);  // which escapes every control character
}

}  // namespace embedding
