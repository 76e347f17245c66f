// The fused kernels against plain loops, byte for byte.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "cuda/support.hpp"

namespace kernel_tests {

using lockstep::dtype;
using namespace lockstep::detail;

constexpr std::array floating_types{dtype::f64, dtype::f32, dtype::f16, dtype::bf16};

struct dice {
  std::uint64_t state;
  std::size_t below(std::size_t limit) { return (state = fold(state, 1)) % limit; }
};

/// A tensor that starts `offset` bytes into its allocation and ends with it, and what it ought to hold.
class probe {
 public:
  probe(dtype type, std::size_t count, std::size_t offset, std::uint64_t seed)
      : type_(type),
        count_(count),
        offset_(offset),
        expected_(offset + count * size_of(type), 0xa5),
        array_(expected_.size()) {
    dice values{seed};
    for (std::size_t i = 0; i < count; ++i) set(i, (static_cast<double>(values.below(2000001)) - 1e6) / 3e4);
    upload();
  }

  slice view() const { return {array_.data() + offset_, count_, type_}; }
  dtype type() const { return type_; }
  std::size_t size() const { return count_; }
  unsigned char* bytes(std::size_t i) { return &expected_[offset_ + i * size_of(type_)]; }

  double get(std::size_t i) {
    return visit_floating(type_, [&](auto tag) {
      using element = typename decltype(tag)::type;
      using real = std::conditional_t<sizeof(element) == 8, double, float>;
      return static_cast<double>(static_cast<real>(load_unaligned<element>(bytes(i))));
    });
  }

  void set(std::size_t i, double value) {
    visit_floating(type_, [&](auto tag) {
      using element = typename decltype(tag)::type;
      using real = std::conditional_t<sizeof(element) == 8, double, float>;
      store_unaligned(bytes(i), element(static_cast<real>(value)));
    });
  }

  void upload() {
    test::succeed(cudaMemcpy(array_.data(), expected_.data(), expected_.size(), cudaMemcpyHostToDevice));
    test::succeed(cudaStreamSynchronize(nullptr));
  }

  bool is_as_expected() const { return array_.read() == expected_; }

 private:
  dtype type_;
  std::size_t count_;
  std::size_t offset_;
  std::vector<unsigned char> expected_;
  test::gpu_array<unsigned char> array_;
};

/// The reference: one element's journey, in fp32 unless either end is fp64.
void expect(probe& from, std::size_t source, probe& to, std::size_t target, double scale, bool add) {
  const bool wide = from.type() == dtype::f64 || to.type() == dtype::f64;
  const auto rounded = [&](double value) { return wide ? value : static_cast<double>(static_cast<float>(value)); };
  const volatile double scaled = scale == 0 ? 0 : rounded(from.get(source) * rounded(scale));
  to.set(target, add ? rounded(to.get(target) + scaled) : scaled);
}

std::vector<slice> views_of(const std::vector<probe>& probes) {
  std::vector<slice> views;
  views.reserve(probes.size());
  for (const probe& each : probes) views.push_back(each.view());
  return views;
}

/// Runs work on the device's queue, between the default stream's earlier and later work.
class bench {
 public:
  explicit bench(cuda_device& on) : device(on) {}

  template <class Work>
  void run(const Work& work) {
    device.enqueue(nullptr, work);
  }

  const double* scale(double value) {
    run([&] { device.store(scale_.data(), &value, sizeof value); });
    return scale_.data();
  }

  /// Packs, checks the flat buffer, and checks that the sources were only read.
  bool packs(std::vector<probe>& tensors, probe& flat, std::optional<double> factor, bool add) {
    run([&] {
      device.pack(views_of(tensors), flat.view(), factor ? scale(*factor) : nullptr,
                  add ? pack_mode::add : pack_mode::assign);
    });
    std::size_t place = 0;
    for (probe& each : tensors) {
      for (std::size_t i = 0; i < each.size(); ++i) expect(each, i, flat, place++, factor.value_or(1), add);
    }
    return flat.is_as_expected() && all_as_expected(tensors);
  }

