// The snippets of docs/weights.md.
#include <doctest/doctest.h>

#include <cstdio>
#include <filesystem>

#include "lockstep/checkpoint/safetensors.hpp"
#include "lockstep/lockstep.hpp"
#include "support/ranks.hpp"
#include "support/scratch_folder.hpp"

namespace weights_page {

/// The snippets name relative paths. Both matrices of the model count from 0 to 5.
struct beside_a_model {
  beside_a_model() {
    std::filesystem::current_path(folder.path());
    std::filesystem::create_directory("gpt2");
    const std::vector<double> values{0, 1, 2, 3, 4, 5};
    const lockstep::tensor_view flat = lockstep::host_view(values.data(), values.size());
    lockstep::save_safetensors("gpt2/model.safetensors", {{"wte.weight", flat.with_shape({3, 2})},
                                                          {"h.0.mlp.c_fc.weight", flat.with_shape({2, 3})}});
  }
  ~beside_a_model() {
    std::error_code ignored;
    std::filesystem::current_path(before, ignored);
  }
  std::filesystem::path before = std::filesystem::current_path();
  test::scratch_folder folder;
};

TEST_CASE_FIXTURE(beside_a_model, "the page's weights are saved and loaded") {
  test::on_threads(1, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<float> w{1, 2};
    std::vector<float> b{3};
    lockstep::save_safetensors("model.safetensors", {{"fc.weight", w}, {"fc.bias", b}});  // one rank, host memory
    lockstep::load_safetensors(world, "model.safetensors", {{"fc.weight", w}});           // every rank, host or GPU
    lockstep::load_safetensors("model.safetensors", {{"fc.bias", lockstep::host_view(w.data(), 1)}});
    CHECK(w == std::vector<float>{3, 2});
  });
}

TEST_CASE_FIXTURE(beside_a_model, "the page's model is listed") {
  const lockstep::safetensors_contents contents = lockstep::list_safetensors("gpt2");
  for (const lockstep::stored_tensor& tensor : contents.tensors) {
    std::printf("%s: %s, %zu dimensions\n", tensor.name.c_str(), tensor.type.c_str(), tensor.shape.size());
  }
  CHECK(contents.tensors.at(1).name == "wte.weight");
}

TEST_CASE_FIXTURE(beside_a_model, "each rank takes its rows of the page's table") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const std::uint64_t vocabulary = 3;
    const std::uint64_t width = 2;
    const auto rank = static_cast<std::uint64_t>(world.rank().value());
    const auto ranks = static_cast<std::uint64_t>(world.size());
    const std::uint64_t begin = vocabulary * rank / ranks;
    const std::uint64_t end = vocabulary * (rank + 1) / ranks;
    std::vector<float> rows((end - begin) * width);
    lockstep::load_safetensors_slices(world, "gpt2", {{{"wte.weight", rows}, 0, begin, end}});
    CHECK(rows == (rank == 0 ? std::vector<float>{0, 1} : std::vector<float>{2, 3, 4, 5}));
  });
}

TEST_CASE_FIXTURE(beside_a_model, "the page's matrix is transposed as it loads") {
  constexpr std::size_t in = 2;
  constexpr std::size_t out = 3;
  std::vector<float> weight(out * in);  // weight[o * in + i]
  const lockstep::tensor_view as_stored =
      lockstep::host_view(weight.data(), weight.size()).with_shape({in, out}, {1, in});
  lockstep::load_safetensors("gpt2", {{"h.0.mlp.c_fc.weight", as_stored}});
  CHECK(weight == std::vector<float>{0, 3, 1, 4, 2, 5});
}

}  // namespace weights_page
