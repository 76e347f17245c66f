#include "mlp/dataset.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "lockstep/lockstep.hpp"
#include "mlp/idx.hpp"

namespace mlp {
namespace {

[[noreturn]] void refuse_data(const std::string& why) { throw lockstep::error(lockstep::error_kind::data, why); }

/// The IDX files of a folder whose names hold this split and content, one for each name however it is spelt:
/// train-images-idx3-ubyte, train-images.idx3-ubyte, emnist-mnist-test-images-idx3-ubyte. An unpacked copy goes first.
std::map<std::string, std::filesystem::path> files_in(const std::filesystem::path& folder, const std::string& split,
                                                      const std::string& content, std::error_code& failure) {
  const std::string usual = split + "-" + content;
  const std::string other = split == "t10k" ? "test-" + content : usual;
  std::map<std::string, std::filesystem::path> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder, failure)) {
    const auto order = [](const std::filesystem::path& path) { return std::pair(path.extension() == ".gz", path); };
    std::string name = (entry.path().extension() == ".gz" ? entry.path().stem() : entry.path().filename()).string();
    const auto has = [&](const std::string& part) { return name.find(part) != std::string::npos; };
    const bool is_idx = name.size() > 5 && name.front() != '.' && name.compare(name.size() - 5, 5, "ubyte") == 0;
    if (std::error_code ignored; !(has(usual) || has(other)) || !is_idx || entry.is_directory(ignored)) continue;
    std::replace(name.begin(), name.end(), '.', '-');
    std::filesystem::path& best = found.emplace(name, entry.path()).first->second;
    if (order(entry.path()) < order(best)) best = entry.path();
  }
  return found;
}

std::string find_file(const std::string& folder, const std::string& split, const std::string& content) {
  std::error_code failure;
  const std::map<std::string, std::filesystem::path> found = files_in(folder, split, content, failure);
  if (failure) refuse_data("cannot read the folder " + folder + ": " + failure.message());
  if (found.empty()) {
    refuse_data(folder + " has no " + split + "-" + content + (content == "images" ? "-idx3" : "-idx1") +
                "-ubyte, gzipped or not; --data takes a folder with the four files of Fashion-MNIST or its like");
  }
  if (found.size() > 1)
    refuse_data(folder + " has both " + found.begin()->first + " and " + found.rbegin()->first + "; keep one");
  return found.begin()->second.string();
}

/// torchvision keeps the files in ROOT/MNIST/raw, and any of those three folders will do.
std::string find_folder(const std::filesystem::path& given) {
  std::error_code ignored;
  const auto has_images = [&](const std::filesystem::path& folder) {
    return !files_in(folder, "train", "images", ignored).empty();
  };
  if (has_images(given)) return given.string();
  if (has_images(given / "raw")) return (given / "raw").string();
  std::vector<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator(given, ignored)) {
    if (has_images(entry.path() / "raw")) found.push_back(entry.path().string());
  }
  std::sort(found.begin(), found.end());
  if (found.size() > 1)
    refuse_data(given.string() + " has several data sets; give --data " + found[0] + " or " + found[1]);
  return found.empty() ? given.string() : found[0] + "/raw";
}

std::string shape_of(const idx_array& array) {
  std::string text;
  for (const std::uint64_t extent : array.shape) text += (text.empty() ? "" : " x ") + std::to_string(extent);
  return text;
}

labelled_images read_split(const std::string& folder, const std::string& split) {
  const std::string images_path = find_file(folder, split, "images");
  const std::string labels_path = find_file(folder, split, "labels");
  idx_array images = read_idx(images_path);
  idx_array labels = read_idx(labels_path);
  if (images.shape[0] == 0) refuse_data(images_path + " holds no images");
  if (images.bytes.size() != images.shape[0] * pixels) {
    refuse_data(images_path + " holds an array of " + shape_of(images) + "; the model takes images of 28 x 28 pixels");
  }
  if (labels.shape[0] != images.shape[0] || labels.bytes.size() != images.shape[0]) {
    refuse_data(labels_path + " holds " + shape_of(labels) + " labels, but " + images_path + " holds " +
                std::to_string(images.shape[0]) + " images");
  }
  const auto bad = std::find_if(labels.bytes.begin(), labels.bytes.end(), [](auto label) { return label >= classes; });
  if (bad != labels.bytes.end()) {
    refuse_data(labels_path + " gives sample " + std::to_string(bad - labels.bytes.begin()) + " the label " +
                std::to_string(*bad) + "; the model's classes are 0 to 9");
  }
  return {std::move(images.bytes), std::move(labels.bytes)};
}

labelled_images generate_split(std::size_t count, std::uint64_t seed) {
  std::vector<std::uint8_t> patterns(classes * pixels);
  for (std::size_t i = 0; i < patterns.size(); ++i) patterns[i] = lockstep::derive_seed(0, i) % 32;
  labelled_images split{std::vector<std::uint8_t>(count * pixels), std::vector<std::uint8_t>(count)};
  for (std::size_t sample = 0; sample < count; ++sample) {
    const std::size_t label = lockstep::derive_seed(seed, sample, pixels) % classes;
    split.labels[sample] = static_cast<std::uint8_t>(label);
    std::uint64_t noise = 0;
    for (std::size_t pixel = 0; pixel < pixels; ++pixel, noise >>= 8U) {
      if (pixel % 8 == 0) noise = lockstep::derive_seed(seed, sample, pixel);
      split.images[sample * pixels + pixel] =
          static_cast<std::uint8_t>(patterns[label * pixels + pixel] + (noise & 0xffU) * 7 / 8);
    }
  }
  return split;
}

}  // namespace

dataset read_dataset(const std::string& folder) {
  const std::string found = find_folder(folder);
  return {read_split(found, "train"), read_split(found, "t10k")};
}

dataset generate_dataset() { return {generate_split(60000, 1), generate_split(10000, 2), true}; }

}  // namespace mlp
