// Weights as people have them: other dtypes, several files, slices, and files that are something else.
#include <doctest/doctest.h>
#include <fcntl.h>
#include <unistd.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "lockstep/checkpoint/safetensors.hpp"
#include "lockstep/detail/checkpoint/json_limits.hpp"
#include "lockstep/host.hpp"
#include "support/ranks.hpp"
#include "support/scratch_folder.hpp"

namespace weights_test {

using doctest::Contains;
using floats = std::vector<float>;
using shape = std::vector<std::uint64_t>;

void write_raw(const std::string& path, const std::string& header, const std::string& data = "") {
  std::string length(8, '\0');
  lockstep::detail::store_unaligned<std::uint64_t>(length.data(), header.size());
  test::write_file(path, length + header + data);
}

lockstep::tensor_view shaped(floats& values, const shape& extents) {
  return lockstep::host_view(values.data(), values.size()).with_shape(extents);
}

floats counting(std::size_t size) {
  floats values(size);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

std::string stderr_of(const std::function<void()>& action) {
  const test::scratch_folder folder;
  const lockstep::detail::unique_fd usual(::dup(STDERR_FILENO));
  const lockstep::detail::unique_fd file(::open((folder / "said").c_str(), O_WRONLY | O_CREAT, 0600));
  ::dup2(file.get(), STDERR_FILENO);
  const std::string thrown = test::message_of(action);
  ::dup2(usual.get(), STDERR_FILENO);
  CHECK(thrown == "");
  return test::read_file(folder / "said");
}

/// Saves the values, and loads them as another type.
template <class To, class From>
std::vector<To> converted(const std::vector<From>& values) {
  const test::scratch_folder folder;
  lockstep::save_safetensors(folder / "w", {{"w", values}});
  std::vector<To> result(values.size());
  lockstep::load_safetensors(folder / "w", {{"w", result}});
  return result;
}

template <class From, class To>
void check_conversion() {
  const float infinity = std::numeric_limits<float>::infinity();
  const auto loaded = converted<To>(std::vector<From>{From(1.5F), From(-2.0F), From(-infinity), From(std::nanf(""))});
  CHECK(static_cast<float>(loaded[0]) == 1.5F);
  CHECK(static_cast<float>(loaded[1]) == -2.0F);
  CHECK(static_cast<float>(loaded[2]) == -infinity);
  CHECK(std::isnan(static_cast<float>(loaded[3])));
}

template <class... Types>
void check_every_pair() {
  const auto from = [](auto source) { (check_conversion<decltype(source), Types>(), ...); };
  (from(Types{}), ...);
}

TEST_CASE("floats of any width load into each other") {
  check_every_pair<double, float, lockstep::float16, lockstep::bfloat16>();
  const floats many = counting(100'000);
  CHECK((converted<float>(converted<double>(many)) == many));
  CHECK_THROWS_WITH(converted<float>(std::vector<int>{1}), Contains("is I32 [1], and the model's is F32 [1]"));
  CHECK_THROWS_WITH(converted<int>(floats{1}), Contains("only F64, F32, F16 and BF16 convert"));
}

TEST_CASE("a narrower float is rounded once, to nearest even") {
  // Through a float, the second and the last would land on the tie, and go the wrong way.
  const double tiny = std::ldexp(1, -40);
  const auto halves = converted<lockstep::float16>(std::vector<double>{2049, 2049 + tiny, 2051, 2051 - tiny});
  floats widened;
  for (const lockstep::float16 half : halves) widened.push_back(static_cast<float>(half));
  CHECK(widened == floats{2048, 2050, 2052, 2050});
}

TEST_CASE("a value that overflows the model's float is refused, and changes no tensor") {
  CHECK(static_cast<float>(converted<lockstep::float16>(floats{65519})[0]) == 65504);
  CHECK_THROWS_WITH(converted<lockstep::float16>(floats{0, -65520}), Contains("element 1 of its \"w\" is -65520"));
  CHECK_THROWS_WITH(converted<lockstep::float16>(std::vector{lockstep::bfloat16(1e6F)}), Contains("overflows F16"));
  CHECK_THROWS_WITH(converted<lockstep::bfloat16>(floats{3.4e38F}), Contains("overflows BF16; load it as F32"));
  CHECK_THROWS_WITH(converted<lockstep::bfloat16>(std::vector{1e300}), Contains("overflows BF16"));
  CHECK_THROWS_WITH(converted<float>(std::vector{1e39}), Contains("overflows F32"));

  const test::scratch_folder folder;
  floats first{1};
  floats late = counting(70'000);
  lockstep::save_safetensors(folder / "w", {{"first", first}, {"late", late}});
  first[0] = 7;
  std::vector<lockstep::float16> halves(late.size());
  CHECK_THROWS_WITH(lockstep::load_safetensors(folder / "w", {{"first", first}, {"late", halves}}),
                    Contains("element 65520"));
  CHECK(first[0] == 7);
  CHECK(halves[1].bits == 0);
}

TEST_CASE("booleans load as 0 and 1, and dtypes that lockstep lacks are listed") {
  const test::scratch_folder folder;
  write_raw(folder / "w",
            R"({"mask":{"dtype":"BOOL","shape":[1,3],"data_offsets":[0,3]},"__metadata__":{"format":"pt"},)"
            R"("eight":{"dtype":"F8_E4M3","shape":[],"data_offsets":[3,4]}})",
            std::string("\1\0\xffx", 4));
  std::vector<std::uint8_t> bytes(3);
  std::vector<std::int64_t> longs(3, -1);
  floats reals(3);
  lockstep::load_safetensors(folder / "w", {{"mask", bytes}, {"mask", longs}, {"mask", reals}});
  CHECK(bytes == std::vector<std::uint8_t>{1, 0, 1});
  CHECK(longs == std::vector<std::int64_t>{1, 0, 1});
  CHECK(reals == floats{1, 0, 1});
  bytes.resize(1);
  CHECK_THROWS_WITH(lockstep::load_safetensors(folder / "w", {{"eight", bytes}}), Contains("is F8_E4M3 []"));

  const lockstep::safetensors_contents contents = lockstep::list_safetensors(folder / "w");
  REQUIRE(contents.tensors.size() == 2);
  CHECK(contents.tensors[0].name + " " + contents.tensors[0].type == "eight F8_E4M3");
  CHECK(contents.tensors[0].shape.empty());
  CHECK(contents.tensors[1].name + " " + contents.tensors[1].type == "mask BOOL");
  CHECK(contents.tensors[1].shape == shape{1, 3});
  CHECK(contents.metadata == std::map<std::string, std::string>{{"format", "pt"}});
}

struct split_model {
  split_model() {
    lockstep::save_safetensors(first, {{"a", a}, {"c", c}}, {{"format", "pt"}});
    lockstep::save_safetensors(second, {{"b", b}});
    place_b_in("model-00002-of-00002.safetensors");
    a = b = c = {0};
  }

  void place_b_in(const std::string& part) const {
    test::write_file(index,
                     R"({"metadata": {"total_size": 12}, "weight_map": {"b": ")" + part +
                         R"(", "a": "model-00001-of-00002.safetensors", "c": "model-00001-of-00002.safetensors"}})");
  }

  void load(const std::string& path) { lockstep::load_safetensors(path, {{"a", a}, {"b", b}, {"c", c}}); }

  test::scratch_folder folder;
  std::string index = folder / "model.safetensors.index.json";
  std::string first = folder / "model-00001-of-00002.safetensors";
  std::string second = folder / "model-00002-of-00002.safetensors";
  floats a{1};
  floats b{2};
  floats c{3};
};

TEST_CASE_FIXTURE(split_model, "a model in several files loads by its index or its folder") {
  const test::scratch_folder blobs;  // as in Hugging Face's cache
  std::filesystem::rename(second, blobs / "0123");
  std::filesystem::create_symlink(blobs / "0123", second);
  for (const std::string& path : {index, folder.path(), folder / ""}) {
    a = b = c = {0};
    load(path);
    CHECK(floats{a[0], b[0], c[0]} == floats{1, 2, 3});
    const lockstep::safetensors_contents contents = lockstep::list_safetensors(path);
    REQUIRE(contents.tensors.size() == 3);
    CHECK(contents.tensors[0].name + contents.tensors[1].name + contents.tensors[2].name == "abc");
    CHECK(contents.metadata == std::map<std::string, std::string>{{"format", "pt"}, {"total_size", "12"}});
  }
  CHECK_THROWS_WITH(lockstep::load_safetensors(index, {{"d", a}}), Contains("no tensor \"d\". It holds 3 tensors"));
}

TEST_CASE_FIXTURE(split_model, "parts that are missing or disagree are named, and change no tensor") {
  lockstep::save_safetensors(second, {{"other", b}});
  CHECK_THROWS_WITH(load(index), Contains(("places \"b\" in " + second + ", which lacks it").c_str()));
  lockstep::save_safetensors(second, {{"a", a}, {"b", b}});
  CHECK_THROWS_WITH(load(index), Contains(("places \"a\" in " + first + ", but " + second + " holds that").c_str()));
  std::filesystem::resize_file(second, 20);
  CHECK_THROWS_WITH(load(index), Contains((second + " is not a whole").c_str()));
  std::filesystem::remove(second);
  CHECK_THROWS_WITH(load(index), Contains((second + ", which holds \"b\", is missing").c_str()));
  CHECK_THROWS_WITH(lockstep::list_safetensors(index), Contains("is missing"));
  CHECK(floats{a[0], b[0], c[0]} == floats{0, 0, 0});

  lockstep::load_safetensors(index, {{"c", c}});  // needs only the part that is there
  CHECK(c[0] == 3);
  for (const std::string outside : {"../b", "sub/../../b", "..", second.c_str(), "", "b\\u0000"}) {
    place_b_in(outside);
    CHECK_THROWS_WITH(load(index), Contains("does not place \"b\" in a file inside its own folder"));
  }
  std::filesystem::resize_file(index, 40);
  CHECK_THROWS_WITH(load(index), Contains("its JSON is damaged"));
  std::filesystem::remove(index);
  CHECK_THROWS_WITH(load(folder.path()), Contains("but no model.safetensors.index.json"));
}

TEST_CASE("a folder gives its one weight file") {
  const test::scratch_folder folder;
  test::write_file(folder / "pytorch_model.bin", "");
  CHECK_THROWS_WITH(lockstep::list_safetensors(folder.path()), Contains("no .safetensors file; convert its PyTorch"));
  floats w{1};
  lockstep::save_safetensors(folder / "a.safetensors", {{"a", w}});
  CHECK(lockstep::list_safetensors(folder.path()).tensors.at(0).name == "a");
  lockstep::save_safetensors(folder / "b.safetensors", {});
  CHECK_THROWS_WITH(lockstep::list_safetensors(folder.path()), Contains("both a.safetensors and b.safetensors"));
  lockstep::save_safetensors(folder / "model.safetensors", {{"m", w}});
  CHECK(lockstep::list_safetensors(folder.path()).tensors.at(0).name == "m");
}

TEST_CASE("a file of another format is named") {
  const test::scratch_folder folder;
  const std::vector<std::pair<std::string, const char*>> cases{
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"},
      {std::string("PK\3\4\0\0\10\10\0\0\0\0", 12), "zip archive, as torch.save writes"},
      {"\x80\2\x8a\nl\xfc\x9c\x46\xf9 j\xa8P\x19.", "Python pickle"},
      {std::string("GGUF\3\0\0\0\1\0\0\0", 12), "GGUF"},
      {"\n<!DOCTYPE html>\n<html>", "HTML page"},
      {std::string("\x1f\x8b\10\0\0\0\0\0\0\3", 10), "run gunzip"},
      {R"({"model_type": "gpt2"})", "is JSON with no \"weight_map\""},
  };
  for (const auto& each : cases) {
    test::write_file(folder / "w", each.first);
    CHECK_THROWS_WITH(lockstep::list_safetensors(folder / "w"), Contains(each.second));
  }
  // A header of 640 bytes begins as a pickle does.
  write_raw(folder / "w", " {}" + std::string(637, ' '));
  CHECK(lockstep::list_safetensors(folder / "w").tensors.empty());
}

TEST_CASE("JSON past a limit is refused by that limit") {
  using limits = lockstep::detail::json_limits;
  const test::scratch_folder folder;
  const auto refusal = [&](const std::string& header) {
    write_raw(folder / "w", header);
    return test::message_of([&] { lockstep::list_safetensors(folder / "w"); });
  };
  CHECK(test::contains(refusal("{\"w\":" + std::string(400'000, '[')), "nested deeper than the limit of 32 levels"));
  CHECK(
      test::contains(refusal("{\"w\":[" + std::string(limits::values, ',')), "more than the limit of 4000000 values"));
  CHECK(test::contains(refusal("{\"" + std::string(limits::value_bytes, 'w')),
                       "longer than the limit of 32000000 bytes"));
  CHECK(refusal(R"({"__metadata__":{"k":"\")" + std::string(99, '[') + R"(\\"}})") == "");

  test::write_file(folder / "index.json", "{" + std::string(99, ' '));
  std::filesystem::resize_file(folder / "index.json", std::uint64_t{3} << 30U);
  CHECK_THROWS_WITH(lockstep::list_safetensors(folder / "index.json"), Contains("the limit of 100000000 bytes"));
}

TEST_CASE("every slice along every axis is the stored tensor's") {
  const test::scratch_folder folder;
  // In the second, runs lie far apart and each is read alone.
  for (const shape& whole : {shape{3, 4, 5}, shape{2, 3, 700}, shape{600, 2, 3}}) {
    floats all = counting(whole[0] * whole[1] * whole[2]);
    lockstep::save_safetensors(folder / "w", {{"w", shaped(all, whole)}});
    for (std::size_t axis = 0; axis < 3; ++axis) {
      const std::uint64_t extent = whole[axis];
      const std::uint64_t inner = axis == 0 ? whole[1] * whole[2] : axis == 1 ? whole[2] : 1;
      for (const shape& range :
           {shape{0, extent, 1}, shape{1, extent, 1}, shape{0, extent - 1, 1}, shape{1, 2, 1}, shape{1, 1, 1},
            shape{0, extent, 2}, shape{1, extent, 3}, shape{1, extent, UINT64_MAX}}) {
        std::vector<double> expected;
        for (std::size_t i = 0; i < all.size(); ++i) {
          const std::uint64_t at = i / inner % extent;
          if (at >= range[0] && at < range[1] && (at - range[0]) % range[2] == 0) expected.push_back(all[i]);
        }
        shape part = whole;
        part[axis] = expected.size() / (all.size() / extent);
        floats same(expected.size());
        std::vector<double> wider(expected.size());
        lockstep::load_safetensors_slices(folder / "w",
                                          {{{"w", shaped(same, part)}, axis, range[0], range[1], range[2]},
                                           {{"w", wider}, axis, range[0], range[1], range[2]}});
        CHECK((wider == expected));
        CHECK((same == floats(expected.begin(), expected.end())));
      }
    }
  }
}

TEST_CASE("a slice of a tensor of 64 GiB is read alone, and one that does not fit is refused") {
  const test::scratch_folder folder;
  write_raw(folder / "w", R"({"w":{"dtype":"U8","shape":[4,17179869184],"data_offsets":[0,68719476736]}})");
  std::filesystem::resize_file(folder / "w", std::filesystem::file_size(folder / "w") + (std::uint64_t{64} << 30U) - 1);
  std::ofstream(folder / "w", std::ios::app) << 'z';
  std::vector<std::uint8_t> column(4, 1);
  const auto load = [&](std::size_t axis, std::uint64_t begin, std::uint64_t end) {
    lockstep::load_safetensors_slices(folder / "w", {{{"w", column}, axis, begin, end}});
  };
  load(1, 17179869183, 17179869184);
  CHECK(column == std::vector<std::uint8_t>{0, 0, 0, 'z'});
  CHECK_THROWS_WITH(load(0, 3, 5), Contains("has no slice from 3 to 5 along axis 0"));
  CHECK_THROWS_WITH(load(2, 0, 1), Contains("along axis 2"));
  CHECK_THROWS_WITH(load(1, 2, 1), Contains("needs begin <= end"));
  CHECK_THROWS_WITH(load(1, 0, 2), Contains("the slice of its \"w\" is U8 [4, 2], and the model's is U8 [4]"));
}

TEST_CASE("a flat view of a matrix that is stored as [in, out] draws one warning") {
  const test::scratch_folder folder;
  floats matrix = counting(6);
  floats square = counting(4);
  floats two(2);
  floats three(3);
  lockstep::save_safetensors(folder / "w", {{"conv.weight", shaped(matrix, {2, 3})},
                                            {"conv.bias", three},
                                            {"linear.c_fc.weight", shaped(matrix, {2, 3})},
                                            {"linear.c_fc.bias", two},
                                            {"h.0.attn.c_proj.weight", shaped(square, {2, 2})},
                                            {"wte.weight", shaped(matrix, {2, 3})}});
  const auto said = [&](const std::vector<lockstep::named_view>& tensors) {
    return stderr_of([&] { lockstep::load_safetensors(folder / "w", tensors); });
  };
  const std::string warning = said({{"conv.weight", matrix}, {"h.0.attn.c_proj.weight", square}});
  CHECK(test::contains(warning, "stores \"conv.weight\" as [in, out]"));
  CHECK(test::contains(warning, ".with_shape({2, 3}, {1, 2})"));
  CHECK(std::count(warning.begin(), warning.end(), '\n') == 1);
  CHECK(matrix == counting(6));
  CHECK(test::contains(said({{"h.0.attn.c_proj.weight", square}}), "as [in, out]"));
  CHECK(said({{"linear.c_fc.weight", matrix}, {"wte.weight", matrix}, {"conv.weight", shaped(matrix, {2, 3})}}) == "");

  CHECK_THROWS_WITH(lockstep::load_safetensors(folder / "w", {{"conv.weight", shaped(matrix, {3, 2})}}),
                    Contains("to transpose it as it loads, pass the view .with_shape({2, 3}, {1, 2})"));
  CHECK(said({{"conv.weight", shaped(matrix, {6}).with_shape({2, 3}, {1, 2})}}) == "");
  CHECK(matrix == floats{0, 3, 1, 4, 2, 5});
}

TEST_CASE("tensors that share memory are named, unless the file gives them the same values") {
  const test::scratch_folder folder;
  const floats a{1, 2};
  const floats b{3, 4};
  lockstep::save_safetensors(folder / "w", {{"a", a}, {"tied", a}, {"b", b}});
  floats arena(4);
  const auto said = [&](const char* second, std::size_t offset) {
    return stderr_of([&] {
      lockstep::load_safetensors(folder / "w", {{second, lockstep::host_view(&arena[offset], 2)},
                                                {"a", lockstep::host_view(arena.data(), 2)}});
    });
  };
  CHECK(said("tied", 0) == "");
  CHECK(said("b", 2) == "");
  CHECK(test::contains(said("b", 0), "\"b\" and \"a\" share memory, but differ"));
  CHECK(test::contains(said("b", 1), "\"b\" was overwritten"));
  CHECK(arena == floats{1, 2, 4, 4});
}

TEST_CASE("ranks load their own slices, and none loads if one is refused") {
  const test::scratch_folder folder;
  floats all = counting(6);
  lockstep::save_safetensors(folder / "w", {{"w", shaped(all, {3, 2})}});
  test::on_threads(3, [&](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const auto rank = static_cast<std::uint64_t>(job.rank().value());
    floats row{-1, -1};
    CHECK_THROWS_WITH(lockstep::load_safetensors_slices(world, folder / "w", {{{"w", row}, 0, rank + 1, rank + 2}}),
                      Contains("rank 2: "));
    CHECK(row == floats{-1, -1});
    lockstep::load_safetensors_slices(world, folder / "w", {{{"w", row}, 0, rank, rank + 1}});
    CHECK(row == floats{all[2 * rank], all[2 * rank + 1]});
  });
}

}  // namespace weights_test
