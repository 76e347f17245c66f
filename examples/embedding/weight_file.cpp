#include "embedding/weight_file.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/epochs.hpp"
#include "embedding/text.hpp"
#include "lockstep/checkpoint/safetensors.hpp"

namespace embedding {
namespace {

class label_reader {
 public:
  explicit label_reader(const std::string& path) : path_(path), stored_(lockstep::list_safetensors(path).tensors) {}

  template <class... Pieces>
  [[noreturn]] void fail(const Pieces&... pieces) const {
    throw std::runtime_error(concat("--init ", path_, ": ", pieces...));
  }

  const lockstep::stored_tensor* find(const std::string& name) const {
    const auto found =
        std::find_if(stored_.begin(), stored_.end(), [&](const auto& each) { return each.name == name; });
    return found == stored_.end() ? nullptr : &*found;
  }

  /// False if the file lacks it.
  bool load(const std::string& name, const lockstep::tensor_view& into) const {
    if (find(name) == nullptr) return false;
    lockstep::load_safetensors(path_, {{name, into}});
    return true;
  }

  std::size_t rows_of(const std::string& name, std::uint64_t factors) const {
    const lockstep::stored_tensor* table = find(name);
    if (table == nullptr || table->shape.size() != 2) {
      fail("has no matrix \"", name, "\"; name a file that embedding --save wrote");
    }
    if (table->shape[1] != factors) {
      fail("its \"", name, "\" has ", counted(table->shape[1], "factor"), ", and this run has ", factors,
           "; pass --factors ", table->shape[1]);
    }
    return table->shape[0];
  }

  std::string ids(const std::string& name, std::size_t rows) const {
    const lockstep::stored_tensor* stored = find(name);
    std::string text(stored != nullptr && stored->type == "U8" && stored->shape.size() == 1 ? stored->shape[0] : 0, 0);
    if (!text.empty()) load(name, lockstep::host_view(text.data(), text.size(), lockstep::dtype::u8));
    if (text.empty() || text.back() != 0 || static_cast<std::size_t>(std::count(text.begin(), text.end(), 0)) != rows) {
      fail("its \"", name, "\" must be a U8 tensor of ", counted(rows, "id"),
           ", one for each row, with a zero byte after each; mend it, or save the weights again");
    }
    return text;
  }

 private:
  std::string path_;
  std::vector<lockstep::stored_tensor> stored_;
};

}  // namespace

std::vector<lockstep::named_view> weight_tables::tensors() {
  const auto matrix = [](std::vector<float>& values, std::size_t first, std::size_t rows, std::size_t width) {
    return lockstep::host_view(values.data() + first * width, rows * width)
        .with_shape(std::vector<std::size_t>{rows, width});
  };
  return {{"u_weight.weight", matrix(weights_, 0, users_, factors_)},
          {"i_weight.weight", matrix(weights_, users_, items_, factors_)},
          {"u_bias.weight", matrix(biases_, 0, users_, 1)},
          {"i_bias.weight", matrix(biases_, users_, items_, 1)}};
}

weight_labels weight_labels::read(const settings& chosen) {
  const label_reader file(chosen.shared.init);
  weight_labels labels;
  labels.users = file.rows_of("u_weight.weight", chosen.factors);
  labels.items = file.rows_of("i_weight.weight", chosen.factors);
  if (file.find("user_ids") != nullptr || file.find("item_ids") != nullptr) {
    labels.user_ids = file.ids("user_ids", labels.users);
    labels.item_ids = file.ids("item_ids", labels.items);
  }
  if (std::int64_t seed = 0; file.load("held_out_seed", lockstep::host_view(&seed, 1))) {
    labels.held_out_seed = static_cast<std::uint64_t>(seed);
  }
  if (std::array<float, 2> ends{}; file.load("y_range", lockstep::host_view(ends.data(), ends.size()))) {
    labels.range = {ends[0], ends[1]};
    if (!labels.range.is_sound()) file.fail(R"(its "y_range" must be two finite numbers, with the lower first)");
  }
  return labels;
}

void write_weight_file(const settings& chosen, const data_set& data, rating_range range, weight_tables& tables) {
  std::vector<lockstep::named_view> tensors = tables.tensors();
  trainer::require_finite(tensors);
  if (data.all.has_ids()) {
    tensors.push_back({"user_ids", view_of(data.all.user_ids)});
    tensors.push_back({"item_ids", view_of(data.all.item_ids)});
  }
  const auto seed = static_cast<std::int64_t>(chosen.shared.seed);  // older PyTorch has no U64
  if (data.split == split_by::ids) tensors.push_back({"held_out_seed", lockstep::host_view(&seed, 1)});
  const std::array ends{range.low, range.high};
  if (range.is_set()) tensors.push_back({"y_range", lockstep::host_view(ends.data(), ends.size())});
  lockstep::save_safetensors(chosen.shared.save, tensors, {{"format", "pt"}});
}

}  // namespace embedding