  bool unpacks(probe& flat, std::vector<probe>& tensors, std::optional<double> factor) {
    run([&] { device.unpack(flat.view(), views_of(tensors), {factor ? scale(*factor) : nullptr}); });
    std::size_t place = 0;
    for (probe& each : tensors) {
      for (std::size_t i = 0; i < each.size(); ++i) expect(flat, place++, each, i, factor.value_or(1), false);
    }
    return flat.is_as_expected() && all_as_expected(tensors);
  }

  bool flags(const slice& flat, const slice& to) {
    run([&] {
      device.fill(flag_.data(), 0, sizeof(std::uint32_t));
      device.unpack(flat, only(to), {nullptr, flag_.data()});
    });
    return flag_.read()[0] != 0;
  }

  double squares(const std::vector<slice>& slices) {
    run([&] { device.sum_of_squares(slices, scale_.data()); });
    return scale_.read()[0];
  }

  std::vector<std::uint64_t> checksums(const std::vector<slice>& slices) {
    const test::gpu_array<std::uint64_t> sums(slices.size());
    run([&] { device.checksum(slices, sums.data()); });
    return sums.read();
  }

  cuda_device& device;

 private:
  static bool all_as_expected(const std::vector<probe>& probes) {
    return std::all_of(probes.begin(), probes.end(), [](const probe& each) { return each.is_as_expected(); });
  }

