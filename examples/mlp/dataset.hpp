// Images of 28 by 28 pixels in ten classes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace mlp {

inline constexpr std::size_t pixels = 784;
inline constexpr std::size_t classes = 10;

/// Where Debian's dataset-fashion-mnist puts it.
inline constexpr const char* installed_dataset = "/usr/share/datasets/fashion-mnist";

struct labelled_images {
  std::vector<std::uint8_t> images;
  std::vector<std::uint8_t> labels;
};

struct dataset {
  labelled_images train;
  labelled_images test;
  bool generated = false;
};

/// Finds the four IDX files by their names. Throws a lockstep::error that names the file at fault.
dataset read_dataset(const std::string& folder);

/// Noisy copies of ten random patterns, as many as Fashion-MNIST has, and always the same.
dataset generate_dataset();

}  // namespace mlp
