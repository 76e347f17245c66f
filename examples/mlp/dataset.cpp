#include "mlp/dataset.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "lockstep/lockstep.hpp"
#include "mlp/idx.hpp"

namespace mlp {
namespace {

[[noreturn]] void refuse_data(const std::string& why) { throw lockstep::error(lockstep::error_kind::data, why); }

/// Takes the spellings in use: train-images-idx3-ubyte, train-images.idx3-ubyte, emnist-mnist-test-images-idx3-ubyte.
std::string find_file(const std::string& folder, const std::string& split, const std::string& content) {
  const std::string usual = split + "-" + content;
  const std::string other = split == "t10k" ? "test-" + content : usual;
  std::error_code failure;
  std::set<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder, failure)) {
    const std::filesystem::path path =
        entry.path().extension() == ".gz" ? entry.path().stem() : entry.path().filename();
    const std::string name = path.string();
    const auto has = [&](const std::string& part) { return name.find(part) != std::string::npos; };
    const bool of_split = has(usual) || has(other);
    const bool is_idx = name.size() > 5 && name.front() != '.' && name.compare(name.size() - 5, 5, "ubyte") == 0;
    if (std::error_code ignored; of_split && is_idx && !entry.is_directory(ignored)) found.insert(name);
  }
  if (failure) refuse_data("cannot read the folder " + folder + ": " + failure.message());
  if (found.empty()) {
    refuse_data(folder + " has no " + usual + (content == "images" ? "-idx3" : "-idx1") +
                "-ubyte, gzipped or not; --data takes a folder with the four files of Fashion-MNIST or its like");
  }
  if (found.size() > 1) refuse_data(folder + " has both " + *found.begin() + " and " + *found.rbegin() + "; keep one");
  const std::filesystem::path plain = std::filesystem::path(folder) / *found.begin();
  return plain.string() + (std::filesystem::is_regular_file(plain, failure) ? "" : ".gz");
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

dataset read_dataset(const std::string& folder) { return {read_split(folder, "train"), read_split(folder, "t10k")}; }

dataset generate_dataset() { return {generate_split(60000, 1), generate_split(10000, 2)}; }

}  // namespace mlp
