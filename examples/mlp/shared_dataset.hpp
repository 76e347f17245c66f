// The images that all ranks train on.
#pragma once

#include <unistd.h>

#include <memory>

#include "common/launch.hpp"
#include "common/progress.hpp"
#include "mlp/dataset.hpp"

namespace mlp {

/// --data, or else Fashion-MNIST, or else generated images.
inline dataset find_dataset(const lockstep::job& job, const trainer::options& shared) {
  if (!shared.data.empty()) return read_dataset(shared.data);
  if (::access(installed_dataset, F_OK) == 0) return read_dataset(installed_dataset);
  trainer::say(job, shared,
               "Fashion-MNIST (Debian's dataset-fashion-mnist) is not installed: training on generated data");
  return generate_dataset();
}

/// The same, and it fails the job unless all ranks have found the same images. Every rank must call it.
template <class Transport>
std::shared_ptr<const dataset> shared_dataset(const lockstep::communicator<Transport>& world,
                                              const trainer::options& shared) {
  auto found = trainer::load_once(world.job(), [&] { return find_dataset(world.job(), shared); });
  const dataset& data = *found;
  world.require_same("the source of the images", data.generated ? "generated, as Fashion-MNIST is missing" : "files");
  world.require_same("the training images", data.train.images);
  world.require_same("the training labels", data.train.labels);
  world.require_same("the test images", data.test.images);
  world.require_same("the test labels", data.test.labels);
  return found;
}

}  // namespace mlp