  test::gpu_array<double> scale_{1};
  test::gpu_array<std::uint32_t> flag_{1};
};

void on_one_gpu(const std::function<void(bench&)>& body) {
  test::cuda_backend::run(1, [&](test::gpu_world& world) {
    bench gpu(comm_of(world).device());
    body(gpu);
  });
}

struct count_up {
  std::uint32_t* out;
  __device__ void operator()(std::size_t i) const { out[i] += static_cast<std::uint32_t>(i); }
};

TEST_SUITE_BEGIN("kernels");

TEST_CASE("pack and unpack match a plain loop for any mix of dtypes, sizes, alignments and scales") {
  on_one_gpu([](bench& gpu) {
    constexpr std::array<std::size_t, 9> sizes{0, 1, 7, 33, 70, 200, 2047, 4096, 8300};
    const std::array<std::optional<double>, 4> scales{std::nullopt, 0.0, 1.0, 1.0 / 3};
    for (std::uint64_t seed = 0; seed < 32; ++seed) {
      dice roll{seed};
      const auto offset_for = [&](dtype type) {
        return roll.below(8) == 0 ? roll.below(16) : roll.below(9) * size_of(type);
      };
      std::vector<probe> tensors;
      tensors.reserve(floating_types.size());
      for (const dtype type : floating_types)
        tensors.emplace_back(type, sizes[roll.below(sizes.size())], offset_for(type), roll.state);
      const dtype wire = floating_types[seed % 4];
      probe flat(wire, total_count(views_of(tensors)), offset_for(wire), seed);
      CHECK_MESSAGE(gpu.packs(tensors, flat, scales[roll.below(4)], seed / 4 % 2 == 1), "seed ", seed);
      CHECK_MESSAGE(gpu.unpacks(flat, tensors, scales[roll.below(4)]), "seed ", seed);
    }
  });
}

TEST_CASE("every shift between source and target is realigned, without touching a byte outside") {
  on_one_gpu([](bench& gpu) {
    for (const dtype from : floating_types) {
      for (const dtype to : floating_types) {
        for (std::size_t shift = 0; shift < 16; ++shift) {
          std::vector<probe> tensors;
          tensors.emplace_back(from, 160 + shift, shift, shift);
          probe flat(to, 160 + shift, shift % 3 * size_of(to), 0);
          CHECK_MESSAGE(gpu.packs(tensors, flat, 0.3, false), name_of(from), " to ", name_of(to), ", shift ", shift);
        }
      }
    }
  });
}

TEST_CASE("a thousand tiny tensors go through several full tables") {
  on_one_gpu([](bench& gpu) {
    probe arena(dtype::f32, 8000, 0, 1);
    probe flat(dtype::bf16, 3000, 0, 2);
    std::vector<slice> tensors;
    for (std::size_t place = 0; tensors.size() < 1000;) {
      const std::size_t start = 8 * tensors.size();
      tensors.push_back(arena.view().part(start, 1 + tensors.size() % 5));
      for (std::size_t i = 0; i < tensors.back().count; ++i) expect(arena, start + i, flat, place++, 1, false);
    }
    gpu.run([&] { gpu.device.pack(tensors, flat.view(), nullptr, pack_mode::assign); });
    CHECK(flat.is_as_expected());
  });
}

TEST_CASE("a plain copy keeps every bit, of integers and of NaNs, even when it also checks") {
  on_one_gpu([](bench& gpu) {
    probe from(dtype::f16, 9000, 6, 1);
    for (std::size_t i = 0; i < from.size(); ++i)
      store_unaligned(from.bytes(i), static_cast<std::uint16_t>(0x7c01 + 61 * i));
    from.upload();
    for (const dtype type : {dtype::f16, dtype::bf16, dtype::i16}) {
      probe to(dtype::f16, 9000, 2, 2);
      std::memcpy(to.bytes(0), from.bytes(0), 18000);
      CHECK(gpu.flags({from.view().data, 9000, type}, {to.view().data, 9000, type}) == is_floating(type));
      CHECK(to.is_as_expected());
    }
    const slice integers{from.view().data, 4, dtype::i16};
    CHECK(test::contains(test::message_of([&] { gpu.device.scale(only(integers), gpu.scale(2)); }),
                         "integers can only be copied"));
  });
}

TEST_CASE("a scale of zero and an absent tensor give zeros, whatever the memory holds") {
  on_one_gpu([](bench& gpu) {
    std::vector<probe> tensors;
    probe& poisoned = tensors.emplace_back(dtype::f32, 300, 4, 1);
    for (std::size_t i = 0; i < 300; ++i) poisoned.set(i, std::numeric_limits<double>::quiet_NaN());
    poisoned.upload();
    probe flat(dtype::f32, 300, 0, 2);
    CHECK(gpu.packs(tensors, flat, 0.0, true));
    CHECK(gpu.packs(tensors, flat, 0.0, false));

    for (const dtype type : {dtype::f32, dtype::bf16}) {
      probe target(dtype::f32, 300, 0, 3);
      const slice absent{nullptr, 300, type};
      gpu.run([&] { gpu.device.pack(only(absent), target.view(), nullptr, pack_mode::add); });
      gpu.run([&] { gpu.device.unpack(target.view(), only(absent), {}); });
      CHECK(target.is_as_expected());
      gpu.run([&] { gpu.device.pack(only(absent), target.view(), nullptr, pack_mode::assign); });
      std::memset(target.bytes(0), 0, 1200);
      CHECK(target.is_as_expected());
    }
  });
}

TEST_CASE("one infinity or NaN is noticed wherever it lies, and so is an overflow on narrowing") {
  on_one_gpu([](bench& gpu) {
    for (const dtype type : floating_types) {
      for (const std::size_t place : {0U, 100U, 101U, 202U}) {
        probe tensor(type, 203, size_of(type), 1);
        tensor.set(place, 65000);
        tensor.upload();
        CHECK_FALSE(gpu.flags(tensor.view(), tensor.view()));
        tensor.set(place, place % 2 == 0 ? -std::numeric_limits<double>::infinity()
                                         : std::numeric_limits<double>::quiet_NaN());
        tensor.upload();
        CHECK(gpu.flags(tensor.view(), tensor.view()));
        CHECK(tensor.is_as_expected());
      }
    }
    probe wide(dtype::f32, 100, 0, 1);
    wide.set(50, 70000);
    wide.upload();
    CHECK(gpu.flags(wide.view(), probe(dtype::f16, 100, 0, 2).view()));
    CHECK_FALSE(gpu.flags(wide.view(), probe(dtype::bf16, 100, 0, 2).view()));
  });
}

TEST_CASE("scale works in place, and a condition of zero stops unpack") {
  on_one_gpu([](bench& gpu) {
    std::vector<probe> tensors;
    tensors.reserve(floating_types.size());
    for (const dtype type : floating_types) tensors.emplace_back(type, 4500, size_of(type), 1);
    gpu.run([&] { gpu.device.scale(views_of(tensors), gpu.scale(0.7)); });
    for (probe& each : tensors) {
      for (std::size_t i = 0; i < each.size(); ++i) expect(each, i, each, i, 0.7, false);
      CHECK(each.is_as_expected());
    }
    const test::gpu_array<std::uint8_t> conditions(std::vector<std::uint8_t>{0, 1});
    const slice target = tensors[1].view();
    for (const int condition : {0, 1}) {
      gpu.run([&] {
        gpu.device.unpack(tensors[3].view(), only(target), {nullptr, nullptr, conditions.data() + condition});
      });
      CHECK(tensors[1].is_as_expected() == (condition == 0));
    }
  });
}

TEST_CASE("the norm is right, and has the same bits at any alignment and with zeros absent") {
  on_one_gpu([](bench& gpu) {
    std::vector<double> results;
    for (const std::size_t offset : {0U, 8U, 3U}) {
      std::vector<probe> tensors;
      long double reference = 0;
      for (const dtype type : floating_types) {
        probe& added = tensors.emplace_back(type, 9001, offset, 7);
        for (std::size_t i = 0; i < added.size(); ++i) reference += added.get(i) * added.get(i);
      }
      const test::gpu_array<double> zeros(std::vector<double>(5000));
      std::vector<slice> slices = views_of(tensors);
      slices.insert(slices.begin(), {offset == 0 ? zeros.data() : nullptr, zeros.size(), dtype::f64});
      results.push_back(gpu.squares(slices));
      CHECK(results.back() == doctest::Approx(static_cast<double>(reference)).epsilon(1e-13));
      CHECK(results.back() == results.front());
    }
    CHECK(gpu.squares({}) == 0);
  });
}

TEST_CASE("a checksum depends on every byte and on their order, but not on alignment") {
  on_one_gpu([](bench& gpu) {
    std::vector<probe> tensors;
    tensors.reserve(6);
    for (std::size_t i = 0; i < 6; ++i) tensors.emplace_back(dtype::f16, 9001, 3 * i, 7);
    *tensors[2].bytes(0) ^= 1U;
    *tensors[3].bytes(9000) ^= 1U;
    std::swap_ranges(tensors[4].bytes(8), tensors[4].bytes(16), tensors[4].bytes(8200));
    std::swap_ranges(tensors[5].bytes(8), tensors[5].bytes(12), tensors[5].bytes(12));
    for (probe& each : tensors) each.upload();
    const std::vector<std::uint64_t> sums = gpu.checksums(views_of(tensors));
    CHECK(sums[1] == sums[0]);
    for (std::size_t i = 2; i < sums.size(); ++i) CHECK(sums[i] != sums[0]);
  });
}

TEST_CASE("store takes the host's bytes before it returns, and load brings them back") {
  on_one_gpu([](bench& gpu) {
    for (const std::size_t size : {1U, 1025U, 1200000U}) {
      std::vector<std::uint8_t> sent(size);
      for (std::size_t i = 0; i < size; ++i) sent[i] = static_cast<std::uint8_t>(i % 251 + 1);
      const cuda_memory memory = gpu.device.allocate(size);
      std::vector<std::uint8_t> reused = sent;
      gpu.run([&] {
        gpu.device.store(memory.data(), reused.data(), size);
        std::fill(reused.begin(), reused.end(), 0);
        gpu.device.load(reused.data(), memory.data(), size);
      });
      CHECK(reused == sent);
    }
  });
}

TEST_CASE("run_each visits each index once") {
  on_one_gpu([](bench& gpu) {
    std::vector<std::uint32_t> values(700);
    const test::gpu_array<std::uint32_t> out(values);
    gpu.run([&] { gpu.device.run_each(values.size(), count_up{out.data()}); });
    for (std::uint32_t i = 0; i < values.size(); ++i) values[i] = i;
    CHECK(out.read() == values);
  });
}

TEST_SUITE_END();

}  // namespace kernel_tests
